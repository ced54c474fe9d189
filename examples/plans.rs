//! Each user gets the limit of the plan that they pay for, and anonymous callers a small one.
//!
//! Run it with `cargo run --example plans`, and try `curl -i -H 'x-api-key: pro-key' 127.0.0.1:3000`.

use std::{error::Error, net::SocketAddr, time::Duration};

use axum::{Router, extract::Request, middleware::map_request, routing::get};
use ratelimit_runtime::{BuildError, Key, Limit, Policy, QuotaHeaders, RateLimiter, enable_rate_limiting};
use tokio::net::TcpListener;

ratelimit_runtime::policies!["api"];

const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Plan {
    Basic,
    Pro,
    Business,
}

#[derive(Clone, Copy)]
struct User {
    id: u64,
    plan: Plan,
}

/// Stands in for real authentication. An unknown key leaves the caller anonymous.
async fn authenticate(mut request: Request) -> Request {
    let user = match request.headers().get("x-api-key").map(AsRef::as_ref) {
        Some(b"basic-key") => User { id: 1, plan: Plan::Basic },
        Some(b"pro-key") => User { id: 2, plan: Plan::Pro },
        Some(b"business-key") => User { id: 3, plan: Plan::Business },
        _ => return request,
    };
    request.extensions_mut().insert(user);
    request
}

fn limit_for(user: &User) -> Policy {
    let per_minute = match user.plan {
        Plan::Basic => 100,
        Plan::Pro => 1_000,
        Plan::Business => 5_000,
    };
    Limit::fixed_window(per_minute, MINUTE).per(Key::value("user", user.id))
}

#[enable_rate_limiting("api")]
async fn forecast() -> &'static str {
    "sunny\n"
}

fn app() -> Result<Router, BuildError> {
    let limiter = RateLimiter::builder()
        .policy("api", Policy::plan_for(limit_for).anonymous(Limit::fixed_window(20, MINUTE).per_ip()))
        .quota_headers(QuotaHeaders::IetfDraft10)
        .build()?;
    Ok(Router::new().route("/", get(forecast)).layer(map_request(authenticate)).layer(limiter.layer()))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let service = app()?.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(TcpListener::bind("127.0.0.1:3000").await?, service).await?)
}

#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;

#[tokio::test]
async fn each_plan_gets_its_own_limit() {
    use support::Client;

    let app = app().unwrap();
    for (key, limit) in [("unknown", 20), ("basic-key", 100), ("pro-key", 1_000), ("business-key", 5_000)] {
        assert_eq!(app.get("/").header("x-api-key", key).passes_of(limit + 1).await, limit);
    }
}
