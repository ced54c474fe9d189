//! The limiter's places in an axum app.
//!
//! A request meets up to three kinds of them, and each runs its own check through one [`gate`]:
//! the [`layer`] (the global limit), any [`group`] layers, and the [`endpoint`] that an attribute
//! made of the handler. The [`probe`] tells the outer ones what lies further in.

mod body;
mod client;
mod endpoint;
mod forwarded;
mod gate;
mod group;
mod layer;
mod prepaid;
mod probe;
mod quota_headers;
mod response;

pub use client::ClientIp;
pub use endpoint::{Endpoint, HandlerFuture};
pub use group::GroupLayer;
pub use layer::RateLimitLayer;
