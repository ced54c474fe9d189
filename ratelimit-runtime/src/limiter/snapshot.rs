//! Hands each request the current config without making threads write to one cache line.
//!
//! An `Arc` that every thread clones costs a request more than its limit does. So each thread
//! clones a handle of its own.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::compiled::Compiled;
use crate::lock::Lock;

/// Threads beyond this many share.
const STRIPES: usize = 64;

#[repr(align(64))]
struct OwnLine<T>(T);

/// The config of one moment. A request keeps it to its end, and so never meets a mixture of two.
#[derive(Clone)]
pub(crate) struct Snapshot(Arc<OwnLine<Arc<Compiled>>>);

pub(super) struct Current([OwnLine<Lock<Snapshot>>; STRIPES]);

impl Current {
    pub fn new(config: &Arc<Compiled>) -> Self {
        Self(std::array::from_fn(|_| OwnLine(Lock::new(Snapshot::new(config)))))
    }

    #[inline]
    pub fn get(&self) -> Snapshot {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        self.0[THREAD.with(|number| number % STRIPES)].0.lock().clone()
    }

    pub fn set(&self, config: &Arc<Compiled>) {
        for stripe in &self.0 {
            let new = Snapshot::new(config);
            // Dropped after the lock.
            let _former = std::mem::replace(&mut *stripe.0.lock(), new);
        }
    }
}

impl Snapshot {
    fn new(config: &Arc<Compiled>) -> Self {
        Self(Arc::new(OwnLine(config.clone())))
    }
}

impl Deref for Snapshot {
    type Target = Compiled;

    #[inline]
    fn deref(&self) -> &Compiled {
        &self.0.0
    }
}
