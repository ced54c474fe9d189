//! What a service behind a load balancer runs: a trusted proxy, a global limit by address, a
//! route's limit by API key, and `X-RateLimit` headers.

use std::{net::SocketAddr, thread};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
    http::{self, HeaderValue},
    routing::get,
};
use futures_util::FutureExt;
use ratelimit_benches::*;
use ratelimit_runtime::{Key, Proxy, QuotaHeaders};
use tower::Service;
use tower_governor::{
    GovernorError, GovernorLayer,
    governor::GovernorConfigBuilder,
    key_extractor::{KeyExtractor, SmartIpKeyExtractor},
};

use crate::layer::{CLIENTS, runner};

#[derive(Clone)]
struct ApiKey;

impl KeyExtractor for ApiKey {
    type Key = String;

    fn extract<B>(&self, request: &http::Request<B>) -> Result<String, GovernorError> {
        let key = request.headers().get("x-api-key").and_then(|key| key.to_str().ok());
        key.map(String::from).ok_or(GovernorError::UnableToExtractKey)
    }
}

fn ours(per_address: u32, per_key: u32) -> Router {
    let builder = builder()
        .proxy(Proxy::trusted("x-forwarded-for", ["10.0.0.0/8"]))
        .quota_headers(QuotaHeaders::XRateLimit)
        .global(bucket(per_address).per_ip());
    under_attribute(builder, bucket(per_key).per(Key::header("x-api-key")))
}

fn theirs(per_address: u32, per_key: u32) -> Router {
    let [mut by_address, mut by_key] = [(); 2].map(|()| GovernorConfigBuilder::default());
    by_address.per_second(1).burst_size(per_address);
    by_key.per_second(1).burst_size(per_key);
    let by_address = by_address.key_extractor(SmartIpKeyExtractor).use_headers().finish();
    let by_key = by_key.key_extractor(ApiKey).use_headers().finish();
    Router::new()
        .route("/", get(plain).route_layer(GovernorLayer::new(by_key.unwrap())))
        .layer(GovernorLayer::new(by_address.unwrap()))
        .with_state(())
}

/// The slower of two threads that share an app.
fn on_two_threads<'a>(app: Router, request: impl Fn(usize) -> Request + Sync + 'a) -> Runner<'a> {
    Box::new(move || {
        let calls = |mut app: Router, offset: usize| {
            nanos_each(50_000, |call| assert_eq!(send(&mut app, request((call + offset) % CLIENTS)), 200))
        };
        thread::scope(|scope| {
            let other = scope.spawn(|| calls(app.clone(), CLIENTS / 2));
            calls(app.clone(), 0).max(other.join().unwrap())
        })
    })
}

pub fn run() {
    let text = |text: String| HeaderValue::from_static(text.leak());
    let values: Vec<_> =
        (0..CLIENTS).map(|n| [text(address(n).to_string()), text(format!("key_{n:028}"))]).collect();
    let proxied = |client: usize, key: usize| {
        let mut request = request(0);
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from(([10, 0, 0, 2], 40_000))));
        request.headers_mut().insert("x-forwarded-for", values[client][0].clone());
        request.headers_mut().insert("x-api-key", values[key][1].clone());
        request
    };
    for mut app in [ours(2, 1), theirs(2, 1)] {
        let first = app.call(proxied(1, 1)).now_or_never().unwrap().unwrap();
        assert!(first.headers().contains_key("x-ratelimit-remaining"));
        let statuses =
            [(2, 1), (1, 2), (1, 3), (3, 3)].map(|(client, key)| send(&mut app, proxied(client, key)));
        assert_eq!(statuses, [429, 200, 429, 200]);
    }

    let request = |client| proxied(client, client);
    let apps = || [routes().with_state(()), ours(PLENTY, PLENTY), theirs(PLENTY, PLENTY)].into_iter();
    let alone = apps().map(|app| runner(app, 200, request));
    let times = race(41, alone.chain(apps().map(|app| on_two_threads(app, request))).collect());
    heading(
        "A production set-up (ns added to a bare router)",
        &["Threads", "Bare router", "Two tower_governor layers", "Ours", "Share"],
    );
    for (threads, times) in (1..).zip(times.chunks(3)) {
        let (bare, ours, theirs) = (times[0], times[1] - times[0], times[2] - times[0]);
        println!("| {threads} | {bare:.0} | {theirs:.0} | {ours:.0} | {:.2} |", ours / theirs);
    }
}
