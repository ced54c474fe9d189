//! Which of a counter's keys have changed since a store last saved them.

use std::{
    mem,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ahash::HashSet;

use super::decision::Partition;
use crate::lock::Lock;

const STRIPES: usize = 64;

#[derive(Default)]
pub(super) struct Journal {
    is_kept: AtomicBool,
    stripes: OnceLock<Box<[Stripe]>>,
}

#[derive(Default)]
#[repr(align(128))]
struct Stripe(Lock<HashSet<Partition>>);

/// Notes a key when dropped, and so after the change, even if that ends a wait.
pub(super) struct Change<'a>(pub &'a Journal, pub Partition);

impl Drop for Change<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.note(self.1);
    }
}

#[cfg_attr(not(feature = "file"), expect(dead_code, reason = "only the file store keeps one"))]
impl Journal {
    #[inline]
    pub fn note(&self, key: Partition) {
        if self.is_kept.load(Relaxed) {
            self.add(key);
        }
    }

    #[inline(never)]
    fn add(&self, key: Partition) {
        let stripes = self.stripes.get_or_init(|| (0..STRIPES).map(|_| Stripe::default()).collect());
        stripes[key.spread() % STRIPES].0.lock().insert(key);
    }

    pub fn keep(&self, is_kept: bool) {
        self.is_kept.store(is_kept, Relaxed);
    }

    pub fn take(&self) -> impl Iterator<Item = Partition> {
        let take = |stripe: &Stripe| {
            // As many will change again, and a request should not wait for the set to grow.
            let size = stripe.0.lock().len();
            let fresh = HashSet::with_capacity_and_hasher(size, ahash::RandomState::new());
            mem::replace(&mut *stripe.0.lock(), fresh)
        };
        self.stripes.get().into_iter().flatten().flat_map(take)
    }
}
