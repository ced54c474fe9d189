//! The limiter itself: what it is built from, and how it admits a request.
//!
//! The [`builder`]'s spec is [`compile`]d, and each request works with a [`snapshot`] of that. At
//! a [`checkpoint`] it [`draw`]s up claims, and one loop [`admit`]s it. That ends in a [`booking`],
//! perhaps after [`waiting`], or else [`refuse`] works out what to tell the client. A [`handle`]
//! does the same by hand. A [`reservation`] lets the user settle it.

mod admit;
mod audit;
mod booking;
mod builder;
mod case;
mod checkpoint;
mod claim;
mod compile;
mod compiled;
mod counters;
mod digest;
mod draw;
mod handle;
mod known_keys;
mod label;
mod listing;
mod manual_key;
mod misspelling;
mod mistakes;
mod overrides;
#[cfg(feature = "admin")]
mod oversight;
mod partition;
mod plan;
mod rate_limiter;
mod refuse;
mod registry;
mod report;
mod reservation;
mod rulings;
mod snapshot;
mod spelling;
mod storage;
mod subject;
#[cfg(feature = "admin")]
mod tracking;
mod usage;
mod waiting;
mod waiting_room;

pub(crate) use admit::Admission;
pub(crate) use audit::Holder;
pub(crate) use booking::{Booking, Bookings, Lifts};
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
pub(crate) use snapshot::Snapshot;
pub use storage::Store;
pub use subject::Supplied;
pub(crate) use subject::{Postponed, Stage, Subject};
pub use usage::LimitUsage;
#[cfg(feature = "admin")]
pub(crate) use {
    case::Case,
    oversight::{Oversight, Wanted},
};
