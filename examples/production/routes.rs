//! The application that the limits protect.

use axum::{
    Router,
    extract::{Request, State},
    middleware::map_request,
    routing::{get, post},
};
use metrics_exporter_prometheus::PrometheusHandle;
use ratelimit_runtime::{ClientIp, disable_rate_limiting, enable_rate_limiting};

#[derive(Clone)]
pub struct User {
    pub id: u64,
    pub per_minute: u64,
}

/// Stands in for real authentication.
async fn authenticate(mut request: Request) -> Request {
    let user = match request.headers().get("x-api-key").map(AsRef::as_ref) {
        Some(b"basic-key") => User { id: 1, per_minute: 100 },
        Some(b"pro-key") => User { id: 2, per_minute: 1_000 },
        _ => return request,
    };
    request.extensions_mut().insert(user);
    request
}

#[enable_rate_limiting("login")]
async fn login(ClientIp(client): ClientIp) -> String {
    format!("welcome, {client}\n")
}

#[enable_rate_limiting("api")]
async fn products() -> &'static str {
    "anvil, rope, rocket skates\n"
}

#[disable_rate_limiting]
async fn health() -> &'static str {
    "ok\n"
}

#[disable_rate_limiting]
async fn metrics(State(recorded): State<PrometheusHandle>) -> String {
    recorded.run_upkeep();
    recorded.render()
}

pub fn all(recorded: PrometheusHandle) -> Router {
    Router::new()
        .route("/login", post(login))
        .route("/products", get(products))
        .layer(map_request(authenticate))
        .route("/health", get(health))
        .route("/metrics", get(metrics).with_state(recorded))
}
