use std::task::Waker;

use super::word::Stored;
use crate::{
    algorithm::{Concurrency, Meter, Micros, Quota, Receipt, Rule, Usage},
    store::{
        decision::{Ask, Decision, Mode, Reason, Refusal},
        forecast::Standing,
        queue::{Ending, Queue, QueueRule, Ticket},
    },
};

/// Everything that is known of one key.
#[derive(Debug)]
pub(super) struct Cell {
    pub rule: Rule,
    pub usage: Usage,
    /// Whether the key has ever been refused, which protects it from eviction.
    pub refused: bool,
    pub queue: Option<Box<Queue>>,
}

impl Cell {
    #[inline]
    pub fn unpack(rule: &Rule, bits: u64, refused: bool) -> Self {
        Self { rule: *rule, usage: Usage::unpack(rule, bits), refused, queue: None }
    }

    #[inline]
    pub fn pack(&self, shard_rule: &Rule) -> Option<Stored> {
        let bits = self.usage.pack()?;
        let refused = self.refused;
        (self.queue.is_none() && self.rule == *shard_rule).then_some(Stored::Packed { bits, refused })
    }

    #[inline]
    pub fn standing(&self, now: Micros) -> Standing<'_> {
        Standing { rule: &self.rule, usage: &self.usage, now }
    }

    /// Whether a lease or a waiter refers to this cell, so that it may neither move nor go.
    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.queue.is_some() || matches!(self.usage, Usage::Concurrency(Concurrency(1..)))
    }

    /// How long until the key is back at its full allowance. `None` if that is not up to time.
    #[inline(always)]
    pub fn idle_in(&mut self, now: Micros) -> Option<Micros> {
        self.usage.expire(&self.rule, now);
        let idle_at = self.usage.falls_to_at(&self.rule, 0).unwrap_or(0);
        (!self.is_pinned()).then(|| idle_at.saturating_sub(now))
    }

    /// Brings the usage up to `now` and under `rule`, and serves the waiters that are due.
    #[inline]
    pub fn catch_up(&mut self, rule: &Rule, now: Micros) {
        self.usage.expire(&self.rule, now);
        if self.rule != *rule {
            self.usage.adapt(&self.rule, rule, now);
            self.rule = *rule;
            self.reconsider();
        }
        self.serve(now);
    }

    #[inline]
    pub fn decide(&mut self, ask: &Ask, mode: Mode, now: Micros) -> Decision {
        let blocked = self.queue.as_ref().is_some_and(|queue| queue.blocks_newcomers());
        if blocked || !self.usage.fits(&self.rule, now, ask.permits) {
            let fits_ever = ask.permits <= self.rule.capacity;
            let reason = if fits_ever { Reason::LimitReached } else { Reason::CostTooHigh };
            return self.refuse(reason, ask, now);
        }
        if mode == Mode::Spend {
            self.usage.spend(&self.rule, now, ask.permits);
            if let Some(queue) = &mut self.queue {
                queue.note_surprise();
            }
        }
        Decision::granted(now, ask.report.then(|| self.standing(now).quota()))
    }

    #[inline]
    pub fn refuse(&mut self, reason: Reason, ask: &Ask, now: Micros) -> Decision {
        let key = Standing { rule: &self.rule, usage: &self.usage, now };
        let wait = match &mut self.queue {
            _ if reason == Reason::CostTooHigh => None,
            Some(queue) => queue.wait_behind_all(key, ask.permits),
            None => key.wait(ask.permits),
        };
        self.refused = true;
        Decision::refused(Refusal::new(reason, wait), ask.report.then(|| key.quota()))
    }

    pub fn join(&mut self, queue: &QueueRule, permits: u64, now: Micros) -> Result<Ticket, Refusal> {
        let key = Standing { rule: &self.rule, usage: &self.usage, now };
        self.queue.get_or_insert_default().join(queue, key, permits)
    }

    #[inline]
    pub fn refund(&mut self, receipt: Receipt, permits: u64, now: Micros) {
        self.usage.refund(&self.rule, now, receipt, permits);
        if self.rule.is_timed() {
            self.reconsider();
        }
    }

    /// Concurrency permits belong to their holders, so they stay.
    pub fn reset(&mut self, now: Micros) {
        if self.rule.is_timed() {
            self.usage = Usage::fresh(&self.rule, now);
            self.reconsider();
        }
    }

    fn reconsider(&mut self) {
        if let Some(queue) = &mut self.queue {
            queue.reconsider();
        }
    }

    /// Grants permits to waiters in turn, up to the first whose permits do not fit.
    #[inline]
    fn serve(&mut self, now: Micros) {
        let Self { rule, usage, queue: Some(queue), .. } = self else {
            return;
        };
        while let Some((ticket, permits)) = queue.next() {
            let ending = if usage.admit(rule, now, permits) {
                Ending::Granted { at: now, quota: Quota::of(usage, rule, now) }
            } else if permits > rule.capacity {
                // The limit was lowered during the wait.
                Ending::Refused(Reason::CostTooHigh)
            } else {
                break;
            };
            queue.end(ticket, ending);
        }
    }

    /// Ends a visit: serves whoever now fits, and returns the tasks to wake.
    #[inline]
    pub fn settle(&mut self, now: Micros) -> Vec<Waker> {
        self.serve(now);
        let wakers = self.queue.as_mut().map(|queue| queue.take_wakers());
        self.queue.take_if(|queue| queue.is_unused());
        wakers.unwrap_or_default()
    }
}
