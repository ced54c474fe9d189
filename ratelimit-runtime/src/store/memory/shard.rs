use std::{hash::Hash, task::Waker};

use super::{cell::Cell, keys::Keys};
use crate::{
    algorithm::{Micros, Receipt, Rule},
    store::{Clock, decision::Lender, lock::Lock},
};

/// Aligned so that threads in different shards share no cache line.
#[repr(C, align(128))]
pub(super) struct Shard<K> {
    pub keys: Lock<Keys<K>>,
    pub clock: Clock,
}

impl<K: Hash> Shard<K> {
    pub fn new(rule: &Rule, clock: Clock) -> Self {
        Self { keys: Lock::new(Keys::new(rule)), clock }
    }

    /// Visits a cell that the caller has pinned, at the time `reading` or later.
    #[inline]
    pub fn visit<R>(&self, index: usize, reading: Micros, visit: impl FnOnce(&mut Cell, Micros) -> R) -> R {
        let mut keys = self.keys.lock();
        let now = keys.advance_to(reading);
        let cell = &mut keys.cells.slab[index];
        let rule = cell.rule;
        cell.catch_up(&rule, now);
        let result = visit(cell, now);
        let wakers = cell.settle(now);
        drop(keys);
        wakers.into_iter().for_each(Waker::wake);
        result
    }
}

impl<K: Hash + Send> Lender for Shard<K> {
    fn release(&self, id: usize, permits: u64) {
        // Concurrency has no use for the time.
        let receipt = Receipt { at: 0, remaining: 0 };
        let mut keys = self.keys.lock();
        if let Some(cell) = keys.cells.slab.get_mut(id).filter(|cell| cell.queue.is_none()) {
            return cell.refund(receipt, permits, 0);
        }
        drop(keys);
        self.visit(id, 0, |cell, now| cell.refund(receipt, permits, now));
    }
}
