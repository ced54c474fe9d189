//! One shard's keys: storing, evicting and sweeping them.

use std::{cmp::Reverse, hash::Hash, task::Waker};

use ahash::RandomState;
use hashbrown::HashTable;
use slab::Slab;

use super::{
    cell::Cell,
    word::{Stored, Word},
};
use crate::{
    algorithm::{Meter, Micros, Rule},
    store::Clock,
};

/// How many keys that were never refused an eviction compares.
const SAMPLE: usize = 8;
/// How far it looks for them.
const LONGEST_SEARCH: usize = 256;

/// In this order, what a request writes shares a cache line with the lock.
#[repr(C)]
pub(super) struct Keys<K> {
    now: Micros,
    pub entries: HashTable<(K, Word)>,
    pub cells: Cells,
}

/// What it takes to read a [`Word`].
#[repr(C)]
pub(super) struct Cells {
    /// The rule of every packed key.
    pub rule: Rule,
    pub slab: Slab<Cell>,
}

/// The lower, the less is lost by forgetting a key. Of two keys alike the younger goes, so that
/// a flood displaces itself rather than those who came before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Worth {
    refused: bool,
    share_used: u64,
    idle_in: Reverse<Micros>,
}

pub(super) enum Evicted {
    Idle,
    InUse,
}

impl Cells {
    #[inline]
    pub fn store(&mut self, cell: Cell) -> Word {
        let packed = cell.pack(&self.rule);
        Word::new(packed.unwrap_or_else(|| Stored::Cell(self.slab.insert(cell))))
    }

    /// Lends a key's cell, or a copy of a packed key as a cell.
    #[inline]
    fn read<R>(&mut self, word: Word, read: impl FnOnce(&mut Cell) -> R) -> R {
        match word.get() {
            Stored::Packed { bits, refused } => read(&mut Cell::unpack(&self.rule, bits, refused)),
            Stored::Cell(index) => read(&mut self.slab[index]),
        }
    }

    #[inline]
    pub fn remove(&mut self, word: Word) -> Cell {
        match word.get() {
            Stored::Packed { bits, refused } => Cell::unpack(&self.rule, bits, refused),
            Stored::Cell(index) => self.slab.remove(index),
        }
    }

    /// `None` for a key that must stay.
    #[inline]
    fn worth(&mut self, word: Word, now: Micros) -> Option<Worth> {
        self.read(word, |cell| {
            let idle_in = cell.idle_in(now)?;
            let used = cell.usage.used(&cell.rule, now);
            Some(Worth {
                refused: cell.refused && used > 0,
                share_used: used.saturating_mul(1 << 22).div_ceil(cell.rule.capacity.max(1)),
                idle_in: Reverse(idle_in),
            })
        })
    }
}

impl<K> Keys<K> {
    /// Read under the lock, the clock overlaps with the look-up. Concurrency has no use for it.
    #[inline]
    pub fn time_for(&mut self, rule: &Rule, clock: &Clock) -> Micros {
        if rule.is_timed() { self.advance_to(clock.now()) } else { self.now }
    }

    /// Keeps time from going back, which readings can by a few microseconds.
    #[inline]
    pub fn advance_to(&mut self, reading: Micros) -> Micros {
        self.now = self.now.max(reading);
        self.now
    }
}

impl<K: Hash> Keys<K> {
    pub fn new(rule: &Rule) -> Self {
        Self { entries: HashTable::new(), cells: Cells { rule: *rule, slab: Slab::new() }, now: 0 }
    }

    pub fn insert(&mut self, hash: u64, key: K, cell: Cell, hasher: &RandomState) -> Word {
        let word = self.cells.store(cell);
        self.entries.insert_unique(hash, (key, word), |(key, _)| hasher.hash_one(key));
        word
    }

    /// Drops the key that is worth least among a few near `hash`.
    #[expect(clippy::cast_possible_truncation, reason = "any bits of the hash will do")]
    pub fn evict(&mut self, hash: u64) -> Option<Evicted> {
        let buckets = self.entries.num_buckets();
        let nearby =
            (0..buckets.min(LONGEST_SEARCH)).map(|step| (hash as usize).wrapping_add(step) & (buckets - 1));
        let mut words = nearby.filter_map(|bucket| Some((self.entries.get_bucket(bucket)?.1, bucket)));
        // Fetched before any is weighed, so that their cache misses overlap. With concurrency the
        // first will nearly always do.
        let is_timed = self.cells.rule.is_timed();
        let first: [_; SAMPLE] = std::array::from_fn(|_| is_timed.then(|| words.next())?);
        let candidates = (first.into_iter().flatten().chain(words))
            .filter_map(|(word, bucket)| Some((self.cells.worth(word, self.now)?, bucket)));
        let (mut least, mut sampled) = (None, 0);
        for candidate @ (worth, _) in candidates {
            least = Some(least.map_or(candidate, |least| candidate.min(least)));
            sampled += usize::from(!worth.refused);
            if worth.share_used == 0 || sampled == SAMPLE {
                break;
            }
        }
        let (worth, bucket) = least?;
        let ((_, word), _) = self.entries.get_bucket_entry(bucket).ok()?.remove();
        self.cells.remove(word);
        Some(if worth.share_used == 0 { Evicted::Idle } else { Evicted::InUse })
    }

    /// Drops the keys that are back at their full allowance, and says when the next one will be.
    /// Those whose permits are no longer pending go back into a word.
    pub fn sweep(&mut self, hasher: &RandomState) -> Option<Micros> {
        let mut soonest = Micros::MAX;
        self.entries.retain(|(_, word)| {
            let idle_in = self.cells.read(*word, |cell| cell.idle_in(self.now));
            if idle_in == Some(0) {
                self.cells.remove(*word);
                return false;
            }
            if let Some(index) = word.cell()
                && let Some(packed) = self.cells.slab[index].pack(&self.cells.rule)
            {
                self.cells.remove(std::mem::replace(word, Word::new(packed)));
            }
            soonest = soonest.min(idle_in.unwrap_or(Micros::MAX));
            true
        });
        if self.entries.len() <= self.entries.num_buckets() / 4 {
            self.entries.shrink_to_fit(|(key, _)| hasher.hash_one(key));
        }
        if self.cells.slab.len() < self.cells.slab.capacity() / 4 {
            self.repack(self.cells.rule);
        }
        (soonest < Micros::MAX).then_some(soonest)
    }

    /// What `copy` makes of each key's cell.
    pub fn copies<R>(&mut self, copy: impl Fn(&mut Cell, Micros) -> R) -> Vec<(K, R)>
    where
        K: Clone,
    {
        let Self { entries, cells, now } = self;
        entries.iter().map(|(key, word)| (key.clone(), cells.read(*word, |cell| copy(cell, *now)))).collect()
    }

    /// Puts every key under a new rule, and returns the waiters that this concerns.
    pub fn change_rule(&mut self, rule: &Rule) -> Vec<Waker> {
        let mut wakers = Vec::new();
        for (_, cell) in self.cells.slab.iter_mut().filter(|(_, cell)| !cell.has_own_rule) {
            cell.catch_up(rule, self.now);
            wakers.append(&mut cell.end_visit(self.now));
        }
        self.repack(*rule);
        wakers
    }

    /// Stores every key anew with `rule` as the shard's, which packs the cells that can be packed
    /// and gathers the others at the front of a smaller slab.
    fn repack(&mut self, rule: Rule) {
        let old_rule = std::mem::replace(&mut self.cells.rule, rule);
        let mut loose = Vec::new();
        for (_, word) in &mut self.entries {
            let cell = match word.get() {
                Stored::Packed { .. } if old_rule == rule => continue,
                Stored::Cell(index) if self.cells.slab[index].is_pinned() => continue,
                Stored::Cell(index) => self.cells.slab.remove(index),
                Stored::Packed { bits, refused } => {
                    let mut cell = Cell::unpack(&old_rule, bits, refused);
                    cell.catch_up(&rule, self.now);
                    cell
                }
            };
            match cell.pack(&rule) {
                Some(packed) => *word = Word::new(packed),
                None => loose.push((word, cell)),
            }
        }
        self.cells.slab.shrink_to_fit();
        for (word, cell) in loose {
            *word = self.cells.store(cell);
        }
    }
}
