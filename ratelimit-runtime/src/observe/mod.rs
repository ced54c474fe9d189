//! What a limiter tells its operators: events, metrics and logs.

mod log;
#[cfg(feature = "metrics")]
mod metrics;
mod observer;
#[cfg(feature = "admin")]
mod sketch;
#[cfg(feature = "admin")]
mod traffic;

pub(crate) use log::{Throttle, complain};
#[cfg(feature = "metrics")]
pub use metrics::Metrics;
pub(crate) use observer::Watch;
pub use observer::{Event, Observer, Outcome};
#[cfg(feature = "admin")]
pub(crate) use traffic::{Report, SPAN_SECONDS, STEP_SECONDS, Summary, Tracker, Traffic, Verdict, step_at};
