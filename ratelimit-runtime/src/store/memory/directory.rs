//! Finds a key's shard, and splits shards when a table is given a higher cap than it was made for.

use std::{
    hash::Hash,
    ops::DerefMut,
    sync::{Arc, OnceLock},
};

use ahash::{HashMap, RandomState};

use super::{keys::Keys, settings::TableSettings, shard::Shard};
use crate::{algorithm::Rule, store::Clock};

/// A full table's shards are about this large, which bounds the pause when one grows or is swept.
const KEYS_PER_SHARD: usize = 4096;
/// Smaller tables have this many shards too, so that threads seldom meet...
const USUAL_SHARDS: usize = 256;
/// ...unless that would leave an eviction too few keys to choose from.
const FEWEST_KEYS_PER_SHARD: usize = 128;
/// The hash table in a shard uses a hash's lowest bits and its highest.
const FIRST_BIT: u32 = 32;

pub(super) struct Directory<K> {
    /// A power of two of them, chosen by the bits of a hash from `shift` up. Each is made when its
    /// first key arrives.
    shards: Box<[OnceLock<Arc<Shard<K>>>]>,
    shift: u32,
    /// For each shard, where its keys have gone. That is set under the shard's lock.
    splits: OnceLock<Box<[OnceLock<Self>]>>,
}

/// How many bits of a hash choose among the shards of a table for `max_keys`.
fn shard_bits(max_keys: usize) -> u32 {
    let shards = (max_keys / FEWEST_KEYS_PER_SHARD).min(USUAL_SHARDS).max(max_keys / KEYS_PER_SHARD);
    shards.next_power_of_two().ilog2()
}

impl<K: Hash> Directory<K> {
    pub fn new(max_keys: usize) -> Self {
        Self::with_bits(FIRST_BIT, shard_bits(max_keys))
    }

    fn with_bits(shift: u32, bits: u32) -> Self {
        Self { shards: (0..1 << bits).map(|_| OnceLock::new()).collect(), shift, splits: OnceLock::new() }
    }

    #[inline]
    fn split(&self, index: usize) -> Option<&Self> {
        self.splits.get()?[index].get()
    }

    /// A hash's shard, the directory that it is in, and its index there.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are used")]
    pub fn find(&self, hash: u64, rule: &Rule, clock: &Clock) -> (&Arc<Shard<K>>, &Self, usize) {
        let mut directory = self;
        loop {
            let index = (hash >> directory.shift) as usize & (directory.shards.len() - 1);
            let Some(finer) = directory.split(index) else {
                return (
                    directory.shards[index].get_or_init(|| Arc::new(Shard::new(rule, *clock))),
                    directory,
                    index,
                );
            };
            directory = finer;
        }
    }

    /// Meets every key, even one whose shard is split meanwhile.
    pub fn for_each_shard(&self, visit: &mut impl FnMut(&Shard<K>)) {
        for (index, shard) in self.shards.iter().enumerate() {
            shard.get().inspect(|shard| visit(shard));
            self.split(index).inspect(|finer| finer.for_each_shard(visit));
        }
    }

    /// Locks a hash's shard, once that is as small as the table's cap calls for.
    #[inline]
    pub fn lock(
        &self,
        hash: u64,
        rule: &Rule,
        settings: &TableSettings,
        hasher: &RandomState,
    ) -> (&Arc<Shard<K>>, impl DerefMut<Target = Keys<K>> + use<'_, K>) {
        loop {
            let (shard, Self { shards, shift, splits }, index) = self.find(hash, rule, &settings.clock);
            let (mut keys, shift) = (shard.keys.lock(), shift + shards.len().ilog2());
            match (FIRST_BIT + shard_bits(settings.max_keys())).saturating_sub(shift) {
                _ if shard.moved.get().is_some() => {}
                0 => return (shard, keys),
                bits => {
                    let splits = splits.get_or_init(|| shards.iter().map(|_| OnceLock::new()).collect());
                    splits[index]
                        .get_or_init(|| Self::with_bits(shift, bits).take_over(shard, &mut keys, hasher));
                }
            }
        }
    }

    #[cold]
    fn take_over(self, shard: &Shard<K>, keys: &mut Keys<K>, hasher: &RandomState) -> Self {
        let mut moved = HashMap::default();
        let mut old = std::mem::replace(keys, Keys::new(&keys.cells.rule));
        let now = old.advance_to(0);
        for (key, word) in old.entries {
            let hash = hasher.hash_one(&key);
            let home = self.find(hash, &old.cells.rule, &shard.clock).0;
            let mut keys = home.keys.lock();
            keys.advance_to(now);
            let cell = old.cells.remove(word);
            let pinned = word.cell().filter(|_| cell.is_pinned());
            moved
                .extend(pinned.zip(keys.insert(hash, key, cell, hasher).cell().map(|to| (home.clone(), to))));
        }
        shard.moved.get_or_init(|| moved);
        self
    }
}
