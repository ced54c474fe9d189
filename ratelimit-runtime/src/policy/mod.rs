//! What users declare, and how it turns one request into claims on the store.
//!
//! A [`Builder`] and a [`Config`] are compiled into `Settings`. A `Check` applies those to a
//! request, and ends in an `Admission` or a [`Rejection`].

mod address;
mod admission;
mod audit;
mod bill;
mod blueprint;
mod builder;
mod check;
mod choices;
mod compile;
mod config;
mod definition;
mod handle;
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
mod order;
mod partition;
mod plain;
mod problem;
mod proxy;
mod registry;
mod rejection;
mod settings;
mod waiting;

pub(crate) use address::Address;
pub(crate) use admission::Admission;
pub use builder::Builder;
pub(crate) use check::Check;
pub(crate) use choices::Choices;
pub use config::Config;
#[cfg(feature = "toml")]
pub use config::ConfigError;
pub use definition::{IntoPolicy, Policy};
pub use handle::{ManualKey, PolicyHandle, Reservation};
pub use key::Key;
pub use keyed::{KeyedLimiter, Permit};
pub use limit::{Limit, LimitError};
pub use limiter::RateLimiter;
pub use listing::{HandlerInfo, PolicyInfo, PolicyTable};
pub(crate) use log::{Throttle, complain};
#[cfg(feature = "metrics")]
pub use metrics::Metrics;
pub use observer::{Event, Observer, Outcome};
pub(crate) use order::{Order, Purpose, Target};
pub(crate) use partition::Subject;
pub use problem::{BuildError, Problem};
pub use proxy::Proxy;
pub(crate) use proxy::{Forwarding, Trust};
pub use registry::{Declaration, Listed, NameList, Use};
pub(crate) use rejection::Announcement;
pub use rejection::{QuotaHeaders, Rejection};
pub(crate) use settings::{Settings, Snapshot};
