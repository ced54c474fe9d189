//! An app in the style of real ones, which `tests/projects.rs` builds outside the workspace. It
//! serves on loopback, calls itself, and prints what came back.

use std::{error::Error, net::SocketAddr, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{ConnectInfo, FromRequestParts, Request},
    http::{StatusCode, request::Parts},
};
use axum_extra::routing::{RouterExt, TypedPath};
use ratelimit_runtime::{Key, Limit, Metrics, Policy, RateLimiter, enable_rate_limiting};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::ServiceExt;
use utoipa::OpenApi;

ratelimit_runtime::policies!["user", "order"];

const HOUR: Duration = Duration::from_secs(3600);

struct User {
    name: String,
    per_hour: u64,
}

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        let token = request.headers.get("authorization").and_then(|it| it.to_str().ok()?.strip_prefix("Bearer "));
        token.map(|name| Self { name: name.into(), per_hour: 2 }).ok_or(StatusCode::UNAUTHORIZED)
    }
}

#[derive(TypedPath, serde::Deserialize)]
#[typed_path("/orders/{id}")]
struct OrderPath {
    id: u64,
}

#[utoipa::path(get, path = "/orders/{id}", params(("id" = u64, Path)))]
#[enable_rate_limiting("user")]
#[enable_rate_limiting("order", key = id)]
async fn order(OrderPath { id }: OrderPath, user: User) -> String {
    format!("order {id} of {}", user.name)
}

#[derive(OpenApi)]
#[openapi(paths(order))]
struct Api;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    let by_plan = |user: &User| Limit::sliding_window(user.per_hour, HOUR).per(Key::value("user", &user.name));
    let limiter = RateLimiter::builder()
        .policy("user", Policy::plan_for(by_plan))
        .policy("order", Limit::fixed_window(3, HOUR).per(Key::manual()))
        .policy("grpc", Limit::fixed_window(1, HOUR).per_ip())
        .observer(Metrics::default())
        .build()?;
    let grpc = tonic::service::Routes::new(tonic_health::server::health_reporter().1).into_axum_router();
    let grpc = grpc.route_layer(limiter.policy_layer("grpc")?);
    let app = Router::new().typed_get(order).merge(grpc).layer(limiter.layer());

    let mut statuses = Vec::new();
    for (user, host, id) in [("ada", 1, 7), ("ada", 2, 7), ("ada", 3, 8), ("bob", 1, 7), ("bob", 1, 7), ("bob", 1, 8)] {
        let request = Request::get(format!("/orders/{id}")).header("authorization", format!("Bearer {user}"));
        let request = request.extension(ConnectInfo(SocketAddr::from(([192, 0, 2, host], 1))));
        statuses.push(app.clone().oneshot(request.body(Body::empty())?).await?.status().as_u16());
    }
    println!("{statuses:?}");

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{}", listener.local_addr()?))?;
    tokio::spawn(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).into_future());
    let mut client = HealthClient::new(endpoint.connect().await?);
    client.check(HealthCheckRequest::default()).await?;
    println!("{:?}", client.check(HealthCheckRequest::default()).await.map_err(|status| status.code()).err());

    let mut document = Api::openapi();
    limiter.document(&mut document);
    println!("{:?}", document.paths.paths["/orders/{id}"].get.as_ref().map(|it| it.responses.responses.contains_key("429")));
    println!("{:?}", metrics.render().lines().find(|line| line.contains(r#"policy="user",result="refused""#)).and_then(|line| line.rsplit(' ').next()));
    Ok(())
}
