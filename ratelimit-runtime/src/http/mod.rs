//! The limiter's places in an axum app.
//!
//! A request meets up to three kinds of checkpoint: the [`layer`] (the global limit), any [`group`]
//! layers, and the [`endpoint`] that an attribute made of the handler. Each lets it [`pass`] in the
//! same way, and leaves what it took in the request's [`context`]. The [`probe`] tells the outer
//! ones what lies further in, and each one's [`future`] settles on the way back.

mod body;
mod caching;
mod context;
mod endpoint;
mod extractors;
mod function;
mod future;
mod group;
mod grpc;
mod layer;
#[cfg(any(feature = "aide", feature = "utoipa"))]
pub(crate) mod openapi;
mod pass;
mod probe;
mod quota_headers;
mod relay;
mod response;
mod service;
mod stages;

pub use endpoint::Endpoint;
pub use extractors::ClientIp;
pub use future::{HandlerFuture, ResponseFuture};
pub use group::GroupLayer;
pub use layer::RateLimitLayer;
pub use service::RateLimitService;
