//! The algorithms, as pure functions of usage, time and cost in exact integer arithmetic.
//!
//! A [`Rule`] holds a limit's numbers and a [`Meter`] what one key has spent. They are apart so
//! that the numbers can change while the usage stays.

#[cfg(feature = "calendar")]
mod calendar;
mod calendar_window;
mod concurrency;
mod fixed_window;
mod lineage;
mod meter;
mod quota;
mod rule;
mod sliding_window;
mod stamp;
mod summary;
mod token_bucket;
mod usage;
#[cfg(feature = "calendar")]
pub(crate) mod zone;

#[cfg(feature = "calendar")]
pub(crate) use calendar::Calendar;
#[cfg(feature = "calendar")]
pub use calendar::Period;
pub(crate) use calendar_window::CalendarWindow;
pub(crate) use concurrency::Concurrency;
pub(crate) use fixed_window::FixedWindow;
pub(crate) use lineage::{CounterId, Handover, Variant, successions};
pub(crate) use meter::{Meter, PACKED_BITS, Receipt};
pub use quota::Quota;
pub(crate) use rule::{Algorithm, Micros, Rule, micros, whole_seconds};
pub(crate) use sliding_window::SlidingWindow;
pub(crate) use stamp::Stamp;
pub(crate) use summary::Summary;
pub(crate) use token_bucket::TokenBucket;
pub(crate) use usage::Usage;
