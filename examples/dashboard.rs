//! The admin page, over some traffic of its own making.
//!
//! Run it with `cargo run --example dashboard --all-features`, and open `http://127.0.0.1:3000/admin`.

use std::{
    error::Error,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{ConnectInfo, Request},
    http::{StatusCode, header::HOST, request::Parts},
    routing::get,
};
use ratelimit_runtime::{Key, Limit, Override, RateLimiter, enable_rate_limiting};
use tokio::net::TcpListener;
use tower::ServiceExt;

ratelimit_runtime::policies!["api", "login"];

const ADDRESS: &str = "127.0.0.1:3000";
const MINUTE: Duration = Duration::from_secs(60);
const CUSTOMERS: [&str; 6] = ["acme", "bluebird", "corvid", "delta-labs", "evergreen", "foxglove"];

#[enable_rate_limiting("api")]
async fn search() -> &'static str {
    "results"
}

#[enable_rate_limiting("login")]
async fn login() -> StatusCode {
    StatusCode::UNAUTHORIZED
}

/// Stands in for real authentication, which only a server on loopback can do without.
fn operator(request: &Parts) -> Option<String> {
    (request.headers.get(HOST)? == ADDRESS).then(|| "demo".into())
}

/// The first customers are the busiest, and one client in a hundred guesses passwords.
async fn make_traffic(app: Router) -> Result<(), axum::http::Error> {
    for tick in 0_u32.. {
        let rank = fastrand::usize(..CUSTOMERS.len()).min(fastrand::usize(..CUSTOMERS.len()));
        let (path, host) = if tick % 100 == 0 { ("/login", 200..203) } else { ("/search", 1..40) };
        let peer = SocketAddr::from((Ipv4Addr::new(203, 0, 113, fastrand::u8(host)), 40_000));
        let request = Request::get(path).header("x-customer", CUSTOMERS[rank]).extension(ConnectInfo(peer));
        drop(app.clone().oneshot(request.body(Body::empty())?).await);
        let lull = (f64::from(tick) / 300.0).sin();
        tokio::time::sleep(Duration::from_secs_f64(0.025 + 0.012 * lull)).await;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).init();
    let api = Limit::token_bucket(400, MINUTE).burst(40).per(Key::header("x-customer").readable());
    let failures = Limit::sliding_window(5, MINUTE).per_ip().count_if(|response| response.status() == 401);
    let limiter = RateLimiter::builder()
        .global(Limit::sliding_window(1000, MINUTE).per_ip())
        .policy("api", api)
        .policy("login", failures.ban([10 * MINUTE, 60 * MINUTE]))
        .build()?;
    limiter.handle("api")?.set_override("bluebird", Override::limit(2000)).await?;

    let app = Router::new()
        .route("/search", get(search))
        .route("/login", get(login))
        .nest("/admin", limiter.admin(operator))
        .layer(limiter.layer());
    tokio::spawn(make_traffic(app.clone()));

    let listener = TcpListener::bind(ADDRESS).await?;
    println!("Open http://{ADDRESS}/admin");
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
