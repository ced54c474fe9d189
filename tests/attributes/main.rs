//! The attributes on every kind of handler, under the strictest lints.
#![deny(warnings, missing_docs, unused_qualifications, unreachable_code, clippy::pedantic)]
#![forbid(unsafe_code)]
#![allow(clippy::unused_async)]

mod containers;
mod ecosystem;
mod names;
mod openapi;
mod signatures;
#[path = "../support/mod.rs"]
mod support;

use axum::{Router, routing::MethodRouter};
use ratelimit_runtime::{Clock, RateLimiter};

use crate::support::{Client, per_minute};

ratelimit_runtime::policies!["once", "twice", "Typo", "queued", "also-queued"];

/// A limiter with the policies `once` and `twice`, and a global limit of three.
fn limiter() -> RateLimiter {
    let builder = RateLimiter::builder().clock(Clock::tokio()).global(per_minute(3));
    let builder = builder.policy("once", per_minute(1)).policy("twice", per_minute(2));
    let builder = builder.check_only("attributes::containers").check_only("attributes::ecosystem");
    builder.check_only("attributes::signatures").build().unwrap()
}

/// How many of ten requests to a handler pass: 1 or 2 under a policy, 3 with none, 10 if exempt.
async fn passes(route: MethodRouter) -> usize {
    let app = Router::new().route("/{id}", route).layer(limiter().layer());
    app.post("/7").json(r#"{"name":"ada"}"#).passes_of(10).await
}
