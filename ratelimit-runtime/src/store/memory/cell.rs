use std::task::Waker;

use super::word::Stored;
use crate::{
    algorithm::{Concurrency, Handover, Meter, Micros, Receipt, Rule, Stamp, Usage},
    store::{
        decision::{Mode, Reason, Refusal},
        forecast::Standing,
        queue::{self, Ending, Queue, Waiter},
    },
};

/// Everything that is known of one key.
#[derive(Debug)]
pub(crate) struct Cell {
    pub rule: Rule,
    pub usage: Usage,
    /// Permits that were spent, and whose requests may yet get them back.
    pub pending: u64,
    /// Whether the key has ever been refused, which protects it from eviction.
    pub refused: bool,
    /// Whether its rule is an override's, which a reload leaves alone.
    pub has_own_rule: bool,
    pub queue: Option<Box<Queue>>,
    /// Only once a plan has changed the key's windows.
    pub past: Option<Box<Past>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Past {
    /// Whether the key's present plan has no use for this counter.
    pub is_retired: bool,
    pub handover: Option<Handover>,
}

/// A copy of a key's usage, less what is pending, for another counter to start from.
pub(crate) struct Legacy {
    pub rule: Rule,
    pub usage: Usage,
}

impl Cell {
    #[inline]
    pub fn unpack(rule: &Rule, bits: u64, refused: bool) -> Self {
        Self {
            rule: *rule,
            usage: Usage::unpack(rule, bits),
            pending: 0,
            refused,
            has_own_rule: false,
            queue: None,
            past: None,
        }
    }

    #[inline]
    pub(super) fn pack(&self, shard_rule: &Rule) -> Option<Stored> {
        let bits = self.usage.pack()?;
        let refused = self.refused;
        (!self.is_pinned() && self.rule == *shard_rule && !self.has_own_rule && self.past.is_none())
            .then_some(Stored::Packed { bits, refused })
    }

    #[inline]
    pub fn standing(&mut self, now: Micros) -> (Standing<'_>, &mut Option<Box<Queue>>) {
        (Standing { rule: &self.rule, usage: &self.usage, pending: self.pending, now }, &mut self.queue)
    }

    /// Whether a lease or a waiter refers to this cell, so that it may neither move nor go.
    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.queue.is_some() || self.pending > 0 || matches!(self.usage, Usage::Concurrency(Concurrency(1..)))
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
            self.past.take_if(|_| self.rule.counter() != rule.counter());
            self.usage.adapt(&self.rule, rule, now);
            self.rule = *rule;
            self.reconsider();
        }
        self.serve(now);
    }

    #[inline]
    pub fn take(&mut self, permits: u64, mode: Mode, now: Micros) -> Result<Receipt, Refusal> {
        let (key, queue) = self.standing(now);
        if !queue::admits(key, queue.as_deref(), permits) {
            return Err(self.refuse(Reason::LimitReached, permits, now));
        }
        if mode != Mode::Check {
            self.usage.spend(&self.rule, now, permits);
            self.pending += if mode == Mode::Reserve { permits } else { 0 };
            if let Some(queue) = &mut self.queue {
                queue.note_surprise();
            }
        }
        Ok(self.usage.receipt(&self.rule, now))
    }

    pub fn refuse(&mut self, reason: Reason, permits: u64, now: Micros) -> Refusal {
        self.refused = true;
        let (key, queue) = self.standing(now);
        queue::refusal(key, queue.as_deref_mut(), permits, reason)
    }

    #[inline]
    pub fn settle(&mut self, receipt: Receipt, taken: u64, used: u64, now: Micros) {
        self.usage.settle(&self.rule, now, receipt, taken, Stamp { at: now, count: used });
        self.reconsider();
    }

    pub fn legacy(&self, now: Micros) -> Legacy {
        let (rule, mut usage) = (self.rule, self.usage.clone());
        usage.expire(&rule, now);
        if self.pending > 0 {
            usage.refund(&rule, now, usage.receipt(&rule, now).carried_over(), self.pending);
        }
        Legacy { rule, usage }
    }

    pub fn inherit(&mut self, Legacy { rule, usage }: Legacy, now: Micros) {
        self.usage.inherit(&self.rule, now, usage, &rule);
        self.reconsider();
    }

    /// Ends a lease.
    #[inline]
    pub fn release(&mut self, permits: u64) {
        let held = match &mut self.usage {
            Usage::Concurrency(Concurrency(held)) => held,
            _ => &mut self.pending,
        };
        *held = held.saturating_sub(permits);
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
        let Self { rule, usage, pending, queue: Some(queue), .. } = self else {
            return;
        };
        while let Some((ticket, &Waiter { permits, pends, .. })) = queue.next() {
            let ending = if usage.admit(rule, now, permits, true) {
                *pending += if pends { permits } else { 0 };
                Ending::Granted(usage.receipt(rule, now))
            } else if permits > rule.capacity {
                // The limit was lowered during the wait.
                Ending::Refused(Reason::CostTooHigh)
            } else if queue.dismiss_provisional(Standing { rule, usage, pending: *pending, now }) {
                continue;
            } else {
                break;
            };
            queue.end(ticket, ending);
        }
    }

    /// Ends a visit: serves whoever now fits, and returns the tasks to wake.
    #[inline]
    pub fn end_visit(&mut self, now: Micros) -> Vec<Waker> {
        self.serve(now);
        let wakers = self.queue.as_mut().map(|queue| queue.take_wakers());
        self.queue.take_if(|queue| queue.is_unused());
        wakers.unwrap_or_default()
    }
}
