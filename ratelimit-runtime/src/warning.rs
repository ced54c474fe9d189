//! Warnings that a program must not miss for want of a `tracing` subscriber.

use std::{
    fmt,
    io::Write,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use tracing::subscriber::NoSubscriber;

/// A warning that is given only the first time.
#[derive(Debug)]
pub(crate) struct FirstTime(AtomicBool);

impl FirstTime {
    pub const fn new() -> Self {
        Self(AtomicBool::new(true))
    }

    #[inline]
    pub fn is_to_come(&self) -> bool {
        self.0.load(Relaxed)
    }

    #[cold]
    pub fn warn(&self, message: fmt::Arguments<'_>) {
        // Later callers only read, so they share the cache line.
        if self.is_to_come() && self.0.swap(false, Relaxed) {
            warn(message);
        }
    }
}

pub(crate) fn warn(message: fmt::Arguments<'_>) {
    tracing::warn!(target: "ratelimit", "{message}");
    print_unless_traced(message);
}

pub(crate) fn error(message: fmt::Arguments<'_>) {
    tracing::error!(target: "ratelimit", "{message}");
    print_unless_traced(message);
}

fn print_unless_traced(message: fmt::Arguments<'_>) {
    if tracing::dispatcher::get_default(tracing::Dispatch::is::<NoSubscriber>) {
        let _ = writeln!(std::io::stderr(), "rate limiter: {message}");
    }
}
