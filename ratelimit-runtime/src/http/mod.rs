//! The limiter's places in an axum app.
//!
//! A request meets up to three kinds of checkpoint: the [`layer`] (the global limit), any [`group`]
//! layers, and the [`endpoint`] that an attribute made of the handler. Each lets it [`pass`] in the
//! same way, and leaves what it took in the request's [`context`]. The [`probe`] tells the outer
//! ones what lies further in, and each one's [`future`] settles on the way back.

mod body;
mod caching;
mod client_ip;
mod context;
mod endpoint;
mod future;
mod group;
mod layer;
mod pass;
mod probe;
mod quota_headers;
mod response;
mod service;

pub use client_ip::ClientIp;
pub use endpoint::{Endpoint, HandlerFuture};
pub use future::ResponseFuture;
pub use group::GroupLayer;
pub use layer::RateLimitLayer;
pub use service::RateLimitService;
