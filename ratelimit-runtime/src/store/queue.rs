//! The one queue, for every algorithm and every store. It orders waiters and holds no permits.
//!
//! A request that only pending permits hold back joins it provisionally, whatever its size. If
//! those permits come to count, the request is sent back to ask again.

use std::{collections::BTreeMap, task::Waker};

use super::{
    decision::{Outlook, Reason, Refusal},
    forecast::{Forecast, Standing},
};
use crate::algorithm::{Meter, Micros, Quota, Receipt};

/// Which waiter a queue serves first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueOrder {
    /// First come, first served. A full queue refuses the newcomer.
    #[default]
    OldestFirst,
    /// The latest arrival is served first. A full queue refuses its oldest waiters.
    NewestFirst,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueRule {
    /// In permits. With zero, there are only provisional waiters.
    pub size: u64,
    pub order: QueueOrder,
    pub max_wait: Micros,
}

pub(crate) type Ticket = u64;

/// How a wait was ended by someone other than the waiter.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending {
    Granted(Receipt),
    Refused(Reason),
    AskAgain,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Position {
    /// To be served first, and so in charge of waking when its permits are due.
    Next,
    Behind,
    Ended(Ending),
}

#[derive(Debug)]
pub(crate) struct Waiter {
    pub permits: u64,
    /// Whether its permits will be pending in their turn.
    pub pends: bool,
    is_provisional: bool,
    waker: Option<Waker>,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    order: QueueOrder,
    /// Oldest first.
    waiters: BTreeMap<Ticket, Waiter>,
    /// Out of line while they ask the remote store, and the sum of their permits.
    asking: BTreeMap<Ticket, Waiter>,
    asked_for: u64,
    /// Kept until the waiter collects it, so that one who leaves instead can give a grant back.
    endings: BTreeMap<Ticket, Ending>,
    /// Of the waiters that are not provisional.
    permits: u64,
    provisional: usize,
    issued: Ticket,
    /// The waiter who knows that it is next, and when its permits are due.
    timekeeper: Option<Ticket>,
    wakers: Vec<Waker>,
    forecast: Option<Forecast>,
}

/// Whether a newcomer to a key, which may have a `queue`, can have its permits now.
#[inline]
pub(crate) fn admits(key: Standing<'_>, queue: Option<&Queue>, permits: u64) -> bool {
    !queue.is_some_and(Queue::blocks_newcomers) && key.fits(permits)
}

/// What to tell a request that gets no permits for `reason`.
pub(crate) fn refusal(key: Standing<'_>, queue: Option<&mut Queue>, permits: u64, reason: Reason) -> Refusal {
    if permits > key.rule.capacity {
        return Refusal::new(Reason::CostTooHigh, None);
    }
    // A waiter that is first in line, and needs more, holds back those behind it.
    let (first, provisional) = queue.as_ref().map_or((None, 0), |queue| (queue.next(), queue.provisional));
    let needed = first.map_or(permits, |(_, first)| first.permits.max(permits));
    let is_provisional = (key.pending > 0 || provisional > 0) && key.fits_but_for_pending(needed);
    let wait = queue.map_or_else(|| key.wait(permits), |queue| queue.wait_behind_all(key, permits));
    Refusal { reason, wait, is_provisional }
}

#[inline]
pub(crate) fn outlook(key: Standing<'_>, queue: Option<&mut Queue>, permits: u64) -> Outlook {
    let is_refused = !admits(key, queue.as_deref(), permits);
    let refusal = is_refused.then(|| refusal(key, queue, permits, Reason::LimitReached));
    let Standing { rule, usage, now, .. } = key;
    let resets_in = usage.resets_at(rule, now).map(|at| at.saturating_sub(now));
    Outlook { quota: Quota::of(usage, rule, now), used: usage.used(rule, now), resets_in, refusal }
}

impl Queue {
    /// Whether every ticket has been handed back.
    pub fn is_unused(&self) -> bool {
        self.waiters.is_empty() && self.asking.is_empty() && self.endings.is_empty()
    }

    /// Whether a newcomer must wait even if its permits are there.
    #[inline]
    pub fn blocks_newcomers(&self) -> bool {
        self.order == QueueOrder::OldestFirst && !self.waiters.is_empty()
    }

    /// The waiter to serve first.
    pub fn next(&self) -> Option<(Ticket, &Waiter)> {
        let next = match self.order {
            QueueOrder::OldestFirst => self.waiters.first_key_value(),
            QueueOrder::NewestFirst => self.waiters.last_key_value(),
        };
        next.map(|(ticket, waiter)| (*ticket, waiter))
    }

    /// Queues a request that cannot be granted now.
    pub fn join(
        &mut self,
        rule: &QueueRule,
        key: Standing<'_>,
        permits: u64,
        pends: bool,
    ) -> Result<Ticket, Refusal> {
        self.order = rule.order;
        let refusal = refusal(key, Some(self), permits, Reason::LimitReached);
        if refusal.is_provisional {
            self.provisional += 1;
        } else {
            let (room, wait) = match rule.order {
                QueueOrder::OldestFirst => (rule.size.saturating_sub(self.permits), refusal.wait),
                QueueOrder::NewestFirst => (rule.size, key.wait(permits)),
            };
            if rule.size == 0 || refusal.reason == Reason::CostTooHigh {
                return Err(refusal);
            } else if permits > room {
                return Err(Refusal { reason: Reason::QueueFull, ..refusal });
            } else if wait.is_some_and(|wait| wait > rule.max_wait) {
                return Err(Refusal { reason: Reason::WaitTooLong, ..refusal });
            }
            while self.permits + permits > rule.size
                && let Some((&oldest, _)) = self.waiters.iter().find(|(_, waiter)| !waiter.is_provisional)
            {
                self.end(oldest, Ending::Refused(Reason::QueueFull));
            }
            self.permits += permits;
        }
        if let Some(forecast) = &mut self.forecast {
            forecast.serve(key.rule, permits);
        }
        self.issued += 1;
        let waiter = Waiter { permits, pends, is_provisional: refusal.is_provisional, waker: None };
        self.waiters.insert(self.issued, waiter);
        if rule.order == QueueOrder::NewestFirst {
            // The forecast put this waiter last.
            self.note_surprise();
        }
        Ok(self.issued)
    }

    /// Tells a waiter where it is, and arranges to wake it when that changes.
    pub fn position(&mut self, ticket: Ticket, waker: &Waker) -> Position {
        if let Some(ending) = self.endings.remove(&ticket) {
            return Position::Ended(ending);
        }
        if let Some(waiter) = self.waiters.get_mut(&ticket) {
            waiter.waker = Some(waker.clone());
        }
        if self.next().is_some_and(|(next, _)| next == ticket) {
            self.timekeeper = Some(ticket);
            return Position::Next;
        }
        Position::Behind
    }

    pub fn permits_asked_for(&self) -> u64 {
        self.asked_for
    }

    /// Lets the next waiter go on. This one keeps its share of the queue's size, and can come back.
    pub fn step_out(&mut self, ticket: Ticket) {
        if let Some(waiter) = self.waiters.remove(&ticket) {
            self.asked_for += waiter.permits;
            self.asking.insert(ticket, waiter);
        }
    }

    pub fn step_back(&mut self, ticket: Ticket) {
        if let Some(waiter) = self.asking.remove(&ticket) {
            self.asked_for -= waiter.permits;
            self.waiters.insert(ticket, waiter);
            self.timekeeper = None;
        }
    }

    pub fn end(&mut self, ticket: Ticket, ending: Ending) {
        if let Some(waiter) = self.remove(ticket) {
            self.wakers.extend(waiter.waker);
            self.endings.insert(ticket, ending);
        }
    }

    /// Sends the provisional waiters back, once permits that count hold back the first in line.
    /// Says whether it did.
    pub fn dismiss_provisional(&mut self, key: Standing<'_>) -> bool {
        let is_due = self.provisional > 0
            && self.next().is_some_and(|(_, next)| !key.fits_but_for_pending(next.permits));
        if is_due {
            let provisional = self.waiters.iter().filter(|(_, waiter)| waiter.is_provisional);
            for ticket in provisional.map(|(ticket, _)| *ticket).collect::<Vec<_>>() {
                self.end(ticket, Ending::AskAgain);
            }
        }
        is_due
    }

    /// Hands a ticket back. If the wait had ended unnoticed, says how.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Ending> {
        self.step_back(ticket);
        self.remove(ticket);
        self.endings.remove(&ticket)
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let waiter = self.waiters.remove(&ticket)?;
        if waiter.is_provisional {
            self.provisional -= 1;
        } else {
            self.permits -= waiter.permits;
        }
        self.note_surprise();
        Some(waiter)
    }

    /// Says that the key's usage or rule changed other than by serving a waiter.
    pub fn reconsider(&mut self) {
        self.timekeeper = None;
        self.forecast = None;
    }

    /// The tasks to wake, once the caller has let go of its lock.
    pub fn take_wakers(&mut self) -> Vec<Waker> {
        let next = self.next().map(|(ticket, _)| ticket);
        if std::mem::replace(&mut self.timekeeper, next) != next {
            let waiter = next.and_then(|ticket| self.waiters.get_mut(&ticket));
            self.wakers.extend(waiter.and_then(|waiter| waiter.waker.take()));
        }
        std::mem::take(&mut self.wakers)
    }

    /// How long until every waiter has been served and `permits` more fit.
    fn wait_behind_all(&mut self, key: Standing<'_>, permits: u64) -> Option<Micros> {
        if self.waiters.is_empty() || !key.rule.is_timed() {
            return key.wait(permits);
        }
        self.forecast.take_if(|forecast| forecast.rule != *key.rule);
        let waiters = self.waiters.values().map(|waiter| waiter.permits);
        let forecast = self.forecast.get_or_insert_with(|| match self.order {
            QueueOrder::OldestFirst => Forecast::new(key, waiters),
            QueueOrder::NewestFirst => Forecast::new(key, waiters.rev()),
        });
        Some(forecast.wait(key, permits))
    }

    /// Says that something happened which the forecast may not have foreseen.
    ///
    /// A new forecast walks the whole queue, so a long queue makes one only after a sixteenth of
    /// it has changed. That keeps the cost per request constant.
    pub fn note_surprise(&mut self) {
        self.forecast.take_if(|forecast| {
            forecast.surprises += 1;
            forecast.surprises > self.waiters.len() / 16
        });
    }
}
