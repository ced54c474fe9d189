//! What a limiter tells its operators: events, metrics and logs.

mod log;
#[cfg(feature = "metrics")]
mod metrics;
mod observer;

pub(crate) use log::{Throttle, complain};
#[cfg(feature = "metrics")]
pub use metrics::Metrics;
pub(crate) use observer::Watch;
pub use observer::{Event, Observer, Outcome};
