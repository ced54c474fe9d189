use std::{hash::Hash, sync::Arc, task::Waker};

use ahash::RandomState;

use super::{
    cell::Cell,
    directory::Directory,
    keys::{Evicted, Keys},
    settings::TableSettings,
    sweep::{Sweep, Sweeper},
    word::Word,
};
use crate::{
    algorithm::{Micros, Rule},
    store::Clock,
};

/// A concurrency key is idle once released. A shard this large reuses their room rather than grow.
const IDLE_KEYS_PER_SHARD: usize = 48;

/// The usage of every key of one limit.
pub(crate) struct Table<K> {
    pub(super) directory: Directory<K>,
    pub(super) hasher: RandomState,
    pub(super) clock: Clock,
    pub(super) settings: Arc<TableSettings>,
    pub(super) sweeper: Sweeper,
}

impl<K: Hash + Eq + Send + 'static> Table<K> {
    pub fn new(settings: Arc<TableSettings>) -> Arc<Self> {
        Arc::new(Self {
            directory: Directory::new(settings.max_keys()),
            hasher: RandomState::new(),
            clock: settings.clock,
            sweeper: Sweeper::new(settings.report.clone()),
            settings,
        })
    }

    pub fn len(&self) -> usize {
        self.sweeper.keys()
    }

    /// Carries every key over to new numbers, a shard at a time.
    pub fn change_rule(&self, rule: &Rule) {
        self.directory.for_each_shard(&mut |shard| {
            let mut keys = shard.keys.lock();
            if keys.cells.rule != *rule {
                keys.advance_to(self.clock.now());
                let wakers = keys.change_rule(rule);
                drop(keys);
                wakers.into_iter().for_each(Waker::wake);
            }
        });
    }

    /// Visits what `copy` makes of each key's cell, while no shard is locked.
    pub fn for_each<R>(&self, copy: impl Fn(&mut Cell, Micros) -> R, mut visit: impl FnMut(K, R))
    where
        K: Clone,
    {
        self.directory.for_each_shard(&mut |shard| {
            let mut keys = shard.keys.lock();
            keys.advance_to(self.clock.now());
            let copies = keys.copies(&copy);
            drop(keys);
            for (key, copy) in copies {
                visit(key, copy);
            }
        });
    }

    pub(super) fn insert(&self, keys: &mut Keys<K>, hash: u64, key: K, cell: Cell) -> Word {
        let reuses_room =
            !cell.rule.is_timed() && keys.entries.len() >= IDLE_KEYS_PER_SHARD && keys.evict(hash).is_some();
        if !reuses_room && !self.sweeper.count_key_within(self.settings.max_keys()) {
            match keys.evict(hash) {
                Some(Evicted::Idle) => {}
                Some(Evicted::InUse) => self.sweeper.count_eviction(),
                // Requests in flight hold every key nearby, and their number bounds the excess.
                None => drop(self.sweeper.count_key_within(usize::MAX)),
            }
        }
        if keys.entries.is_empty() {
            keys.cells.rule = cell.rule;
        }
        keys.insert(hash, key, cell, &self.hasher)
    }
}

impl<K: Hash + Send + 'static> Sweep for Table<K> {
    fn sweeper(&self) -> &Sweeper {
        &self.sweeper
    }

    fn sweep(&self) -> Option<Micros> {
        let mut soonest = None;
        self.directory.for_each_shard(&mut |shard| {
            let mut keys = shard.keys.lock();
            let before = keys.entries.len();
            keys.advance_to(self.clock.now());
            soonest = soonest.into_iter().chain(keys.sweep(&self.hasher)).min();
            self.sweeper.uncount_keys(before - keys.entries.len());
        });
        soonest
    }
}
