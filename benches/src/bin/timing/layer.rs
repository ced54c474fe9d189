//! Time added to an axum request, beside the other layers.

use std::net::SocketAddr;

use axum::{
    Router,
    extract::{ConnectInfo, Request},
};
use ratelimit_benches::*;
use ratelimit_runtime::Limit;

pub const CLIENTS: usize = 4096;

/// Nanoseconds per request, each of which must get `status` once its client has sent a first.
pub fn runner<'a>(mut app: Router, status: u16, request: impl Fn(usize) -> Request + 'a) -> Runner<'a> {
    assert!((0..CLIENTS).all(|client| send(&mut app, request(client)) == 200));
    Box::new(move || nanos_each(50_000, |call| assert_eq!(send(&mut app, request(call % CLIENTS)), status)))
}

/// Each lets a client send `count` requests in an hour.
fn contenders(count: u32) -> Vec<(&'static str, Router)> {
    let ours = if count == 1 { Limit::token_bucket(1, HOUR) } else { bucket(count) };
    let tower_governor = if count == 1 {
        let config =
            tower_governor::governor::GovernorConfigBuilder::default().period(HOUR).burst_size(1).finish();
        routes().layer(tower_governor::GovernorLayer::new(config.unwrap())).with_state(())
    } else {
        under_tower_governor(count)
    };
    let peer = |request: &rate_net::tower::RequestInfo<'_>| {
        request.extensions().get::<ConnectInfo<SocketAddr>>().map(|info| rate_net::Key::from(info.0.ip()))
    };
    let rate_net = rate_net::RateLimiter::with_quota(rate_net::Quota::rate(count, HOUR).unwrap());
    let axum_governor = axum_governor::GovernorConfigBuilder::default()
        .with_extractor(axum_governor::extractor::PeerIp::default())
        .expect_connect_info()
        .quota_default(axum_governor::Quota::requests_per_hour(count.try_into().unwrap()));
    vec![
        ("tower_governor", tower_governor),
        ("Global limit", under_global(builder(), ours.per_ip())),
        ("Attribute", under_attribute(builder(), ours.per_ip())),
        ("A bare layer over `KeyedLimiter`", under_bare_layer(ours)),
        ("rate-net", routes().layer(rate_net::tower::RateLimitLayer::new(rate_net, peer)).with_state(())),
        (
            "axum-governor",
            routes().layer(axum_governor::GovernorLayer::new(axum_governor.finish().unwrap())).with_state(()),
        ),
    ]
}

pub fn run() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _axum_governor_spawns = runtime.enter();
    let (names, admitting): (Vec<_>, Vec<_>) = contenders(PLENTY).into_iter().unzip();
    let mut runners = vec![runner(under_empty_layer(), 200, request)];
    runners.extend(admitting.into_iter().map(|app| runner(app, 200, request)));
    runners.extend(contenders(1).into_iter().map(|(_, app)| runner(app, 429, request)));
    let times = race(41, runners);
    let (empty, (admitted, refused)) = (times[0], times[1..].split_at(names.len()));

    let title = format!("An axum request (ns; {empty:.0} under an empty layer)");
    heading(
        &title,
        &["Layer", "Added when admitted", "Share of tower_governor's", "Refused, in all", "Share"],
    );
    for (row, name) in names.iter().enumerate() {
        let added = admitted[row] - empty;
        println!(
            "| {name} | {added:.0} | {:.2} | {:.0} | {:.2} |",
            added / (admitted[0] - empty),
            refused[row],
            refused[row] / refused[0]
        );
    }
}
