//! Finds out when a plan's branches read different things under one kind of key.
//!
//! A closure has no name that is the same in every build, so the two cannot be given a counter each.

use axum::http::request::Parts;

use crate::{lock::Lock, policy::Key};

/// Bounds the list, for a plan that makes up kinds of key as it goes.
const MOST_KNOWN: usize = 64;

/// For each kind of key with a closure in it, those that the plan chose when it first chose that kind.
#[derive(Default)]
pub(super) struct KnownKeys(Lock<Vec<Key>>);

impl KnownKeys {
    /// What to tell the user, if one of the keys that a plan `chose` would share another's counters.
    pub fn mix_up<'a>(
        &self,
        chose: &(impl Iterator<Item = &'a Key> + Clone),
        request: &Parts,
    ) -> Option<String> {
        let mixed_up = chose.clone().filter(|key| key.may_come_later()).find(|key| {
            let mut known = self.0.lock();
            let namesakes: Vec<_> = known.iter().filter(|known| known.kind == key.kind).cloned().collect();
            if namesakes.is_empty() && known.len() < MOST_KNOWN {
                known.extend(chose.clone().filter(|other| other.kind == key.kind).cloned());
            }
            drop(known);
            !namesakes.is_empty() && !namesakes.iter().any(|known| read_alike(known, key, request))
        })?;
        Some(format!(
            "its branches have different keys of the kind {:?}, which would share counters. Give each a kind of its own \
             with `Key::value`",
            mixed_up.kind
        ))
    }
}

/// Two closures on the same extension may well be the same one, written twice.
fn read_alike(one: &Key, other: &Key, request: &Parts) -> bool {
    one.closures().into_iter().zip(other.closures()).all(|(one, other)| {
        let [mut first, mut second] = [String::new(), String::new()];
        one.closure == other.closure
            || one.extension.is_some()
                && one.extension == other.extension
                && (one.write)(request, &mut first) == (other.write)(request, &mut second)
                && first == second
    })
}
