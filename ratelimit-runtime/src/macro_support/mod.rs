//! What the macros' output refers to. Not part of the public API.

pub mod arguments;
pub mod helpers;
mod names;

pub use self::names::{Names, objection, same, unlisted};
use axum::response::IntoResponse;
pub use axum::{extract::Request, handler::Handler, response::Response};
pub use inventory;
pub use ratelimit_macros::rate_limited;
pub use smallvec::smallvec;

#[cfg(feature = "aide")]
pub use aide;

#[cfg(feature = "utoipa")]
pub use crate::http::openapi::utoipa::{Documented, Undocumented, describe};
pub use crate::{
    http::HandlerFuture,
    limiter::{Declaration, Listed, NameList, Supplied, Use},
};

#[cfg(feature = "aide")]
pub use crate::__ratelimit_keep as if_aide;
#[cfg(feature = "utoipa")]
pub use crate::__ratelimit_keep as if_utoipa;
#[cfg(not(feature = "aide"))]
pub use crate::__ratelimit_omit as if_aide;
#[cfg(not(feature = "utoipa"))]
pub use crate::__ratelimit_omit as if_utoipa;

/// With the next, for code that depends on our features, which the user's crate cannot ask about.
#[doc(hidden)]
#[macro_export]
macro_rules! __ratelimit_keep {
    ($($item:tt)*) => { $($item)* };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __ratelimit_omit {
    ($($item:tt)*) => {};
}

#[inline]
pub fn boxed<R>(future: impl Future<Output = R> + Send + 'static) -> HandlerFuture<R> {
    Box::pin(future)
}

#[inline]
pub fn boxed_response(future: impl Future<Output: IntoResponse> + Send + 'static) -> HandlerFuture<Response> {
    Box::pin(async { future.await.into_response() })
}
