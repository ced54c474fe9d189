//! What the benchmarks share: limits that are alike, requests, and an interleaved race.

mod bare;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{ConnectInfo, Request},
    http::{HeaderValue, Uri, header::HOST},
    routing::get,
};
use futures_util::FutureExt;
use ratelimit_runtime::{Builder, Limit, Policy, RateLimiter, enable_rate_limiting};
use tower::Service;

pub use crate::bare::under_bare_layer;

pub const HOUR: Duration = Duration::from_secs(3600);
/// More than any run sends to one key.
pub const PLENTY: u32 = 100_000_000;

/// Gains a token a second.
pub fn bucket(burst: u32) -> Limit {
    Limit::token_bucket(3600, HOUR).burst(burst.into())
}

/// A different address for each index, in no order.
pub fn address(index: usize) -> IpAddr {
    Ipv4Addr::from_bits((index as u32).wrapping_mul(2_654_435_761)).into()
}

pub async fn plain() -> &'static str {
    "ok"
}

#[enable_rate_limiting("p")]
pub async fn annotated() -> &'static str {
    "ok"
}

pub fn builder() -> Builder {
    RateLimiter::builder().check_only("nothing")
}

pub fn routes() -> Router {
    Router::new().route("/", get(plain))
}

/// `with_state` applies the layers once, as `axum::serve` does.
pub fn under_global(builder: Builder, policy: Policy) -> Router {
    routes().layer(builder.global(policy).build().unwrap().layer()).with_state(())
}

pub fn under_attribute(builder: Builder, policy: Policy) -> Router {
    Router::new()
        .route("/", get(annotated))
        .layer(builder.policy("p", policy).build().unwrap().layer())
        .with_state(())
}

pub fn under_empty_layer() -> Router {
    routes().layer(tower::layer::util::Identity::new()).with_state(())
}

pub fn under_tower_governor(burst: u32) -> Router {
    let config =
        tower_governor::governor::GovernorConfigBuilder::default().per_second(1).burst_size(burst).finish();
    routes().layer(tower_governor::GovernorLayer::new(config.unwrap())).with_state(())
}

pub fn request(client: usize) -> Request {
    let mut request = Request::new(Body::empty());
    *request.uri_mut() = Uri::from_static("/");
    request.headers_mut().insert(HOST, HeaderValue::from_static("bench"));
    request.extensions_mut().insert(ConnectInfo(SocketAddr::new(address(client), 40_000)));
    request
}

/// The status of a request that needs no waiting.
pub fn send(app: &mut Router, request: Request) -> u16 {
    app.call(request).now_or_never().unwrap().unwrap().status().as_u16()
}

/// Something to measure again and again.
pub type Runner<'a> = Box<dyn FnMut() -> f64 + 'a>;

/// Runs each in turn, round after round, and returns their medians. The first round warms up.
pub fn race(rounds: usize, mut runners: Vec<Runner<'_>>) -> Vec<f64> {
    let mut results = vec![Vec::new(); runners.len()];
    for round in 0..=rounds {
        for (runner, results) in runners.iter_mut().zip(&mut results) {
            results.extend(Some(runner()).filter(|_| round > 0));
        }
    }
    let median = |mut results: Vec<f64>| *results.select_nth_unstable_by(rounds / 2, f64::total_cmp).1;
    results.into_iter().map(median).collect()
}

/// Nanoseconds for each of `count` calls.
pub fn nanos_each(count: usize, mut work: impl FnMut(usize)) -> f64 {
    let start = std::time::Instant::now();
    (0..count).for_each(&mut work);
    start.elapsed().as_nanos() as f64 / count as f64
}

pub fn heading(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}
