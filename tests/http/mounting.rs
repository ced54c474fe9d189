//! However the app is put together, every request is counted somewhere or fails loudly.

use std::net::SocketAddr;

use axum::{
    Router,
    body::Body,
    error_handling::HandleErrorLayer,
    extract::{ConnectInfo, Request, State, WebSocketUpgrade, connect_info::MockConnectInfo},
    http::StatusCode,
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use ratelimit_runtime::{Key, Limit, RateLimiter, disable_rate_limiting, enable_rate_limiting};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_http::{catch_panic::CatchPanicLayer, services::ServeDir};

use crate::{
    builder,
    support::{Client, MINUTE, SECOND, logs, ok, passes, per_minute},
};

#[enable_rate_limiting("one")]
async fn one() {}

#[disable_rate_limiting]
async fn health() {}

fn limiter() -> RateLimiter {
    let builder = builder!().global(per_minute(3)).policy("one", per_minute(1));
    builder.policy("slot", Limit::concurrency(1).per_ip()).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_no_limiter_covers_answers_500_and_logs_the_fix() {
    #[enable_rate_limiting("one")]
    async fn forgotten() {}

    let logs = logs::capture();
    let no_layer = Router::new().route("/", get(forgotten));
    let too_late = Router::new().route("/early", get(ok)).layer(limiter().layer()).route("/", get(forgotten));
    for app in [no_layer, too_late] {
        assert_eq!(app.get("/").times(2).await, [500, 500]);
    }
    assert!(
        logs.containing("forgotten")[0]
            .contains("add `.layer(limiter.layer())` to the router after this route")
    );
}

#[tokio::test(start_paused = true)]
async fn state_may_come_before_or_after_the_layer() {
    let routes = Router::new().route("/one", get(one)).route("/health", get(health));
    for app in
        [routes.clone().with_state(1).layer(limiter().layer()), routes.layer(limiter().layer()).with_state(1)]
    {
        assert_eq!(app.get("/one").passes_of(9).await, 1);
        assert_eq!(app.get("/health").passes_of(9).await, 9);
    }
}

async fn slow() {
    tokio::time::sleep(SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn a_plain_handler_behind_an_exempt_one_is_limited_even_in_parallel() {
    let app = Router::new().nest_service("/x", get(health).post(slow)).layer(limiter().layer());
    assert_eq!(passes(&app.post("/x").at_once(20).await), 3);
    assert_eq!(app.get("/x").passes_of(20).await, 20);
    assert_eq!(app.post("/x").from("203.0.113.2").status().await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_plain_handler_behind_an_annotated_one_keeps_its_groups_numbers() {
    #[enable_rate_limiting("slot")]
    async fn own() {}

    let limiter = limiter();
    let app =
        Router::new().nest_service("/x", get(own).post(ok)).route_layer(limiter.policy_layer("one").unwrap());
    let app = app.layer(limiter.layer());
    assert_eq!(app.post("/x").times(2).await, [200, 429]);
    assert_eq!(app.get("/x").from("203.0.113.2").times(3).await, [200; 3]);
}

#[tokio::test(start_paused = true)]
async fn files_served_in_front_of_an_exempt_fallback_are_limited() {
    let files = ServeDir::new(env!("CARGO_MANIFEST_DIR")).fallback(get(health));
    let app = Router::new().nest_service("/files", files).layer(limiter().layer());
    assert_eq!(app.get("/files/missing").passes_of(9).await, 9);
    assert_eq!(app.get("/files/Cargo.toml").passes_of(9).await, 3);
}

#[tokio::test(start_paused = true)]
async fn state_that_holds_an_exempt_handler_exempts_nothing() {
    let app = Router::new().route("/", get(async |_: State<MethodRouter>| ())).with_state(get(health));
    assert_eq!(app.layer(limiter().layer()).get("/").passes_of(9).await, 3);
}

#[tokio::test(start_paused = true)]
async fn requests_that_middleware_answers_before_an_exempt_handler_are_limited() {
    #[disable_rate_limiting]
    async fn other() {}

    async fn guard(request: Request, next: Next) -> Response {
        if request.uri().query().is_some() {
            StatusCode::UNAUTHORIZED.into_response()
        } else {
            next.run(request).await
        }
    }

    let app = Router::new().route("/", get(health)).route("/other", get(other)).layer(from_fn(guard));
    let app = app.layer(limiter().layer());
    assert_eq!(app.get("/").passes_of(9).await, 9);
    assert_eq!(app.get("/?guess").times(5).await, [401, 401, 401, 429, 429]);
    assert_eq!(app.get("/other").passes_of(9).await, 9);
    assert_eq!(app.get("/").from("203.0.113.2").passes_of(9).await, 9);
}

#[tokio::test(start_paused = true)]
async fn an_exempt_group_does_not_exempt_404s_even_if_added_with_layer() {
    for wrongly in [false, true] {
        let limiter = limiter();
        let group = Router::new().route("/free", get(ok)).nest_service("/nested", get(slow));
        let group = if wrongly {
            group.layer(limiter.exempt_layer())
        } else {
            group.route_layer(limiter.exempt_layer())
        };
        let app = Router::new().merge(group).layer(limiter.layer());
        assert_eq!(app.get("/nested/file").at_once(9).await, [200; 9]);
        assert_eq!(app.get("/missing").times(5).await, [404, 404, 404, 429, 429]);
        assert_eq!(app.get("/free").passes_of(9).await, 9);
    }
}

/// Each case needs a handler of its own, since a handler warns only once.
macro_rules! hidden_by {
    ($($test:ident: |$routes:ident, $layer:ident| $app:expr;)*) => {$(
        #[tokio::test(start_paused = true)]
        async fn $test() {
            #[disable_rate_limiting]
            async fn hidden() {}

            let logs = logs::capture();
            let ($routes, $layer) = (Router::new().route("/one", get(one)).route("/health", get(hidden)), limiter().layer());
            let app: Router = $app;
            assert_eq!(app.get("/x/one").times(2).await, [200, 429]);
            assert_eq!(app.get("/x/health").from("203.0.113.2").passes_of(9).await, 3);
            assert!(logs.only("is hidden from a limiter's layer").contains("`nest` rather than `nest_service`"));
        }
    )*};
}

hidden_by! {
    a_router_under_nest_service_still_enforces_and_warns_once: |routes, layer| Router::new().nest_service("/x", routes).layer(layer);
    a_layer_around_the_whole_router_still_enforces_and_warns_once: |routes, layer| Router::new().nest_service("/x", layer.layer(routes));
    a_buffer_still_enforces_and_warns_once: |routes, layer| {
        let buffer = ServiceBuilder::new().layer(HandleErrorLayer::new(async |_| StatusCode::BAD_GATEWAY)).buffer(8);
        Router::new().nest("/x", routes).layer(buffer).layer(layer)
    };
}

#[tokio::test(start_paused = true)]
async fn mock_connect_info_gives_the_address_unless_there_is_a_real_one() {
    let app = Router::new().route("/", get(one)).layer(limiter().layer());
    let app = app.layer(MockConnectInfo(SocketAddr::from(([203, 0, 113, 9], 1))));
    assert_eq!(app.get("/").without_peer().times(2).await, [200, 429]);
    assert_eq!(app.get("/").from("203.0.113.9").status().await, 429);
    assert_eq!(app.get("/").from("203.0.113.1").status().await, 200);
}

async fn exchange(socket: &mut TcpStream, request: &str) -> String {
    socket.write_all(format!("{request}\r\nhost: test\r\n\r\n").as_bytes()).await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    String::from_utf8(head).unwrap()
}

#[tokio::test]
async fn a_server_without_connect_info_answers_500_unless_the_key_needs_no_address() {
    let logs = logs::capture();
    let keyed = builder!()
        .policy("one", Limit::fixed_window(1, MINUTE).per(Key::header("key")))
        .policy("slot", per_minute(1));
    let app = Router::new()
        .route("/ip", get(ok).layer(limiter().layer()))
        .route("/key", get(one).layer(keyed.build().unwrap().layer()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    for (request, status) in [
        ("/ip HTTP/1.1", 500),
        ("/key HTTP/1.1\r\nkey: a", 200),
        ("/key HTTP/1.1\r\nkey: a", 429),
        ("/key HTTP/1.1", 500),
    ] {
        let head = exchange(&mut TcpStream::connect(address).await.unwrap(), &format!("GET {request}")).await;
        assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{request}: {head}");
    }
    assert!(
        logs.only(r#"the policy "global""#).contains("into_make_service_with_connect_info::<SocketAddr>()")
    );
}

#[tokio::test]
async fn a_websocket_holds_its_permit_only_until_the_101() {
    #[enable_rate_limiting("slot")]
    async fn upgrade(socket: WebSocketUpgrade) -> Response {
        socket.on_upgrade(async |mut socket| while socket.recv().await.is_some() {})
    }

    let app = Router::new().route("/", get(upgrade)).layer(limiter().layer());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).into_future(),
    );
    let request = "GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n\
                   sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==";
    let mut sockets =
        [TcpStream::connect(address).await.unwrap(), TcpStream::connect(address).await.unwrap()];
    for socket in &mut sockets {
        assert!(exchange(socket, request).await.starts_with("HTTP/1.1 101"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_permit_comes_back_when_the_body_ends_or_the_handler_panics() {
    #[enable_rate_limiting("slot")]
    async fn text(request: Request) -> &'static str {
        assert!(request.uri().query().is_none(), "as the test asks");
        "text"
    }

    let limiter = builder!()
        .policy("one", per_minute(1))
        .policy("slot", Limit::concurrency(1).per_ip())
        .build()
        .unwrap();
    let app = Router::new().route("/", get(text)).layer(limiter.layer()).layer(CatchPanicLayer::new());
    assert_eq!(app.get("/?panic").times(2).await, [500, 500]);
    let request = Request::get("/").extension(ConnectInfo(SocketAddr::from(([203, 0, 113, 1], 1))));
    let response = app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
    assert_eq!(response.headers()["content-length"], "4");
    let mut body = response.into_body().into_data_stream();
    assert_eq!(app.get("/").status().await, 429);
    assert!(futures_util::StreamExt::next(&mut body).await.is_some());
    assert_eq!(app.get("/").status().await, 200);
}
