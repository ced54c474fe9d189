//! The one queue, for every algorithm and every store. It orders waiters and holds no permits.

use std::{collections::BTreeMap, task::Waker};

use super::{
    decision::{Reason, Refusal},
    forecast::{Forecast, Standing},
};
use crate::algorithm::{Micros, Quota};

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
    /// In permits.
    pub size: u64,
    pub order: QueueOrder,
    pub max_wait: Micros,
}

pub(crate) type Ticket = u64;

/// How a wait was ended by someone other than the waiter.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending {
    Granted { at: Micros, quota: Quota },
    Refused(Reason),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Position {
    /// To be served first, and so in charge of waking when its permits are due.
    Next,
    Behind,
    Ended(Ending),
}

#[derive(Debug)]
struct Waiter {
    permits: u64,
    waker: Option<Waker>,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    order: QueueOrder,
    /// Oldest first.
    waiters: BTreeMap<Ticket, Waiter>,
    /// Kept until the waiter collects it, so that one who leaves instead can give a grant back.
    endings: BTreeMap<Ticket, Ending>,
    permits: u64,
    issued: Ticket,
    /// The waiter who knows that it is next, and when its permits are due.
    timekeeper: Option<Ticket>,
    wakers: Vec<Waker>,
    forecast: Option<Forecast>,
}

impl Queue {
    /// Whether every ticket has been handed back.
    pub fn is_unused(&self) -> bool {
        self.waiters.is_empty() && self.endings.is_empty()
    }

    /// Whether a newcomer must wait even if its permits are there.
    pub fn blocks_newcomers(&self) -> bool {
        self.order == QueueOrder::OldestFirst && !self.waiters.is_empty()
    }

    /// The waiter to serve first, and its permits.
    pub fn next(&self) -> Option<(Ticket, u64)> {
        let next = match self.order {
            QueueOrder::OldestFirst => self.waiters.first_key_value(),
            QueueOrder::NewestFirst => self.waiters.last_key_value(),
        };
        next.map(|(ticket, waiter)| (*ticket, waiter.permits))
    }

    /// Queues a request that cannot be granted now.
    pub fn join(&mut self, rule: &QueueRule, key: Standing<'_>, permits: u64) -> Result<Ticket, Refusal> {
        self.order = rule.order;
        let behind_all = self.wait_behind_all(key, permits);
        let (room, wait) = match rule.order {
            QueueOrder::OldestFirst => (rule.size.saturating_sub(self.permits), behind_all),
            QueueOrder::NewestFirst => (rule.size, key.wait(permits)),
        };
        if permits > room {
            return Err(Refusal::new(Reason::QueueFull, behind_all));
        }
        if wait.is_some_and(|wait| wait > rule.max_wait) {
            return Err(Refusal::new(Reason::WaitTooLong, behind_all));
        }
        if let Some(forecast) = &mut self.forecast {
            forecast.serve(key.rule, permits);
        }
        while self.permits + permits > rule.size
            && let Some(&oldest) = self.waiters.keys().next()
        {
            self.end(oldest, Ending::Refused(Reason::QueueFull));
        }
        self.issued += 1;
        self.permits += permits;
        self.waiters.insert(self.issued, Waiter { permits, waker: None });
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

    pub fn end(&mut self, ticket: Ticket, ending: Ending) {
        if let Some(waiter) = self.remove(ticket) {
            self.wakers.extend(waiter.waker);
            self.endings.insert(ticket, ending);
        }
    }

    /// Hands a ticket back. If the wait had ended unnoticed, says how.
    pub fn leave(&mut self, ticket: Ticket) -> Option<Ending> {
        self.remove(ticket);
        self.endings.remove(&ticket)
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        let waiter = self.waiters.remove(&ticket)?;
        self.permits -= waiter.permits;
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
    pub fn wait_behind_all(&mut self, key: Standing<'_>, permits: u64) -> Option<Micros> {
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
