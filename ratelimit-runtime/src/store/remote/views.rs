//! A bounded table of views.

use std::sync::Arc;

use ahash::RandomState;
use hashbrown::HashTable;

use super::view::{Name, View};
use crate::{algorithm::Micros, lock::Lock};

const SHARDS: usize = 128;
const VIEWS_PER_SHARD: usize = 1024;
/// How many an eviction compares, and how far it looks for them.
const SAMPLE: usize = 8;
const LONGEST_SEARCH: usize = 64;

pub(crate) struct Views {
    shards: Box<[Lock<HashTable<Arc<View>>>]>,
    hasher: RandomState,
}

/// A view that a request or a call has in hand stays, and their number bounds the excess.
fn is_in_hand(view: &Arc<View>) -> bool {
    Arc::strong_count(view) > 1
}

#[expect(clippy::cast_possible_truncation, reason = "any bits of the hash will do")]
impl Views {
    pub fn new() -> Self {
        Self { shards: (0..SHARDS).map(|_| Lock::default()).collect(), hasher: RandomState::new() }
    }

    /// In a full shard, a new view displaces one whose key has used little.
    pub fn find_or_add(&self, name: Name, now: Micros, skew: Micros) -> Arc<View> {
        let hash = self.hasher.hash_one(&name);
        let mut views = self.shards[(hash >> 32) as usize % SHARDS].lock();
        if let Some(view) = views.find(hash, |view| view.name == name) {
            return view.clone();
        }
        if views.len() >= VIEWS_PER_SHARD {
            let nearby =
                (0..LONGEST_SEARCH).map(|step| (hash as usize).wrapping_add(step) % views.num_buckets());
            let worth =
                |bucket| Some((views.get_bucket(bucket).filter(|it| !is_in_hand(it))?.worth(now), bucket));
            if let Some((_, bucket)) = nearby.filter_map(worth).take(SAMPLE).min()
                && let Ok(entry) = views.get_bucket_entry(bucket)
            {
                entry.remove();
            }
        }
        let view = Arc::new(View::new(name, skew));
        views.insert_unique(hash, view.clone(), |view| self.hasher.hash_one(&view.name));
        view
    }

    pub fn select(&self, wanted: impl Fn(&View) -> bool) -> Vec<Arc<View>> {
        let mut found = Vec::new();
        for shard in &self.shards {
            found.extend(shard.lock().iter().filter(|view| wanted(view)).cloned());
        }
        found
    }

    /// Drops the views of keys that are back at their full allowance.
    pub fn sweep(&self, now: Micros) {
        for shard in &self.shards {
            let mut views = shard.lock();
            views.retain(|view| is_in_hand(view) || view.worth(now) > 0);
            if views.len() <= views.num_buckets() / 4 {
                views.shrink_to_fit(|view| self.hasher.hash_one(&view.name));
            }
        }
    }
}
