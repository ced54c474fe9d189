//! Named rate-limit policies for axum.
#![warn(missing_docs, missing_debug_implementations)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used))]

// Dependencies run one way: http → policy → store → algorithm.
mod algorithm;
mod http;
mod policy;
mod store;

#[doc(hidden)]
#[path = "macro_support.rs"]
pub mod __private;

pub use ratelimit_macros::{disable_rate_limiting, enable_rate_limiting};

#[cfg(feature = "toml")]
pub use crate::policy::ConfigError;
#[cfg(feature = "metrics")]
pub use crate::policy::Metrics;
#[cfg(feature = "redis")]
pub use crate::store::{OnOutage, RedisError, RedisStore};
pub use crate::{
    algorithm::Quota,
    http::{ClientIp, Endpoint, GroupLayer, RateLimitLayer},
    policy::{
        BuildError, Builder, Config, Event, HandlerInfo, IntoPolicy, Key, KeyedLimiter, Limit, LimitError,
        ManualKey, Observer, Outcome, Permit, Policy, PolicyHandle, PolicyInfo, PolicyTable, Problem, Proxy,
        QuotaHeaders, RateLimiter, Rejection, Reservation,
    },
    store::{Clock, QueueOrder, Reason, Refusal},
};
