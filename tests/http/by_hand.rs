//! Handles beside requests: their keys, and the refusals that handlers return.

use std::net::IpAddr;

use axum::{
    Router,
    http::{HeaderValue, request::Parts},
    middleware::map_response,
    response::Response,
    routing::{any, get},
};
use ratelimit_runtime::{Builder, Key, Limit, Policy, QuotaHeaders, RateLimiter, Rejection};

use crate::{
    builder,
    support::{Client, HOUR, MINUTE, logs, ok, pass_seconds, per_minute},
};

/// `/` takes a permit of `1/1m` by hand, inside middleware that adds a header.
fn serve(builder: Builder) -> Router {
    let limiter = builder.policy("p", Limit::fixed_window(1, MINUTE).per(Key::manual())).build().unwrap();
    let handle = limiter.handle("p").unwrap();
    let mark = async |mut response: Response| {
        response.headers_mut().insert("x-inner", HeaderValue::from_static("kept"));
        response
    };
    let app = Router::new().route("/", any(async move || handle.acquire("ada").await.map(drop)));
    app.layer(map_response(mark)).layer(limiter.layer())
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_a_handler_returns_goes_through_on_rejected() {
    let respond =
        async |rejection: Rejection, request: Parts| format!("{} at {}", rejection.policy(), request.uri);
    let app = serve(builder!().on_rejected(respond));
    assert_eq!(app.get("/").status().await, 200);
    let answer = app.get("/?again").await;
    assert_eq!((answer.retry_after(), &*answer.body), (Some(60), "p at /?again"));
    assert_eq!(answer.header("content-type"), Some("text/plain; charset=utf-8"));
    assert_eq!(answer.header("x-inner"), Some("kept"));

    let app = serve(builder!().on_rejected(async |rejection: Rejection, _| rejection));
    assert_eq!(app.get("/").times(2).await, [200, 429]);
}

#[tokio::test(start_paused = true)]
async fn its_wait_covers_the_limits_that_the_request_had_passed() {
    let global = Limit::fixed_window(2, HOUR).per_ip();
    let app = serve(builder!().global(global).quota_headers(QuotaHeaders::IetfDraft10));
    assert_eq!(app.get("/").status().await, 200);
    let answer = app.get("/").await;
    assert_eq!(
        (answer.retry_after(), answer.header("ratelimit")),
        (Some(3600), Some(r#""global";r=0;t=3600"#))
    );
    assert_eq!(app.get("/").from("192.0.2.9").await.retry_after(), Some(60));
    pass_seconds(3600).await;
    assert_eq!(app.get("/").status().await, 200);
}

#[tokio::test(start_paused = true)]
async fn for_a_grpc_call_it_is_resource_exhausted() {
    let call = serve(builder!()).post("/").header("content-type", "application/grpc");
    assert_eq!(call.clone().await.header("grpc-status"), None);
    let answer = call.await;
    assert_eq!((answer.status, answer.header("grpc-status")), (200, Some("8")));
}

fn globally(policy: Policy) -> (RateLimiter, Router) {
    let limiter = builder!().global(policy).build().unwrap();
    (limiter.clone(), Router::new().route("/{id}", get(ok)).layer(limiter.layer()))
}

#[tokio::test(start_paused = true)]
async fn the_global_limit_has_a_handle() {
    let (limiter, app) = globally(per_minute(1));
    assert_eq!(app.get("/7").times(2).await, [200, 429]);
    limiter.handle("global").unwrap().reset("203.0.113.1".parse::<IpAddr>().unwrap()).await.unwrap();
    assert_eq!(app.get("/7").status().await, 200);
    assert!(builder!().build().unwrap().handle("global").is_err() && limiter.policy_layer("global").is_err());
}

#[tokio::test(start_paused = true)]
async fn text_reaches_a_requests_counter_or_is_an_error() {
    let once = |key| Limit::fixed_window(1, MINUTE).per(key);
    let cases = [
        (once(Key::ip()), "203.0.113.1", false),
        (once(Key::header("absent").or(Key::ip())), "203.0.113.1", false),
        (once(Key::header("absent")).and(per_minute(1)), "203.0.113.1", false),
        (once(Key::header("authorization").and(Key::route())), "Bearer k", false),
        (once(Key::header("authorization").and(Key::ip())), "Bearer k", false),
        (once(Key::header("authorization")).and(per_minute(9)), "bearer  k", true),
        (once(Key::path_param("id")), "007", true),
    ];
    for (policy, text, works) in cases {
        let ((limiter, app), logs) = (globally(policy), logs::capture());
        let (handle, call) =
            (limiter.handle("global").unwrap(), app.get("/7").header("authorization", "Bearer k"));
        assert_eq!(call.clone().status().await, 200);
        assert_eq!(
            handle.peek(text).await.ok().flatten().map(|quota| quota.remaining),
            works.then_some(0),
            "{text}"
        );
        assert_eq!((handle.reset(text).await.is_ok(), call.status().await == 200), (works, works), "{text}");
        assert_eq!(logs.containing("cannot be applied").is_empty(), works);
    }
}
