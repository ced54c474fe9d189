//! A short memory of replies, so that a flood from a refused client barely reaches the backend.

use std::sync::Arc;

use ahash::RandomState;

use super::backend::Entry;
use crate::{
    algorithm::{Meter, Micros, Rule, Usage},
    lock::Lock,
    store::{decision::Partition, forecast::Standing},
};

/// So also how long another process's refund or reset can go unnoticed.
const REMEMBER_FOR: Micros = 100_000;
const SLOTS: usize = 4096;

/// A key's usage as the backend reported it.
#[derive(Clone)]
pub(crate) struct Reading {
    pub(super) counter: Arc<str>,
    pub(super) key: Partition,
    pub(super) rule: Rule,
    pub(super) usage: Usage,
    /// The backend counts requests whose permits are pending, not the permits.
    pub(super) pending_requests: u64,
    /// By the backend's clock, and by ours.
    pub(super) at: Micros,
    pub(super) received: Micros,
}

impl Reading {
    /// Lends the key as it will be at our time `now`, if nobody has touched it.
    pub(super) fn project<R>(&self, now: Micros, read: impl FnOnce(Standing<'_>) -> R) -> R {
        let (mut usage, now) = (self.usage.clone(), self.at + now.saturating_sub(self.received));
        usage.expire(&self.rule, now);
        let pending = if self.pending_requests > 0 { usage.used(&self.rule, now) } else { 0 };
        read(Standing { rule: &self.rule, usage: &usage, pending, now })
    }
}

/// A fixed number of slots, chosen by key. A newer reading overwrites.
pub(super) struct Readings {
    slots: Box<[Lock<Option<Arc<Reading>>>]>,
    hasher: RandomState,
}

impl Readings {
    pub fn new() -> Self {
        Self { slots: (0..SLOTS).map(|_| Lock::new(None)).collect(), hasher: RandomState::new() }
    }

    #[expect(clippy::cast_possible_truncation, reason = "any bits of the hash will do")]
    fn slot(&self, entry: &Entry<'_>) -> &Lock<Option<Arc<Reading>>> {
        &self.slots[self.hasher.hash_one((entry.counter, entry.key)) as usize % SLOTS]
    }

    pub fn set(&self, entry: &Entry<'_>, reading: Option<Arc<Reading>>) {
        // Dropped after the lock.
        let _former = std::mem::replace(&mut *self.slot(entry).lock(), reading);
    }

    pub fn latest(&self, entry: &Entry<'_>) -> Option<Arc<Reading>> {
        let id = (entry.key, entry.terms.rule, entry.counter);
        self.slot(entry).lock().as_ref().filter(|it| (it.key, it.rule, &it.counter) == id).cloned()
    }

    /// A recent reading, if only time can have changed it for the better.
    pub fn recall(&self, entry: &Entry<'_>, now: Micros) -> Option<Arc<Reading>> {
        self.latest(entry)
            .filter(|it| now < it.received + REMEMBER_FOR && it.rule.is_timed() && it.pending_requests == 0)
    }
}
