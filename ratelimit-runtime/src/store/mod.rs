//! Where usage is kept, in memory, in a file or in Redis, and how requests wait for it.
//!
//! A [`Demand`] is the way in. Nothing here knows about HTTP.

mod alarm;
mod clock;
mod counter;
mod decision;
mod demand;
#[cfg(feature = "file")]
mod file;
mod forecast;
mod journal;
mod memory;
mod queue;
#[cfg(feature = "redis")]
mod redis;
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "Redis is the only backend"))]
mod remote;
mod rulings;
mod settlement;
mod slots;
mod terms;

#[cfg(feature = "redis")]
pub(crate) use self::redis::Board;
pub use clock::Clock;
pub(crate) use counter::Counter;
pub(crate) use decision::{Lease, Lender, Mode, Outlook, Partition, Progress};
pub use decision::{Reason, Refusal};
pub(crate) use demand::{Demand, Grant, Obstacle};
#[cfg(feature = "file")]
pub use file::{FileError, FileStore};
pub(crate) use memory::{Access, Census, CensusReport, Table, TableSettings};
pub use queue::QueueOrder;
pub(crate) use queue::QueueRule;
pub(crate) use remote::{Freshness, Lineup, Remote, Shared};
pub(crate) use rulings::{Change, Label, Numbers, Ruling, Rulings, Whose};
pub(crate) use slots::{assign_slots, slots_vary};
pub(crate) use terms::Terms;
#[cfg(feature = "redis")]
pub use {
    self::redis::{RedisError, RedisServers, RedisStore},
    remote::OnOutage,
};
#[cfg(feature = "file")]
pub(crate) use {
    file::{Kept, Role, Writer},
    slots::expect_any_choice,
};
