//! Any header gives some address, and nothing in front of the proxy's entry changes it.
#![no_main]

use std::{
    net::{IpAddr, SocketAddr},
    sync::LazyLock,
};

use axum::{
    Extension, Router,
    body::Body,
    extract::{ConnectInfo, Request},
    http::HeaderValue,
};
use futures_util::FutureExt;
use ratelimit_runtime::{ClientIp, Proxy, RateLimiter};
use tower_service::Service;

/// Each header, and how a proxy names 203.0.113.7 in it.
const HEADERS: [(&str, &str); 3] = [
    ("x-forwarded-for", ", 203.0.113.7, 10.0.0.2"),
    ("forwarded", r#", for="203.0.113.7:80";by="a,\"b", for=10.0.0.2"#),
    ("cloudfront-viewer-address", ",203.0.113.7:80"),
];

static APPS: LazyLock<[Router; 3]> = LazyLock::new(|| {
    HEADERS.map(|(header, _)| {
        let limiter =
            RateLimiter::builder().proxy(Proxy::trusted(header, ["10.0.0.0/8", "fd00::/8"])).build().unwrap();
        Router::new()
            .fallback(async |client: ClientIp| Extension(client))
            .layer(limiter.layer())
            .with_state(())
    })
});

fn client(app: &Router, header: &str, value: HeaderValue) -> IpAddr {
    let peer = ConnectInfo(SocketAddr::from(([10, 0, 0, 1], 1)));
    let request = Request::get("/").header(header, value).extension(peer).body(Body::empty()).unwrap();
    let response = app.clone().call(request).now_or_never().unwrap().unwrap();
    response.extensions().get::<ClientIp>().unwrap().0
}

libfuzzer_sys::fuzz_target!(|forged: &[u8]| {
    let Ok(alone) = HeaderValue::from_bytes(forged) else { return };
    for (app, (header, entry)) in APPS.iter().zip(HEADERS) {
        client(app, header, alone.clone());
        let appended = HeaderValue::from_bytes(&[forged, entry.as_bytes()].concat()).unwrap();
        assert_eq!(client(app, header, appended), IpAddr::from([203, 0, 113, 7]));
    }
});
