//! Where usage is kept, in memory or in Redis, and how requests wait for it.
//!
//! Nothing here knows about HTTP.

mod alarm;
mod claim;
mod clock;
mod counter;
mod decision;
mod forecast;
mod ledger;
mod lock;
mod memory;
mod queue;
#[cfg(feature = "redis")]
mod redis;
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "Redis is the only backend"))]
mod shared;

pub(crate) use claim::{Claim, Denial, Grants, KeptClaim};
pub use clock::Clock;
pub(crate) use counter::{Counter, Partition};
pub(crate) use decision::{Ask, Grant, Lease};
pub use decision::{Reason, Refusal};
pub(crate) use ledger::{Progress, Refund, Store};
pub(crate) use memory::{Census, CensusReport, Table};
pub use queue::QueueOrder;
pub(crate) use queue::QueueRule;
#[cfg(feature = "redis")]
pub use {
    redis::{RedisError, RedisStore},
    shared::OnOutage,
};
