use std::sync::{
    OnceLock,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use ahash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::ruling::{Change, Label, Ruling, Whose};
use crate::{algorithm::Micros, lock::Lock, store::decision::Partition};

/// From this many keys on, new offenders are only limited. So a flood of them frees nobody.
const MOST_OFFENDERS: usize = 100_000;
const SHARDS: usize = 64;
const SWEEP_EVERY: Micros = 15_000_000;

/// By key, and then by policy.
type Shard = Lock<HashMap<Partition, SmallVec<[(String, Entry); 1]>>>;

#[derive(Default)]
pub(crate) struct Rulings {
    shards: OnceLock<Box<[Shard]>>,
    count: AtomicUsize,
    swept_at: AtomicU64,
    /// Whether a store wants to hear of changes, and whose have not been taken by it.
    pub is_stored: AtomicBool,
    changed: Lock<HashSet<Whose>>,
}

#[derive(Default)]
struct Entry {
    /// With the unsaved changes.
    ruling: Ruling,
    unsaved: Vec<Change>,
    /// The store's, of the ruling without them.
    version: u64,
}

/// A ruling for a store to save, unless its own is no longer `version`.
pub(crate) struct Unsaved {
    pub whose: Whose,
    pub ruling: Ruling,
    pub version: u64,
    pub changes: usize,
}

impl Rulings {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    fn shard(&self, key: Partition) -> &Shard {
        &self.shards.get_or_init(|| (0..SHARDS).map(|_| Lock::default()).collect())[key.spread() % SHARDS]
    }

    fn all_shards(&self) -> impl Iterator<Item = &Shard> {
        self.shards.get().into_iter().flatten()
    }

    pub fn read<R>(&self, policy: &str, key: Partition, read: impl FnOnce(&Ruling) -> R) -> Option<R> {
        let shard = self.shard(key).lock();
        shard.get(&key)?.iter().find(|(own, _)| own == policy).map(|(_, entry)| read(&entry.ruling))
    }

    fn edit<R>(&self, Whose { policy, key }: &Whose, edit: impl FnOnce(&mut Entry) -> R) -> R {
        let mut shard = self.shard(*key).lock();
        let entries = shard.entry(*key).or_default();
        let place = entries.iter().position(|(own, _)| own == policy).unwrap_or_else(|| {
            self.count.fetch_add(1, Relaxed);
            entries.push((policy.clone(), Entry::default()));
            entries.len() - 1
        });
        edit(&mut entries[place].1)
    }

    /// Says whether anything came of it.
    pub fn change(&self, whose: Whose, label: Label, change: Change) -> bool {
        let needs_no_entry = match change {
            Change::Offend { .. } => self.count.load(Relaxed) >= MOST_OFFENDERS,
            Change::Pardon | Change::ClearOverrides => true,
            Change::Block { .. } | Change::Override(_) => false,
        };
        if needs_no_entry && self.read(&whose.policy, whose.key, |_| ()).is_none() {
            return false;
        }
        let is_stored = self.is_stored.load(Relaxed);
        let has_changed = self.edit(&whose, |Entry { ruling, unsaved, .. }| {
            let before = ruling.clone();
            ruling.apply(&change);
            let has_changed = *ruling != before;
            if !label.text.starts_with('#') || ruling.label.text.is_empty() {
                ruling.label = label;
            }
            unsaved.extend((has_changed && is_stored).then_some(change));
            has_changed
        });
        if has_changed && is_stored {
            self.changed.lock().insert(whose);
        }
        has_changed
    }

    /// Drops those that no longer matter, if that is due.
    pub fn sweep(&self, now: Micros) {
        if now >= self.swept_at.load(Relaxed) + SWEEP_EVERY
            && self.swept_at.swap(now, Relaxed) + SWEEP_EVERY <= now
        {
            self.retain(|entry| now < entry.ruling.expiry());
        }
    }

    fn retain(&self, is_kept: impl Fn(&Entry) -> bool) {
        for shard in self.all_shards() {
            let mut shard = shard.lock();
            shard.retain(|_, entries| {
                let before = entries.len();
                entries.retain(|(_, entry)| is_kept(entry) || !entry.unsaved.is_empty());
                self.count.fetch_sub(before - entries.len(), Relaxed);
                !entries.is_empty()
            });
            shard.shrink_to_fit();
        }
    }

    #[cfg(any(feature = "admin", feature = "file"))]
    pub fn list(&self) -> Vec<(Whose, Ruling)> {
        let mut all = Vec::new();
        for shard in self.all_shards() {
            for (&key, entries) in shard.lock().iter() {
                all.extend(
                    entries
                        .iter()
                        .map(|(policy, it)| (Whose { policy: policy.clone(), key }, it.ruling.clone())),
                );
            }
        }
        all
    }

    pub fn has_unsaved(&self) -> bool {
        !self.changed.lock().is_empty()
    }

    /// Up to `most`. Each must come back to [`report`](Self::report).
    pub fn take_unsaved(&self, most: usize) -> Vec<Unsaved> {
        let taken: Vec<_> = self.changed.lock().extract_if(|_| true).take(most).collect();
        let unsaved = |whose: Whose| {
            let (ruling, version, changes) =
                self.edit(&whose, |it| (it.ruling.clone(), it.version, it.unsaved.len()));
            Unsaved { whose, ruling, version, changes }
        };
        taken.into_iter().map(unsaved).collect()
    }

    pub fn report(&self, Unsaved { whose, changes, .. }: Unsaved, is_saved: bool) {
        if is_saved {
            self.edit(&whose, |entry| drop(entry.unsaved.drain(..changes.min(entry.unsaved.len()))));
        } else {
            self.changed.lock().insert(whose);
        }
    }

    /// Takes in a store's ruling, and makes the unsaved changes again.
    pub fn hear(&self, whose: &Whose, ruling: Ruling, version: u64) {
        self.edit(whose, |entry| {
            (entry.ruling, entry.version) = (ruling, version);
            entry.unsaved.iter().for_each(|change| entry.ruling.apply(change));
        });
    }

    /// Before the store tells all that it has anew. [`forget_unheard`](Self::forget_unheard) comes after.
    pub fn doubt_all(&self) {
        for shard in self.all_shards() {
            shard.lock().values_mut().flatten().for_each(|(_, entry)| entry.version = 0);
        }
    }

    pub fn forget_unheard(&self) {
        self.retain(|entry| entry.version > 0);
    }
}
