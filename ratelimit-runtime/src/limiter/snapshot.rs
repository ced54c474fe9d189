//! Hands each request the current config without making threads write to one cache line.
//!
//! An `Arc` that every thread clones costs a request more than its limit does. So each thread
//! clones a handle of its own.

use std::{ops::Deref, sync::Arc};

use super::compiled::Compiled;
use crate::lock::{Lock, OwnLine, Striped};

/// The config of one moment. A request keeps it to its end, and so never meets a mixture of two.
#[derive(Clone)]
pub(crate) struct Snapshot(Arc<OwnLine<Arc<Compiled>>>);

pub(super) struct Current(Striped<Lock<Snapshot>>);

impl Current {
    pub fn new(config: &Arc<Compiled>) -> Self {
        Self(Striped::new(|| Lock::new(Snapshot::new(config))))
    }

    #[inline]
    pub fn get(&self) -> Snapshot {
        self.0.own().lock().clone()
    }

    pub fn set(&self, config: &Arc<Compiled>) {
        for stripe in self.0.all() {
            let new = Snapshot::new(config);
            // Dropped after the lock.
            let _former = std::mem::replace(&mut *stripe.lock(), new);
        }
    }
}

impl Snapshot {
    pub(super) fn new(config: &Arc<Compiled>) -> Self {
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
