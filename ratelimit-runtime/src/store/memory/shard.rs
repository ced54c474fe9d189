use std::{
    hash::Hash,
    sync::{Arc, OnceLock},
    task::Waker,
};

use ahash::HashMap;

use super::{cell::Cell, keys::Keys};
use crate::{
    algorithm::{Micros, Rule},
    lock::Lock,
    store::{Clock, decision::Lender},
};

/// Aligned so that threads in different shards share no cache line.
#[repr(C, align(128))]
pub(super) struct Shard<K> {
    pub keys: Lock<Keys<K>>,
    pub clock: Clock,
    /// Once the shard is split: where each pinned cell went, for its leases and waiters.
    pub moved: OnceLock<HashMap<usize, (Arc<Self>, usize)>>,
}

impl<K: Hash> Shard<K> {
    pub fn new(rule: &Rule, clock: Clock) -> Self {
        Self { keys: Lock::new(Keys::new(rule)), clock, moved: OnceLock::new() }
    }

    /// Visits a cell that the caller has pinned.
    pub fn visit<R>(&self, index: usize, visit: impl FnOnce(&mut Cell, Micros) -> R) -> R {
        let (mut shard, mut index) = (self, index);
        let mut keys = shard.keys.lock();
        while let Some((home, there)) = shard.moved.get().and_then(|moved| moved.get(&index)) {
            (shard, index) = (home, *there);
            keys = shard.keys.lock();
        }
        let now = keys.advance_to(self.clock.now());
        let cell = &mut keys.cells.slab[index];
        let rule = cell.rule;
        cell.catch_up(&rule, now);
        let result = visit(cell, now);
        let wakers = cell.end_visit(now);
        drop(keys);
        wakers.into_iter().for_each(Waker::wake);
        result
    }
}

impl<K: Hash + Send> Lender for Shard<K> {
    fn release(&self, id: usize, permits: u64) {
        let mut keys = self.keys.lock();
        if let Some(cell) = keys.cells.slab.get_mut(id).filter(|cell| cell.queue.is_none()) {
            return cell.release(permits);
        }
        drop(keys);
        self.visit(id, |cell, _| cell.release(permits));
    }
}
