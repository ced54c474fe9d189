//! Usage that is shared with other processes, whatever keeps it.
//!
//! A [`Backend`](backend::Backend) spends atomically and reports the usage. Waits and quotas are
//! then worked out here, by the arithmetic that the in-memory store uses.

mod backend;
mod queues;
mod readings;
mod store;

#[cfg(feature = "redis")]
pub(super) use backend::{Backend, Operation, Reply, ReplyFuture, Report};
pub(super) use backend::{Entry, Outage};
pub(super) use readings::Reading;
pub use store::OnOutage;
pub(crate) use store::{Freshness, Remote};
