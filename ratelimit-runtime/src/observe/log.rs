//! Logging that a flood cannot turn into a second flood.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{algorithm::Micros, store::Clock, warning};

/// Lets a few events through each second, and counts the rest.
#[derive(Debug, Default)]
pub(crate) struct Throttle {
    second: AtomicU64,
    seen: AtomicU64,
}

impl Throttle {
    pub const fn new() -> Self {
        Self { second: AtomicU64::new(0), seen: AtomicU64::new(0) }
    }

    /// If this event may be logged, how many were left out before it.
    pub fn admit(&self, now: Micros, per_second: u64) -> Option<u64> {
        let second = now / 1_000_000;
        if self.second.load(Relaxed) < second && self.second.fetch_max(second, Relaxed) < second {
            return Some(self.seen.swap(1, Relaxed).saturating_sub(per_second));
        }
        (self.seen.fetch_add(1, Relaxed) < per_second).then_some(0)
    }
}

/// Reports a mistake in the set-up that is costing requests a 500, at most once a second.
#[cold]
pub(crate) fn complain(throttle: &Throttle, message: fmt::Arguments<'_>) {
    if throttle.admit(Clock::default().now(), 1).is_some() {
        warning::error(message);
    }
}
