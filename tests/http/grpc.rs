//! A real tonic client, against tonic's own server and against its routes inside axum.

use std::net::SocketAddr;

use axum::{Router, http::request::Parts, routing::get};
use ratelimit_runtime::{Builder, Rejection};
use tokio::net::TcpListener;
use tonic::{
    Code, Status,
    service::Routes,
    transport::{
        Endpoint, Server,
        server::{TcpConnectInfo, TcpIncoming},
    },
};
use tonic_health::{
    pb::{HealthCheckRequest, health_client::HealthClient},
    server::health_reporter,
};

use crate::{
    builder,
    support::{Client, ok, per_minute},
};

#[derive(Clone, Copy)]
enum Host {
    Tonic,
    Axum,
}

/// The outcomes of two calls.
async fn call_twice(host: Host, builder: Builder) -> [Result<(), Status>; 2] {
    let (layer, service) = (builder.build().unwrap().layer(), health_reporter().1);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::from_shared(format!("http://{}", listener.local_addr().unwrap())).unwrap();
    tokio::spawn(async move {
        match host {
            Host::Tonic => {
                let server = Server::builder().layer(layer).add_service(service);
                server.serve_with_incoming(TcpIncoming::from(listener)).await.unwrap();
            }
            Host::Axum => {
                let app = Routes::new(service).into_axum_router().layer(layer);
                axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await.unwrap();
            }
        }
    });
    let mut client = HealthClient::new(endpoint.connect().await.unwrap());
    let mut call = async || client.check(HealthCheckRequest::default()).await.map(drop);
    [call().await, call().await]
}

fn once() -> Builder {
    builder!().global(per_minute(1)).peer_address(|it| Some(it.get::<TcpConnectInfo>()?.remote_addr()?.ip()))
}

#[tokio::test]
async fn a_refused_call_is_resource_exhausted_and_has_its_wait() {
    let as_text = async |_: Rejection, _: Parts| "slow down";
    let as_status = async |_: Rejection, _: Parts| Status::aborted("own").into_http::<axum::body::Body>();
    for host in [Host::Tonic, Host::Axum] {
        for (builder, code, message) in [
            (once(), Code::ResourceExhausted, "the rate limit was reached"),
            (once().on_rejected(as_text), Code::ResourceExhausted, "the rate limit was reached"),
            (once().on_rejected(as_status), Code::Aborted, "own"),
        ] {
            let [Ok(()), Err(status)] = call_twice(host, builder).await else {
                panic!("one of two must pass")
            };
            assert_eq!((status.code(), status.message()), (code, message));
            let number =
                |name| status.metadata().get(name).unwrap().to_str().unwrap().parse::<u64>().unwrap();
            assert!((30_000..=60_000).contains(&number("grpc-retry-pushback-ms")));
            assert_eq!(number("retry-after"), number("grpc-retry-pushback-ms").div_ceil(1000));
        }
    }
}

#[tokio::test]
async fn other_refusals_have_their_own_codes() {
    let cases = [
        (builder!().global(per_minute(1)), Code::Internal),
        (once().deny(["127.0.0.1"]), Code::PermissionDenied),
    ];
    for (builder, code) in cases {
        assert_eq!(call_twice(Host::Tonic, builder).await.map(|it| it.unwrap_err().code()), [code; 2]);
    }
}

#[tokio::test]
async fn a_get_is_never_taken_for_a_call() {
    let app = Router::new().route("/", get(ok)).layer(once().build().unwrap().layer());
    assert_eq!(app.get("/").header("content-type", "application/grpc").times(2).await, [200, 429]);
}
