//! The four algorithms, as pure functions of usage, time and cost in exact integer arithmetic.
//!
//! A [`Rule`] holds a limit's numbers and a [`Usage`] what one key has spent. They are apart so
//! that the numbers can change while the usage stays.

mod fixed_window;
mod rule;
mod sliding_window;
mod stamp;
mod token_bucket;
mod usage;

pub(crate) use rule::{Algorithm, Micros, Rule, micros};
pub use usage::Quota;
pub(crate) use usage::{PACKED_BITS, Receipt, Usage};

#[cfg(feature = "redis")]
pub(crate) use {
    fixed_window::FixedWindow, sliding_window::SlidingWindow, stamp::Stamp, token_bucket::TokenBucket,
};
