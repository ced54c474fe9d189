use super::bill::Item;
use crate::{
    algorithm::Micros,
    policy::observer::{Event, Outcome, Watch},
    store::{Claim, Progress},
};

/// Tells the observer how a request's wait goes, even if the request is dropped.
pub(super) struct Waiting<'a> {
    watch: &'a Watch,
    items: &'a [Item<'a>],
    /// The policy whose queue the request is in, and since when.
    queued: Option<(&'a str, Micros)>,
}

impl<'a> Waiting<'a> {
    pub fn new(watch: &'a Watch, items: &'a [Item<'a>]) -> Self {
        Self { watch, items, queued: None }
    }

    pub fn finish(&mut self) {
        if let Some((policy, since)) = self.queued.take() {
            self.watch.tell(Event::Dequeued { policy, waited: self.watch.since(since) });
        }
    }
}

impl Progress for Waiting<'_> {
    fn queued(&mut self, claim: &Claim<'_>) {
        self.finish();
        let policy = &*self.items[claim.id].policy.name;
        self.watch.tell(Event::Queued { policy });
        self.queued = Some((policy, self.watch.clock.now()));
    }

    fn store_failed(&mut self, claim: &Claim<'_>) {
        self.watch.tell(Event::StoreFailed { policy: &self.items[claim.id].policy.name });
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some((policy, _)) = self.queued {
            self.finish();
            self.watch.tell(Event::Request { policy, outcome: Outcome::Cancelled });
        }
    }
}
