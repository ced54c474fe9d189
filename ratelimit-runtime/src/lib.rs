//! Named rate-limit policies for axum, attached to handlers by attribute and checked before the
//! server takes a request.
//!
//! ```no_run
//! use std::{net::SocketAddr, time::Duration};
//!
//! use axum::{Router, routing::post};
//! use ratelimit_runtime::{Limit, RateLimiter, enable_rate_limiting};
//!
//! #[enable_rate_limiting("login")]
//! async fn login() {}
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let five_an_hour = Limit::sliding_window(5, Duration::from_secs(3600));
//!     let limiter = RateLimiter::builder().policy("login", five_an_hour.per_ip()).build()?;
//!     let app = Router::new().route("/login", post(login)).layer(limiter.layer());
//!     let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//!     Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
//! }
//! ```
//!
//! Start at [`Builder`], [`Limit`], [`Policy`] and [`enable_rate_limiting`]. Outside HTTP, use
//! [`KeyedLimiter`]. The manual is in the repository's `docs` folder.
//!
//! | Feature | Adds |
//! |---|---|
//! | `toml` | `Config::from_toml` |
//! | `calendar` | `Limit::calendar`, for quotas by the day or the month in any time zone |
//! | `file` | `FileStore`, to keep one process's usage across restarts |
//! | `redis` | `RedisStore`, to share limits between processes |
//! | `redis-tls` | The same with `rediss://` URLs, through rustls |
//! | `metrics` | `Metrics`, an [`Observer`] for versions 0.24 and 0.25 of the `metrics` crate |
//! | `aide` | Routing annotated handlers with aide 0.15, which then documents their 429 |
//! | `utoipa` | `RateLimiter::document`, for the 429s of a utoipa 6 document |
#![warn(missing_docs, missing_debug_implementations)]
#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used))]

// Dependencies run one way: admin → http → limiter, keyed → policy → client, observe, rejection → store →
// algorithm. Any of them may use `error`, `lock` and `warning`.
#[cfg(feature = "admin")]
mod admin;
mod algorithm;
mod client;
mod error;
mod http;
mod keyed;
mod limiter;
mod lock;
mod observe;
mod policy;
mod rejection;
mod store;
mod warning;

#[doc(hidden)]
#[path = "macro_support/mod.rs"]
pub mod __private;

pub use ratelimit_macros::{disable_rate_limiting, enable_rate_limiting};

#[cfg(feature = "calendar")]
pub use crate::algorithm::Period;
#[cfg(feature = "metrics")]
pub use crate::observe::Metrics;
#[cfg(feature = "toml")]
pub use crate::policy::ConfigError;
#[cfg(feature = "file")]
pub use crate::store::{FileError, FileStore};
#[cfg(feature = "redis")]
pub use crate::store::{OnOutage, RedisError, RedisServers, RedisStore};
pub use crate::{
    algorithm::Quota,
    client::Proxy,
    error::{BuildError, HandlerInfo, LimitError, OverrideError, Problem},
    http::{ClientIp, Endpoint, GroupLayer, RateLimitLayer, RateLimitService, ResponseFuture},
    keyed::{KeyedLimiter, Permit},
    limiter::{
        Builder, LimitUsage, ManualKey, PolicyHandle, PolicyInfo, PolicyTable, RateLimiter, Reservation,
        Store,
    },
    observe::{Event, Observer, Outcome},
    policy::{Config, IntoPolicy, Key, Limit, Override, Policy},
    rejection::{QuotaHeaders, Rejection},
    store::{Clock, QueueOrder, Reason, Refusal},
};
/// The version of the `redis` crate whose settings [`RedisStore::connect_with`] takes. Feature `redis`.
#[cfg(feature = "redis")]
pub use redis;
