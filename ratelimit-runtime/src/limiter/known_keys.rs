//! Finds out when a plan's branches read different things under one kind of key.
//!
//! A closure has no name that is the same in every build, so the two cannot be given a counter each.

use std::sync::OnceLock;

use ahash::RandomState;

use crate::{
    lock::Lock,
    policy::{Computed, Inputs, Key},
};

/// Bounds the list, for a plan that makes up kinds of key as it goes.
const MOST_KNOWN: usize = 64;
const RECENT_VALUES: usize = 4096;

type Slot = Lock<Option<(u64, Computed)>>;

#[derive(Default)]
pub(super) struct KnownKeys {
    /// For each kind of key with a closure in it, those that the plan chose when it first chose that kind.
    first: Lock<Vec<Key>>,
    /// By the hash of a value, the closure with captures that gave it.
    recent: OnceLock<Box<[Slot]>>,
    hasher: RandomState,
}

impl KnownKeys {
    /// What to tell the user, if one of the keys that a plan `chose` would share another's counters.
    pub fn mix_up<'a>(
        &self,
        chose: &(impl Iterator<Item = &'a Key> + Clone),
        inputs: Inputs<'_>,
    ) -> Option<String> {
        let (_, mixed_up) = chose.clone().enumerate().find(|&(place, key)| {
            key.may_come_later()
                && (self.is_new_closure(key, chose, inputs) || self.has_anothers_value(key, place, inputs))
        })?;
        Some(format!(
            "its branches have different keys of the kind {:?}, which would share counters. Give each a kind of its own \
             with `Key::value`",
            mixed_up.kind
        ))
    }

    fn is_new_closure<'a>(
        &self,
        key: &Key,
        chose: &(impl Iterator<Item = &'a Key> + Clone),
        inputs: Inputs<'_>,
    ) -> bool {
        let mut known = self.first.lock();
        let namesakes: Vec<_> = known.iter().filter(|known| known.kind == key.kind).cloned().collect();
        if namesakes.is_empty() && known.len() < MOST_KNOWN {
            known.extend(chose.clone().filter(|other| other.kind == key.kind).cloned());
        }
        drop(known);
        !namesakes.is_empty() && !namesakes.iter().any(|known| read_alike(known, key, inputs))
    }

    /// A closure may capture the caller's id, so other captures prove nothing. Two that gave one
    /// value and disagree on this request do read different things.
    fn has_anothers_value(&self, key: &Key, place: usize, inputs: Inputs<'_>) -> bool {
        key.closures().into_iter().enumerate().filter(|(_, it)| it.has_captures).any(|(part, closure)| {
            let Some(value) = closure.value(inputs) else { return false };
            let hash = self.hasher.hash_one((&key.kind, place, part, &value));
            let recent = self.recent.get_or_init(|| (0..RECENT_VALUES).map(|_| Lock::default()).collect());
            let slot = &recent[usize::try_from(hash >> 32).unwrap_or(0) % RECENT_VALUES];
            let earlier = slot.lock().clone().filter(|(its_hash, _)| *its_hash == hash);
            if earlier.is_none() {
                // The user's closure is dropped after the lock.
                let _displaced = slot.lock().replace((hash, closure.clone()));
            }
            earlier.is_some_and(|(_, earlier)| earlier.value(inputs) != Some(value))
        })
    }
}

/// Two closures on the same extension may well be the same one, written twice.
fn read_alike(one: &Key, other: &Key, inputs: Inputs<'_>) -> bool {
    one.closures().into_iter().zip(other.closures()).all(|(one, other)| {
        one.closure == other.closure
            || one.wanted().zip(other.wanted()).is_some_and(|(one, other)| one.forms == other.forms)
                && one.value(inputs) == other.value(inputs)
    })
}
