//! What users declare, and how it turns one request into claims on the store.
//!
//! A [`Builder`] gathers [`Policy`]s, each made of [`Limit`]s and [`Key`]s. A [`Config`] is laid over
//! them, and [`compile`] makes the [`Settings`] that a [`request`] is checked against.

mod address;
mod audit;
mod blueprint;
mod builder;
mod compile;
mod config;
mod definition;
mod key;
mod keyed;
mod limit;
mod limiter;
mod listing;
mod log;
#[cfg(feature = "metrics")]
mod metrics;
mod network;
mod observer;
mod partition;
mod problem;
mod proxy;
mod registry;
mod rejection;
mod request;
mod settings;

pub(crate) use address::Address;
pub use builder::Builder;
pub use config::Config;
#[cfg(feature = "toml")]
pub use config::ConfigError;
pub use definition::{IntoPolicy, Policy};
pub use key::Key;
pub use keyed::{KeyedLimiter, Permit};
pub use limit::{Limit, LimitError};
pub use limiter::RateLimiter;
pub use listing::{HandlerInfo, PolicyInfo, PolicyTable};
pub(crate) use log::{Throttle, complain};
#[cfg(feature = "metrics")]
pub use metrics::Metrics;
pub use observer::{Event, Observer, Outcome};
pub(crate) use partition::Subject;
pub use problem::{BuildError, Problem};
pub use proxy::Proxy;
pub(crate) use proxy::{Forwarding, Trust};
pub use registry::{Declaration, Listed, NameList, Use};
pub(crate) use rejection::Announcement;
pub use rejection::{QuotaHeaders, Rejection};
pub(crate) use request::{Admission, Check, Choices, Deposit, Lifts, Order, Paid, Purpose, Target, Trail};
pub use request::{ManualKey, PolicyHandle, Reservation};
pub(crate) use settings::Settings;
