//! What the client is told.

use std::time::SystemTime;

use axum::{
    Json, Router,
    body::Body,
    extract::Request,
    http::{HeaderValue, StatusCode, header::RETRY_AFTER, request::Parts},
    middleware::map_response,
    response::{AppendHeaders, Response},
    routing::{get, post},
};
use ratelimit_runtime::{
    Builder, Key, Limit, Policy, QuotaHeaders, RateLimitService, Rejection, ResponseFuture,
};
use serde_json::{Value, json};
use tower::{Layer, Service};
use tower_http::cors::{Any, CorsLayer};

use crate::{
    builder,
    support::{Client, MINUTE, SECOND, logs, ok, pass_seconds, per_minute},
};

/// `/` is under the global limit alone, and `/p` under `policy` too.
fn app(builder: Builder, policy: Policy) -> Router {
    let limiter = builder.policy("p", policy).build().unwrap();
    let grouped = get(ok).route_layer(limiter.policy_layer("p").unwrap());
    Router::new().route("/", get(ok)).route("/p", grouped).layer(limiter.layer())
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_an_uncached_problem_document() {
    for (status, title) in [(429, "Too Many Requests"), (503, "Service Unavailable")] {
        let app = app(builder!().status(StatusCode::from_u16(status).unwrap()), per_minute(1));
        let admitted = app.get("/p").await;
        assert_eq!(admitted.headers.keys().collect::<Vec<_>>(), ["content-type", "content-length"]);
        let refused = app.get("/p").await;
        assert_eq!(refused.status, status);
        assert_eq!(refused.header("retry-after"), Some("60"));
        assert_eq!(refused.header("cache-control"), Some("no-store"));
        assert_eq!(refused.header("content-type"), Some("application/problem+json"));
        assert_eq!(
            serde_json::from_str::<Value>(&refused.body).unwrap(),
            json!({"type": "about:blank", "title": title, "status": status, "detail": "the rate limit was reached"})
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_wait_is_what_is_left_of_it() {
    // The gaps between the admitted requests and the refused one, and the wait that it is told.
    let cases: [(_, &[u64], _); 3] = [
        (Limit::fixed_window(2, MINUTE), &[1, 44], 15),
        (Limit::token_bucket(1, 10 * SECOND), &[7], 3),
        (Limit::sliding_window(2, MINUTE), &[10, 10], 40),
    ];
    for (limit, gaps, wait) in cases {
        let app = app(builder!(), limit.per_ip());
        for gap in gaps {
            assert_eq!(app.get("/p").status().await, 200);
            pass_seconds(*gap).await;
        }
        assert_eq!(app.get("/p").await.retry_after(), Some(wait), "{limit}");
        pass_seconds(wait - 1).await;
        tokio::time::advance(SECOND / 1000).await;
        assert_eq!(app.get("/p").await.retry_after(), Some(1), "{limit}: rounded up");
        tokio::time::advance(SECOND * 999 / 1000).await;
        assert_eq!(app.get("/p").status().await, 200, "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn on_rejected_sees_the_refusal_and_cannot_turn_it_into_a_success_by_accident() {
    let describe = async |rejection: Rejection, request: Parts| {
        tokio::task::yield_now().await;
        Json(format!(
            "{} {} {:?} {:?}",
            request.uri,
            rejection.policy(),
            rejection.reason(),
            rejection.retry_after()
        ))
    };
    let teapot = async |_, _| (StatusCode::IM_A_TEAPOT, [(RETRY_AFTER, "999")]);
    let app = app(builder!().global(per_minute(2)).on_rejected(describe), per_minute(1).on_rejected(teapot));
    assert_eq!(app.get("/p").status().await, 200);
    let by_policy = app.get("/p").await;
    assert_eq!((by_policy.status, by_policy.header("retry-after")), (418, Some("999")));
    let by_global = app.get("/?q").await;
    assert_eq!(by_global.body, r#""/?q global LimitReached Some(60s)""#);
    assert_eq!((by_global.retry_after(), by_global.header("cache-control")), (Some(60), Some("no-store")));
}

#[tokio::test(start_paused = true)]
async fn quota_headers_name_the_tightest_of_the_limits_that_applied() {
    let builder = builder!()
        .quota_headers(QuotaHeaders::IetfDraft12)
        .global(Limit::token_bucket(1, 10 * SECOND).burst(4).per_ip());
    let app = app(builder, Limit::fixed_window(2, MINUTE).per(Key::header("key")));
    let expected = [
        ("/p", "a", 200, r#""p";q=2;w=60"#, r#""p";a=1;w=60"#),
        ("/", "a", 200, r#""global";q=4;w=40"#, r#""global";a=2;w=10"#),
        ("/missing", "a", 404, r#""global";q=4;w=40"#, r#""global";a=1;w=10"#),
        ("/p", "b", 200, r#""global";q=4;w=40"#, r#""global";a=0;w=10"#),
        ("/p", "b", 429, r#""global";q=4;w=40"#, r#""global";a=0;w=10"#),
    ];
    for (path, key, status, policy, state) in expected {
        let answer = app.get(path).header("key", key).await;
        assert_eq!(
            (answer.status, answer.header("ratelimit-policy"), answer.header("ratelimit")),
            (status, Some(policy), Some(state))
        );
        for field in [policy, state] {
            assert_eq!(sfv::Parser::new(field).parse::<sfv::List>().unwrap().len(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn quota_headers_state_nothing_that_is_not_so() {
    let cases = [
        (Limit::concurrency(8).per_ip(), Some(r#""p";q=8;qu="concurrent-requests""#), Some(r#""p";r=7"#)),
        (Limit::fixed_window(8, SECOND / 2).per_ip(), Some(r#""p";q=8"#), Some(r#""p";r=7;t=1"#)),
        (per_minute(8).count_if(|_| false), Some(r#""p";q=8;w=60"#), Some(r#""p";r=8;t=0"#)),
        (per_minute(8).report_only(), None, None),
        (Policy::unlimited(), None, None),
    ];
    for (policy, terms, state) in cases {
        let answer = app(builder!().quota_headers(QuotaHeaders::IetfDraft10), policy).get("/p").await;
        assert_eq!((answer.header("ratelimit-policy"), answer.header("ratelimit")), (terms, state));
    }
}

#[tokio::test(start_paused = true)]
async fn the_legacy_headers_give_the_reset_in_unix_seconds() {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let before = now();
    let answer = app(builder!().quota_headers(QuotaHeaders::XRateLimit), per_minute(5)).get("/p").await;
    assert_eq!(
        (answer.header("x-ratelimit-limit"), answer.header("x-ratelimit-remaining")),
        (Some("5"), Some("4"))
    );
    let reset: u64 = answer.header("x-ratelimit-reset").unwrap().parse().unwrap();
    assert!((before + 60..=now() + 61).contains(&reset));
}

#[tokio::test(start_paused = true)]
async fn with_cors_outside_preflights_are_free_and_browsers_can_read_a_429() {
    let origin = "https://app.example";
    let cors = CorsLayer::new()
        .allow_origin(HeaderValue::from_static(origin))
        .allow_methods(Any)
        .expose_headers([RETRY_AFTER]);
    let limiter = builder!().global(per_minute(2)).build().unwrap();
    let app = Router::new().route("/", post(ok)).layer(limiter.layer()).layer(cors);
    for status in [200, 200, 429] {
        let preflight =
            app.call("OPTIONS", "/").header("origin", origin).header("access-control-request-method", "POST");
        assert_eq!(preflight.status().await, 200);
        let answer = app.post("/").header("origin", origin).await;
        assert_eq!(answer.status, status);
        assert_eq!(answer.header("access-control-allow-origin"), Some(origin));
        assert_eq!(answer.header("access-control-expose-headers"), Some("retry-after"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_plan_that_chooses_an_impossible_limit_answers_500() {
    let choices: [(fn() -> Policy, _); 4] = [
        (|| per_minute(u64::MAX), "`limit` is 18446"),
        (|| Policy::plan(|_| Policy::unlimited()), "another plan"),
        (|| (0..8).fold(per_minute(1), |policy, _| policy.and(per_minute(1))), "over 8 limits"),
        (|| Limit::concurrency(1).per(Key::header("a b")), "does not name a header"),
    ];
    for (choose, fault) in choices {
        let logs = logs::capture();
        let app = app(builder!(), Policy::plan_async(move |_| async move { choose() }));
        assert_eq!(app.get("/p").status().await, 500);
        logs.only(fault);
        let trial = self::app(builder!(), Policy::plan(move |_| choose()).report_only());
        assert_eq!(trial.get("/p").status().await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn no_quota_goes_where_a_shared_cache_would_reuse_it() {
    const DATE: &str = "Wed, 21 Oct 2037 07:28:00 GMT";
    let cases: [(&[_], _); 12] = [
        (&[("cache-control", "public, s-maxage=600")], false),
        (&[("cache-control", "Public")], false),
        (&[("cache-control", "must-revalidate"), ("cache-control", "max-age=\"60\"")], false),
        (&[("cache-control", "max-age=0, s-maxage=60")], false),
        (&[("cache-control", "private=\"set-cookie\", max-age=60")], false),
        (&[("cache-control", "private"), ("cdn-cache-control", "max-age=60")], false),
        (&[("surrogate-control", "max-age=60")], false),
        (&[("expires", DATE)], false),
        (&[("last-modified", DATE)], false),
        (&[("cache-control", "private, max-age=60"), ("expires", DATE)], true),
        (&[("cache-control", "max-age=60, s-maxage=0")], true),
        (&[("cache-control", "no-store")], true),
    ];
    for (headers, has_quota) in cases {
        let limiter =
            builder!().quota_headers(QuotaHeaders::XRateLimit).policy("p", per_minute(5)).build().unwrap();
        // Set further out than the limit that applies.
        let set =
            map_response(
                move |response: Response| async move { (AppendHeaders(headers.to_vec()), response) },
            );
        let app = Router::new().route("/", get(ok)).route_layer(limiter.policy_layer("p").unwrap());
        let answer = app.layer(set).layer(limiter.layer()).get("/").await;
        assert_eq!(answer.header("x-ratelimit-remaining").is_some(), has_quota, "{headers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_services_and_futures_can_be_named() {
    let limiter = builder!().global(per_minute(1)).build().unwrap();
    let mut service: RateLimitService<Router> = limiter.layer().layer(Router::new().route("/", get(ok)));
    let response: ResponseFuture<_> = service.call(Request::new(Body::empty()));
    assert_eq!(response.await.unwrap().status(), 500, "it has no address");
}
