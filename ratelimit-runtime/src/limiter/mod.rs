//! The limiter itself: what it is built from, and how it admits a request.
//!
//! The [`builder`]'s spec is [`compile`]d, and each request works with a [`snapshot`] of that. At
//! a [`checkpoint`] it [`draw`]s up claims, and one loop [`admit`]s it. That ends in a [`reservation`],
//! perhaps after [`waiting`], or else [`refuse`] works out what to tell the client. A [`handle`]
//! does the same by hand.

mod admit;
mod audit;
mod builder;
mod checkpoint;
mod claim;
mod compile;
mod compiled;
mod counters;
mod digest;
mod draw;
mod handle;
mod known_keys;
mod listing;
mod partition;
mod plan;
mod rate_limiter;
mod refuse;
mod registry;
mod report;
mod reservation;
mod snapshot;
mod waiting;
mod waiting_room;

pub(crate) use admit::Admission;
pub use builder::Builder;
pub(crate) use checkpoint::{Checkpoint, Stop, Target};
pub(crate) use claim::Claims;
pub use handle::{ManualKey, PolicyHandle};
pub use listing::{PolicyInfo, PolicyTable};
pub(crate) use partition::Subject;
pub use rate_limiter::RateLimiter;
pub(crate) use refuse::Surroundings;
pub use registry::{Declaration, Listed, NameList, Use};
pub use reservation::Reservation;
pub(crate) use reservation::{Lifts, Reservations};
pub(crate) use snapshot::Snapshot;
