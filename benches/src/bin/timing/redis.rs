//! Requests a second through Redis, beside tower-rate-limit-redis.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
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

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[derive(Clone)]
struct PeerAddress;

impl KeyResolver for PeerAddress {
    type Key = String;
    type ErrorBody = Body;

    fn key<T>(&self, request: &Request<T>) -> Result<String, Response<Body>> {
        Ok(request.extensions().get::<ConnectInfo<SocketAddr>>().unwrap().0.ip().to_string())
    }
}

/// Requests a second from the clients `clients`, each of which must get `status`.
fn runner(
    runtime: &Runtime,
    app: Router,
    in_flight: usize,
    clients: std::ops::Range<usize>,
    status: u16,
) -> Runner<'_> {
    runtime.block_on(app.clone().call(request(clients.start))).unwrap();
    Box::new(move || {
        let (each, start) = (if in_flight == 1 { 5000 } else { 500 }, Instant::now());
        let tasks = (0..in_flight).map(|task| {
            let (mut app, clients) = (app.clone(), clients.clone());
            runtime.spawn(async move {
                for call in 0..each {
                    let client = clients.start + (task * each + call) % clients.len();
                    assert_eq!(app.call(request(client)).await.unwrap().status(), status);
                }
            })
        });
        runtime.block_on(futures_util::future::try_join_all(tasks)).unwrap();
        (each * in_flight) as f64 / start.elapsed().as_secs_f64()
    })
}

pub fn run() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let arguments = ["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()];
    let _server = Server(Command::new("redis-server").args(arguments).stdout(Stdio::null()).spawn().unwrap());
    assert!((0..500).any(|_| {
        TcpStream::connect(("127.0.0.1", port))
            .map_err(|_| std::thread::sleep(Duration::from_millis(10)))
            .is_ok()
    }));
    let url = format!("redis://127.0.0.1:{port}");
    // The server has the other core.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();

    heading("Redis (requests a second)", &["Work", "In flight", "tower-rate-limit-redis", "Ours", "Ratio"]);
    let cases = [
        ("Admitted, 10,000 clients", 1, 1..10_001, 200),
        ("Admitted, 10,000 clients", 128, 1..10_001, 200),
        ("One refused client", 128, 0..1, 429),
    ];
    for (name, in_flight, clients, status) in cases {
        let (count, interval) = if status == 200 { (60_000, HOUR / 60) } else { (1, HOUR) };
        let (peer, ours) = runtime.block_on(async {
            let connection =
                redis::Client::open(url.as_str()).unwrap().get_multiplexed_async_connection().await.unwrap();
            let peer = RateLimitLayer::builder()
                .conn(connection)
                .key_resolver(PeerAddress)
                .capacity(count)
                .emission_interval(interval);
            // An outage then fails the run, rather than being timed.
            let store = RedisStore::connect(&url).await.unwrap().on_outage(OnOutage::Refuse);
            let limit = Limit::token_bucket(1, interval).burst(count.into()).per_ip();
            (routes().layer(peer.build()).with_state(()), under_global(builder().store(store), limit))
        });
        let rates =
            race(7, [peer, ours].map(|app| runner(&runtime, app, in_flight, clients.clone(), status)).into());
        println!(
            "| {name} | {in_flight} | {:.0} | {:.0} | {:.2}x |",
            rates[0],
            rates[1],
            rates[1] / rates[0]
        );
    }
}
