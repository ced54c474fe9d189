//! When a queue will have been served, found by running the algorithm ahead of time.

use crate::algorithm::{Meter, Micros, Rule, Usage};

/// A key's usage at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Standing<'a> {
    pub rule: &'a Rule,
    pub usage: &'a Usage,
    /// The permits in use that may yet be refunded, or more.
    pub pending: u64,
    pub now: Micros,
}

impl Standing<'_> {
    pub fn wait(self, permits: u64) -> Option<Micros> {
        self.usage.wait(self.rule, self.now, permits)
    }

    #[inline]
    pub fn fits(self, permits: u64) -> bool {
        self.usage.fits(self.rule, self.now, permits)
    }

    pub fn fits_but_for_pending(self, permits: u64) -> bool {
        let room = self.rule.capacity.checked_sub(permits);
        room.is_some_and(|room| self.usage.uses_at_most(self.rule, self.now, room + self.pending))
    }
}

/// A key's usage as it will be when its last waiter is served.
#[derive(Debug)]
pub(super) struct Forecast {
    pub rule: Rule,
    usage: Usage,
    at: Micros,
    pub surprises: usize,
}

impl Forecast {
    /// Keeps the arithmetic in range for a queue that would take centuries.
    const HORIZON: Micros = 1 << 56;

    pub fn new(key: Standing<'_>, waiters: impl Iterator<Item = u64>) -> Self {
        let mut forecast = Self { rule: *key.rule, usage: key.usage.clone(), at: key.now, surprises: 0 };
        waiters.for_each(|permits| forecast.serve(key.rule, permits));
        forecast
    }

    pub fn serve(&mut self, rule: &Rule, permits: u64) {
        if self.at < Self::HORIZON {
            self.at += self.usage.wait(rule, self.at, permits).unwrap_or(0);
            self.usage.expire(rule, self.at);
            self.usage.spend(rule, self.at, permits);
        }
    }

    pub fn wait(&self, key: Standing<'_>, permits: u64) -> Micros {
        let due = self.at + self.usage.wait(key.rule, self.at, permits).unwrap_or(0);
        due.saturating_sub(key.now).max(key.wait(permits).unwrap_or(0))
    }
}
