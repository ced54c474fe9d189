use std::{pin::Pin, sync::Arc};

use smallvec::SmallVec;

use crate::{
    algorithm::{Micros, Receipt, Usage},
    store::{
        decision::{Lease, Partition},
        memory::TableSettings,
        terms::Terms,
    },
};

/// The remote store gave no answer. What it was asked may or may not have been done.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outage;

/// One key's part in an operation.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub counter: &'a Arc<str>,
    pub settings: &'a TableSettings,
    pub key: Partition,
    pub terms: Terms,
    pub permits: u64,
}

impl Entry<'_> {
    /// Under the rule that is declared now, which a reload can change during a wait.
    pub fn current(&self) -> Self {
        Self { terms: Terms { rule: self.settings.declared_or(&self.terms.rule), ..self.terms }, ..*self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    /// Spends from every entry, or from none.
    Spend,
    /// Changes a grant to this many permits, and leaves the key under the rule that it has.
    Settle(Receipt, u64),
    Reset,
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub spent: bool,
    /// By the backend's clock.
    pub now: Micros,
    /// One for each entry. After them, unless settling, one for each entry whose permits pend: its
    /// requests in flight, kept like those of a concurrency limit.
    pub reports: SmallVec<[Report; 1]>,
}

/// A key after the operation.
#[derive(Debug)]
pub(crate) struct Report {
    pub usage: Usage,
    pub lease: Option<Lease>,
}

pub(crate) type ReplyFuture = Pin<Box<dyn Future<Output = Result<Reply, Outage>> + Send>>;

pub(crate) trait Backend: Send + Sync {
    /// Whether entries with different keys can be in one operation.
    fn is_atomic_across_keys(&self) -> bool;

    /// Starts an operation, after all that were started before it. It runs even if the answer is
    /// not awaited, but permits that nobody collects go back.
    fn start(&self, operation: Operation, entries: &[Entry<'_>]) -> ReplyFuture;
}
