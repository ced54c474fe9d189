//! Usage that is shared with other processes, whatever keeps it.
//!
//! A [`Backend`] spends atomically and reports the usage. Waits and quotas are then worked out
//! here, by the arithmetic that the in-memory store uses.

mod backend;
mod lines;
mod refusals;
mod store;

pub(super) use backend::Outage;
#[cfg(feature = "redis")]
pub(super) use backend::{Backend, Entry, Operation, Pending, Reading, Reply};
pub use store::OnOutage;
pub(super) use store::Shared;
