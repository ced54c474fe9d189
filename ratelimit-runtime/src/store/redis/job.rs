use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::{
    algorithm::Rule,
    store::remote::{Operation, Reply},
};

/// The version of the keys' names and values. A change to either needs a new one, and a migration.
pub(super) const FORMAT: &str = "v1";

/// One operation on its way to Redis.
pub(super) struct Job {
    pub action: Action,
    pub entries: SmallVec<[JobEntry; 1]>,
    /// Dropped unanswered if Redis fails.
    pub reply: Option<oneshot::Sender<Reply>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Asked(Operation),
    Release,
    Renew,
    Probe,
}

#[derive(Clone)]
pub(super) struct JobEntry {
    pub key: String,
    pub rule: Rule,
    pub permits: u64,
    /// Concurrency only. Unique in this store.
    pub lease: usize,
}

/// What the worker hears from requests.
pub(super) enum Mail {
    Job(Job),
    Release(usize),
}

impl Job {
    /// A job whose outcome nobody waits for.
    pub fn unattended(action: Action, entry: JobEntry) -> Self {
        Self { action, entries: SmallVec::from_buf([entry]), reply: None }
    }

    /// A write that leaves nothing behind, in the cluster slot of `tag`.
    pub fn probe(prefix: &str, tag: &str) -> Self {
        let key = format!("{prefix}:{FORMAT}:probe:{{{tag}}}");
        Self::unattended(Action::Probe, JobEntry { key, rule: Rule::concurrency(1), permits: 1, lease: 0 })
    }

    /// The part of the keys that picks their slot in a cluster.
    pub fn tag(&self) -> &str {
        let tagged = self.entries.first().and_then(|entry| entry.key.rsplit_once('{'));
        tagged.map_or("", |(_, tag)| tag.trim_end_matches('}'))
    }
}
