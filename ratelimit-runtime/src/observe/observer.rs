use std::{sync::Arc, time::Duration};

use crate::{
    algorithm::Micros,
    store::{Clock, Reason},
};

/// Hears what a limiter does. It is called on the request path, so it must be quick.
pub trait Observer: Send + Sync + 'static {
    /// Takes note of one event.
    fn observe(&self, event: &Event<'_>);
}

/// Something that a limiter did. Only a refusal says who the client was.
///
/// `policy` is a policy's name, or `global`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Event<'a> {
    /// A policy dealt with a request. Of several policies, only the one that refused is named.
    ///
    /// A limit's refusal has its `key`: an address, a [readable](crate::Key::readable) value, or else `#` and a digest.
    #[non_exhaustive]
    Request { policy: &'a str, outcome: Outcome, key: Option<&'a str> },
    /// A request joined a queue.
    #[non_exhaustive]
    Queued { policy: &'a str },
    /// A request left a queue, served or not, after it had `waited`.
    #[non_exhaustive]
    Dequeued { policy: &'a str, waited: Duration },
    /// A request took a concurrency permit.
    #[non_exhaustive]
    PermitTaken { policy: &'a str },
    /// A concurrency permit came back after it was `held`.
    #[non_exhaustive]
    PermitReleased { policy: &'a str, held: Duration },
    /// A request lacked the policy's key, and was counted under its address.
    #[non_exhaustive]
    KeyFallback { policy: &'a str },
    /// Since the last such event, at most 15 seconds ago, the keys in memory grew by `growth`,
    /// and `evictions` keys still in use were dropped at the cap.
    #[non_exhaustive]
    Keys { policy: &'a str, growth: isize, evictions: u64 },
    /// A request was decided without the shared store, which could not be used.
    #[non_exhaustive]
    StoreFailed { policy: &'a str },
    /// The shared store is `available` or not: at startup, and at each change.
    #[non_exhaustive]
    StoreState { available: bool },
}

/// How a request fared with a policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It passed.
    Admitted,
    /// It was refused.
    Refused(Reason),
    /// It passed only because the limit is [report-only](crate::Policy::report_only).
    WouldRefuse(Reason),
    /// Its client went away while it was queued.
    Cancelled,
}

/// The limiter's observer, if it has one, and the clock that spans are measured on.
#[derive(Clone, Default)]
pub(crate) struct Watch {
    pub observer: Option<Arc<dyn Observer>>,
    pub clock: Clock,
}

struct Both<T>(Arc<dyn Observer>, T);

impl<T: Observer> Observer for Both<T> {
    fn observe(&self, event: &Event<'_>) {
        self.0.observe(event);
        self.1.observe(event);
    }
}

impl Watch {
    pub fn add(&mut self, observer: impl Observer) {
        self.observer = Some(match self.observer.take() {
            Some(earlier) => Arc::new(Both(earlier, observer)),
            None => Arc::new(observer),
        });
    }

    #[inline]
    pub fn tell(&self, event: Event<'_>) {
        if let Some(observer) = &self.observer {
            observer.observe(&event);
        }
    }

    pub fn since(&self, start: Micros) -> Duration {
        Duration::from_micros(self.clock.now().saturating_sub(start))
    }
}
