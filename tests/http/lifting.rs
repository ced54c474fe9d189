//! A limit that a nearer declaration lifts counts only the requests that never get there.

use std::time::Duration;

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::get,
};
use ratelimit_runtime::{Builder, Key, Limit, Policy, disable_rate_limiting, enable_rate_limiting};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    builder,
    support::{Client, MINUTE, SECOND, per_minute, timed},
};

const DELAY: Duration = Duration::from_millis(200);

#[disable_rate_limiting]
async fn health() {}

#[enable_rate_limiting("own")]
async fn own() {}

/// Takes its time, and then turns a request with a query away.
async fn authenticate(request: Request, next: Next) -> Response {
    sleep(DELAY).await;
    if request.uri().query().is_some() {
        StatusCode::UNAUTHORIZED.into_response()
    } else {
        next.run(request).await
    }
}

fn policies() -> Builder {
    builder!().policy("own", per_minute(1000))
}

/// Apps in which `policy` is lifted at `/`: as the global limit, and as a group's.
fn lifting(policy: &Policy) -> [Router; 3] {
    let global = policies().global(policy.clone()).build().unwrap();
    let grouped = policies().policy("group", policy.clone()).build().unwrap();
    let behind = |route| Router::new().route("/", route).layer(from_fn(authenticate));
    [
        behind(get(health)).layer(global.layer()),
        behind(get(async || ()).route_layer(global.exempt_layer())).layer(global.layer()),
        behind(get(own)).route_layer(grouped.policy_layer("group").unwrap()).layer(grouped.layer()),
    ]
}

#[tokio::test(start_paused = true)]
async fn no_request_is_refused_for_being_one_of_many_however_long_they_take() {
    let concurrency = Limit::concurrency(2).queue(100);
    for limit in timed(2, MINUTE).into_iter().chain([Limit::token_bucket(1, DELAY / 2), concurrency]) {
        for app in lifting(&limit.per_ip()) {
            assert_eq!(app.get("/").at_once(300).await, [200; 300], "{limit}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn parallel_guesses_cannot_pass_the_lifted_numbers_or_else_a_hundred() {
    let plan = Policy::plan(|_| per_minute(1));
    for (policy, most) in [(per_minute(20), 20), (Limit::concurrency(2).per_ip(), 100), (plan, 100)] {
        for app in lifting(&policy) {
            let statuses = app.get("/?guess").at_once(150).await;
            assert_eq!(statuses.iter().filter(|status| **status == 401).count(), most, "{policy:?}");
            assert_eq!(app.get("/").await.retry_after(), Some(60));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_clients_misses_and_hang_ups_leave_the_others_alone() {
    for app in lifting(&Limit::fixed_window(100, MINUTE).for_everyone()) {
        for _ in 0..150 {
            _ = timeout(DELAY / 10, app.get("/").status()).await;
        }
        assert_eq!(app.get("/").status().await, 429);
        assert_eq!(app.get("/").from("203.0.113.2").status().await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lifted_plan_is_not_asked() {
    let slow = Policy::plan_async(|_| async {
        sleep(30 * SECOND).await;
        per_minute(1)
    });
    for app in [slow, Policy::plan(|_| per_minute(0))].iter().flat_map(lifting) {
        let start = Instant::now();
        assert_eq!((app.get("/").status().await, start.elapsed()), (200, DELAY));
    }
}

#[tokio::test(start_paused = true)]
async fn a_miss_counts_only_if_the_lifted_limit_would_count_it() {
    for policy in [per_minute(2).count_if(|response| response.status() == 403), per_minute(2).report_only()] {
        for app in lifting(&policy) {
            assert_eq!(app.get("/?guess").times(150).await, [401; 150]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_exempt_groups_nested_service_is_never_held_up_and_its_404s_are_all_charged() {
    let limiter = policies().global(Limit::token_bucket(3, MINUTE).per_ip()).build().unwrap();
    let missing = async || {
        sleep(DELAY).await;
        StatusCode::NOT_FOUND
    };
    let app = Router::new().nest_service("/files", get(missing)).route_layer(limiter.exempt_layer());
    let (app, start) = (app.layer(limiter.layer()), Instant::now());
    assert_eq!((app.get("/files/a").at_once(9).await, start.elapsed()), (vec![404; 9], DELAY));
    assert_eq!(app.get("/files/a").await.retry_after(), Some(140));
}

#[tokio::test(start_paused = true)]
async fn with_no_address_misses_are_counted_by_the_lifted_limits_key() {
    for app in &lifting(&Limit::fixed_window(2, MINUTE).per(Key::header("key")))[..2] {
        let with_key = |path, key| app.get(path).without_peer().header("key", key);
        assert_eq!(with_key("/?guess", "a").times(3).await, [401, 401, 429]);
        assert_eq!(with_key("/", "b").status().await, 200);
    }
}
