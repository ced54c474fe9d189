use std::pin::Pin;

use smallvec::SmallVec;

use crate::{
    algorithm::{Micros, Receipt, Usage},
    store::{
        counter::Partition,
        decision::{Ask, Lease},
    },
};

/// The shared store gave no answer. What it was asked may or may not have been done.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outage;

#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub counter: &'a str,
    pub key: Partition,
    pub ask: &'a Ask,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    /// Spends from every entry, or from none.
    Spend,
    Refund(Receipt),
    Reset,
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub spent: bool,
    /// By the backend's clock.
    pub now: Micros,
    /// One for each entry.
    pub readings: SmallVec<[Reading; 1]>,
}

/// An entry after the operation, under the rule that it was asked with.
#[derive(Debug)]
pub(crate) struct Reading {
    pub usage: Usage,
    pub lease: Option<Lease>,
}

pub(crate) type Pending = Pin<Box<dyn Future<Output = Result<Reply, Outage>> + Send>>;

pub(crate) trait Backend: Send + Sync {
    /// Whether entries with different keys can be in one operation.
    fn is_atomic_across_keys(&self) -> bool;

    /// Starts an operation, after all that were started before it. It runs even if the answer is
    /// not awaited, but permits that nobody collects go back.
    fn start(&self, operation: Operation, entries: &[Entry<'_>]) -> Pending;
}
