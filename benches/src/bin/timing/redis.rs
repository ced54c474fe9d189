//! Requests a second through Redis, beside tower-rate-limit-redis.

use std::{
    net::SocketAddr,
    ops::Range,
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Body,
    extract::ConnectInfo,
    http::{Request, Response},
};
use ratelimit_benches::*;
use ratelimit_runtime::{Limit, OnOutage, RedisStore};
use tokio::runtime::Runtime;
use tower::Service;
use tower_rate_limit_redis::{KeyResolver, RateLimitLayer};

use crate::servers::{Server, url};

#[derive(Clone)]
struct PeerAddress;

impl KeyResolver for PeerAddress {
    type Key = String;
    type ErrorBody = Body;

    fn key<T>(&self, request: &Request<T>) -> Result<String, Response<Body>> {
        Ok(request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap().0.ip().to_string())
    }
}

/// Requests a second from `clients`, each of which must get `status`.
fn runner(
    runtime: &Runtime,
    app: Router,
    (in_flight, each): (usize, usize),
    clients: Range<usize>,
    status: u16,
) -> Runner<'_> {
    runtime.block_on(app.clone().call(request(clients.start))).unwrap();
    let mut sent = 0;
    Box::new(move || {
        let start = Instant::now();
        let tasks = (0..in_flight).map(|task| {
            let (mut app, clients) = (app.clone(), clients.clone());
            runtime.spawn(async move {
                for call in 0..each {
                    let client = clients.start + (sent + task * each + call) % clients.len();
                    assert_eq!(app.call(request(client)).await.unwrap().status(), status);
                }
            })
        });
        runtime.block_on(futures_util::future::try_join_all(tasks)).unwrap();
        sent += each * in_flight;
        (each * in_flight) as f64 / start.elapsed().as_secs_f64()
    })
}

async fn peer(port: u16, count: u16, interval: Duration) -> Router {
    let connection =
        redis::Client::open(url(port)).unwrap().get_multiplexed_async_connection().await.unwrap();
    let layer = RateLimitLayer::builder()
        .conn(connection)
        .key_resolver(PeerAddress)
        .capacity(count)
        .emission_interval(interval);
    routes().layer(layer.build()).with_state(())
}

/// An outage fails the run, rather than being timed.
fn ours(store: RedisStore, count: u16, interval: Duration) -> Router {
    under_global(
        builder().store(store.on_outage(OnOutage::Refuse)),
        Limit::token_bucket(1, interval).burst(count.into()).per_ip(),
    )
}

pub fn run() {
    let (server, runtime, minute) = (Server::start(&[]), Runtime::new().unwrap(), HOUR / 60);
    let (near, far) = (server.port, server.far_away());
    let columns = [
        "Work",
        "Redis",
        "In flight",
        "tower-rate-limit-redis",
        "Ours",
        "Ratio",
        "Our Redis time (µs a request)",
    ];
    heading("Many keys (requests a second)", &columns);
    let cases = [
        ("20,000 keys, too small a limit to take ahead", near, (1, 3000), 199, 200),
        ("The same", far, (1, 200), 199, 200),
        ("The same", near, (128, 400), 199, 200),
        ("The same", far, (128, 200), 199, 200),
        ("20,000 keys, a large limit", near, (128, 400), 60_000, 200),
        ("The same", far, (128, 200), 60_000, 200),
        ("One refused client", near, (128, 400), 1, 429),
    ];
    for (name, port, load, count, status) in cases {
        server.run(&["FLUSHALL"]);
        let clients = if status == 200 { 1..20_001 } else { 0..1 };
        let apps = runtime.block_on(async {
            [
                peer(port, count, minute).await,
                ours(RedisStore::connect(url(port)).await.unwrap(), count, minute),
            ]
        });
        let [theirs, mut ours] = apps.map(|app| runner(&runtime, app, load, clients.clone(), status));
        let rates = race(7, vec![theirs, Box::new(&mut ours)]);
        let busy = server.busy();
        ours();
        let busy = (server.busy() - busy).as_secs_f64() * 1e6 / (load.0 * load.1) as f64;
        let distance = if port == near { "Loopback" } else { "1 ms away" };
        println!(
            "| {name} | {distance} | {} | {:.0} | {:.0} | {:.2}x | {busy:.1} |",
            load.0,
            rates[0],
            rates[1],
            rates[1] / rates[0]
        );
    }

    let nodes = Server::cluster();
    let store = runtime.block_on(RedisStore::connect_cluster([url(nodes[0].port)])).unwrap();
    let busy = || nodes.iter().map(Server::busy).sum::<Duration>();
    let (before, rates) =
        (busy(), race(3, vec![runner(&runtime, ours(store, 199, minute), (128, 200), 1..20_001, 200)]));
    let busy = (busy() - before).as_secs_f64() * 1e6 / (4 * 128 * 200) as f64;
    println!("| 20,000 keys, a small limit | A cluster of three | 128 | | {:.0} | | {busy:.1} |", rates[0]);
}
