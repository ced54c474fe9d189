//! One call of the script, from when it is first sent until its outcome is known.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::wire::{Envelope, Request};
use crate::algorithm::Micros;
use crate::store::{
    decision::Partition,
    remote::{Job, Link},
};

/// Keeps a call to about a third of a millisecond of the server's time.
const ENTRIES_PER_CALL: usize = 128;
/// A receipt lasts an hour, and without it a call could run twice.
const RESENT_FOR: Duration = Duration::from_secs(55 * 60);
/// Of errors from a server that has passed the probe.
const MOST_ERRORS: u8 = 3;

pub(super) struct Call {
    pub jobs: Vec<Job>,
    /// Its key, unless the call had to do without.
    pub receipt: Option<String>,
    /// As it was last sent.
    pub request: Option<Arc<Request>>,
    pub is_resent: bool,
    pub errors: u8,
    /// In the worker's ticks: since when the jobs have waited, and when the call was last sent.
    pub since: u64,
    pub sent_at: u64,
    /// By the link's clock.
    pub sent: Micros,
    pub made: Instant,
}

/// The key that picks a job's slot.
pub(super) fn slot(job: &Job) -> Partition {
    job.entries[0].view.name.key
}

/// Divides jobs among calls, and keeps the order of those with the same key.
pub(super) fn batches(mut jobs: Vec<Job>, spans_slots: bool) -> impl Iterator<Item = Vec<Job>> {
    if !spans_slots {
        jobs.sort_by_key(slot);
    }
    let mut waiting = jobs.into_iter();
    std::iter::from_fn(move || {
        let (first, mut entries, mut last) = (waiting.as_slice().first()?, 0, None);
        let goes_along = |job: &&Job| {
            entries += job.entries.len();
            // Permits ahead must not be let go in one call, and charged in another.
            let is_about_last =
                last.replace(Arc::as_ptr(&job.entries[0].view)) == Some(Arc::as_ptr(&job.entries[0].view));
            entries <= ENTRIES_PER_CALL * (1 + usize::from(is_about_last))
                && (spans_slots || slot(job) == slot(first))
        };
        let size = waiting.as_slice().iter().take_while(goes_along).count().max(1);
        Some(waiting.by_ref().take(size).collect())
    })
}

impl Call {
    pub fn new(jobs: Vec<Job>, receipt: Option<String>, since: u64) -> Self {
        let made = Instant::now();
        Self {
            jobs,
            receipt,
            request: None,
            is_resent: false,
            errors: 0,
            since,
            sent_at: since,
            sent: 0,
            made,
        }
    }

    pub fn encode(&mut self, envelope: Envelope<'_>) -> Arc<Request> {
        let envelope = Envelope { receipt: self.receipt.as_deref(), is_resent: self.is_resent, ..envelope };
        self.request.insert(Arc::new(Request::new(&self.jobs, envelope))).clone()
    }

    /// After a connection was lost, with the call's outcome unknown.
    pub fn can_be_resent(&self) -> bool {
        self.receipt.is_some() && self.errors < MOST_ERRORS && self.made.elapsed() < RESENT_FOR
    }

    /// Has the requests that wait for this call go on without it.
    pub fn dismiss_callers(&mut self) {
        self.jobs.iter_mut().for_each(Job::dismiss_caller);
    }

    /// Takes the call as done, with no outcome.
    pub fn give_up(self, link: &Link) {
        self.jobs.into_iter().for_each(|mut job| job.confirm(link, None));
    }
}
