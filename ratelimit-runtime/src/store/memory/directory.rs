//! Finds a key's shard, and splits shards when a table is given a higher cap than it was made for.

use std::{
    hash::Hash,
    ops::DerefMut,
    sync::{Arc, OnceLock},
};

use ahash::{HashMap, RandomState};

use super::{keys::Keys, settings::TableSettings, shard::Shard, word::Stored};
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
    /// A power of two of them, chosen by the bits of a hash from `shift` up.
    slots: Box<[Slot<K>]>,
    shift: u32,
}

pub(super) struct Slot<K> {
    /// Made when its first key arrives.
    shard: OnceLock<Arc<Shard<K>>>,
    /// Set under the shard's lock, when all its keys have moved there.
    split: OnceLock<Box<Directory<K>>>,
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
        let slots = (0..1 << bits).map(|_| Slot { shard: OnceLock::new(), split: OnceLock::new() });
        Self { slots: slots.collect(), shift }
    }

    /// A hash's slot, and the directory that it is in.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "only the low bits are used")]
    pub fn find(&self, hash: u64) -> (&Self, &Slot<K>) {
        let mut directory = self;
        loop {
            let slot = &directory.slots[(hash >> directory.shift) as usize & (directory.slots.len() - 1)];
            match slot.split.get() {
                Some(finer) => directory = finer,
                None => return (directory, slot),
            }
        }
    }

    /// Meets every key, even one whose shard is split meanwhile.
    pub fn for_each_shard(&self, visit: &mut impl FnMut(&Shard<K>)) {
        for slot in &self.slots {
            slot.shard.get().inspect(|shard| visit(shard));
            slot.split.get().inspect(|finer| finer.for_each_shard(visit));
        }
    }

    /// Locks a hash's shard, once that is as small as the table's cap calls for.
    pub fn lock(
        &self,
        hash: u64,
        rule: &Rule,
        settings: &TableSettings,
        hasher: &RandomState,
    ) -> (&Arc<Shard<K>>, impl DerefMut<Target = Keys<K>> + use<'_, K>) {
        loop {
            let (directory, slot) = self.find(hash);
            let shard = slot.shard(rule, &settings.clock);
            let mut keys = shard.keys.lock();
            let shift = directory.shift + directory.slots.len().ilog2();
            match (FIRST_BIT + shard_bits(settings.max_keys())).saturating_sub(shift) {
                _ if slot.split.get().is_some() => {}
                0 => return (shard, keys),
                bits => {
                    let finer = Self::with_bits(shift, bits);
                    finer.take_over(shard, &mut keys, hasher);
                    slot.split.get_or_init(|| Box::new(finer));
                }
            }
        }
    }

    #[cold]
    fn take_over(&self, shard: &Shard<K>, keys: &mut Keys<K>, hasher: &RandomState) {
        let mut moved = HashMap::default();
        let mut old = std::mem::replace(keys, Keys::new(&keys.cells.rule));
        let now = old.advance_to(0);
        for (key, word) in old.entries {
            let hash = hasher.hash_one(&key);
            let home = self.find(hash).1.shard(&old.cells.rule, &shard.clock);
            let mut keys = home.keys.lock();
            keys.advance_to(now);
            let cell = old.cells.remove(word);
            let is_pinned = cell.is_pinned();
            if let (Stored::Cell(from), Stored::Cell(to)) =
                (word.get(), keys.insert(hash, key, cell, hasher).get())
                && is_pinned
            {
                moved.insert(from, (home.clone(), to));
            }
        }
        shard.moved.get_or_init(|| moved);
    }
}

impl<K: Hash> Slot<K> {
    #[inline]
    pub fn shard(&self, rule: &Rule, clock: &Clock) -> &Arc<Shard<K>> {
        self.shard.get_or_init(|| Arc::new(Shard::new(rule, *clock)))
    }
}
