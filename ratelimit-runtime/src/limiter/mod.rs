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
mod manual_key;
mod misspelling;
mod mistakes;
mod partition;
mod plan;
mod rate_limiter;
mod refuse;
mod registry;
mod report;
mod reservation;
mod snapshot;
mod spelling;
mod subject;
mod waiting;
mod waiting_room;

pub(crate) use admit::Admission;
pub(crate) use audit::Holder;
pub use builder::Builder;
pub(crate) use checkpoint::{Checkpoint, Stop, Target};
pub(crate) use claim::Claims;
pub use handle::PolicyHandle;
pub use listing::{PolicyInfo, PolicyTable};
pub use manual_key::ManualKey;
pub use rate_limiter::RateLimiter;
pub(crate) use refuse::{Surroundings, cover_route};
pub use registry::{Declaration, Listed, NameList, Use};
pub use reservation::Reservation;
pub(crate) use reservation::{Lifts, Reservations};
pub(crate) use snapshot::Snapshot;
pub use subject::Supplied;
pub(crate) use subject::{Postponed, Stage, Subject};
