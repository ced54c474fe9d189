//! What every store must do. The including module supplies `builder()`, and sleeping passes time.

use std::{sync::Arc, time::Duration};

use axum::{Router, body::Body, extract::Path, http::StatusCode, routing::get};
use ratelimit_runtime::{Builder, Config, Key, Limit, Policy, QueueOrder, QuotaHeaders, RateLimiter, Reason};
use tokio::time::{Instant, sleep};

use super::builder;
use crate::support::{Client, MINUTE, SECOND, ok, passes, per_minute, timed};

/// Long enough for a request to reach its queue.
const MOMENT: Duration = Duration::from_millis(100);

/// Routes behind the policy `p`.
fn serve(builder: Builder, policy: Policy) -> (RateLimiter, Router) {
    let limiter = builder.policy("p", policy).build().unwrap();
    let status = async |Path(code): Path<u16>| {
        sleep(MOMENT).await;
        StatusCode::from_u16(code).unwrap()
    };
    let endless =
        async || Body::from_stream(futures_util::stream::pending::<Result<String, std::io::Error>>());
    let routes =
        Router::new().route("/", get(ok)).route("/status/{code}", get(status)).route("/stream", get(endless));
    let app = routes.route_layer(limiter.policy_layer("p").unwrap()).layer(limiter.layer());
    (limiter, app)
}

async fn app(policy: Policy) -> Router {
    serve(builder().await, policy).1
}

#[tokio::test]
async fn each_client_gets_its_limit_and_is_admitted_after_the_wait_that_it_is_told() {
    for limit in timed(2, SECOND) {
        let app = app(limit.per_ip()).await;
        assert_eq!(app.get("/").times(2).await, [200, 200], "{limit}");
        assert_eq!(app.get("/").await.retry_after(), Some(1), "{limit}");
        assert_eq!(app.get("/").from("203.0.113.2").status().await, 200, "{limit}");
        sleep(SECOND).await;
        assert_eq!(app.get("/").status().await, 200, "{limit}");
    }
}

#[tokio::test]
async fn a_concurrency_permit_lasts_until_the_body_is_dropped() {
    let app = app(Limit::concurrency(2).per_ip()).await;
    assert_eq!(app.get("/").passes_of(5).await, 5);
    let (first, _second) = (app.get("/stream").start().await, app.get("/stream").start().await);
    assert_eq!(app.get("/").await.retry_after(), None);
    drop(first);
    assert_eq!(app.get("/").status().await, 200);
}

#[tokio::test]
async fn a_cost_above_the_limit_is_refused_at_once_with_no_wait_and_spends_nothing() {
    for limit in timed(10, 10 * MINUTE) {
        let cost = |request: &axum::http::request::Parts| request.uri.query().unwrap().parse().unwrap();
        let app = app(limit.queue(1000).per_ip().cost(cost)).await;
        assert_eq!(app.get("/?5").status().await, 200);
        for cost in [11, u64::MAX] {
            let refused = app.get(&format!("/?{cost}")).await;
            assert_eq!(refused.retry_after(), None);
            assert!(refused.body.contains("the cost is above the whole limit"), "{refused:?}");
        }
        assert_eq!(app.get("/?4").status().await, 200);
        assert_eq!(app.get("/?0").status().await, 200, "nothing costs less than one");
        assert_eq!(app.get("/?2").status().await, 429);
    }
}

#[tokio::test]
async fn a_refusal_by_one_limit_leaves_the_others_unspent() {
    let keyed = || Limit::sliding_window(1, MINUTE).per(Key::header("key"));
    let others = || per_minute(3).and(Limit::token_bucket(4, 60 * MINUTE).for_everyone());
    for policy in [keyed().and(others()), others().and(keyed()), others().local().and(keyed())] {
        let app = app(policy).await;
        assert_eq!(app.get("/").header("key", "a").passes_of(10).await, 1);
        assert_eq!(app.get("/").header("key", "b").passes_of(10).await, 1);
        assert_eq!(app.get("/").header("key", "c").passes_of(10).await, 1);
        assert_eq!(app.get("/").header("key", "d").passes_of(10).await, 0);
        assert_eq!(app.get("/").header("key", "d").from("203.0.113.2").passes_of(10).await, 1);
        assert_eq!(app.get("/").header("key", "e").from("203.0.113.3").passes_of(10).await, 0);
    }
}

#[tokio::test]
async fn the_wait_covers_every_limit_in_either_order() {
    let (short, long) =
        (|| Limit::fixed_window(1, SECOND).per_ip(), || Limit::fixed_window(1, MINUTE).per(Key::route()));
    for policy in
        [short().and(long()), long().and(short()), short().local().and(long()), long().local().and(short())]
    {
        let app = app(policy).await;
        assert_eq!(app.get("/").status().await, 200);
        assert_eq!(app.get("/").await.retry_after(), Some(60));
    }
}

#[tokio::test]
async fn a_changed_plan_applies_at_once_and_keeps_what_was_used() {
    for (basic, pro) in
        timed(2, 60 * MINUTE).into_iter().flat_map(|basic| timed(5, 60 * MINUTE).map(|pro| (basic, pro)))
    {
        let app = app(Policy::plan(move |request| match request.uri.query() {
            Some("basic") => basic.per(Key::value("user", 7)),
            Some("pro") => pro.per(Key::value("user", 7)),
            Some("team") => basic.per(Key::value("team", 7)),
            Some(_) => Policy::unlimited(),
            None => per_minute(1),
        }))
        .await;
        assert_eq!(app.get("/?basic").passes_of(4).await, 2);
        assert_eq!(app.get("/?pro").passes_of(6).await, 3, "{basic} to {pro}");
        assert_eq!(app.get("/?basic").passes_of(1).await, 0);
        assert_eq!(app.get("/?pro").passes_of(1).await, 0, "changing back and forth gains nothing");
        assert_eq!(app.get("/?team").passes_of(4).await, 2);
        assert_eq!(app.get("/?staff").passes_of(9).await, 9);
        assert_eq!(app.get("/").passes_of(4).await, 1);
    }
}

#[tokio::test]
async fn only_failures_count_and_parallel_guesses_cannot_pass_the_limit() {
    for limit in timed(3, 60 * MINUTE) {
        let app =
            app(limit.per_ip().count_if(|response| response.status() == StatusCode::UNAUTHORIZED)).await;
        assert_eq!(app.get("/").passes_of(10).await, 10, "{limit}");
        let statuses = app.get("/status/401").at_once(20).await;
        assert_eq!(statuses.iter().filter(|status| **status == 401).count(), 3, "{limit}");
        assert_eq!(app.get("/").status().await, 429);
    }
}

#[tokio::test]
async fn a_key_can_be_spent_refunded_looked_at_and_reset_by_hand() {
    for limit in timed(3, 60 * MINUTE) {
        let (limiter, app) = serve(builder().await, limit.per(Key::header("key")));
        let handle = limiter.handle("p").unwrap();
        let remaining = async || handle.peek("ada").await.unwrap().unwrap().remaining;
        assert_eq!((remaining().await, remaining().await), (3, 3));
        handle.acquire_with_cost("ada", 2).await.unwrap().refund();
        _ = handle.acquire_with_cost("ada", 2).await.unwrap();
        assert_eq!(remaining().await, 1);
        assert_eq!(
            app.get("/").header("key", "ada").times(2).await,
            [200, 429],
            "one counter, by hand or not"
        );
        assert_eq!(handle.acquire("ada").await.unwrap_err().reason(), Reason::LimitReached);
        assert!(handle.acquire("bob").await.is_ok());
        handle.reset("ada").await.unwrap();
        assert_eq!(app.get("/").header("key", "ada").passes_of(5).await, 3);
    }
}

#[tokio::test]
async fn a_refund_returns_its_own_permits_once_and_only_while_they_are_out() {
    for limit in timed(3, 3 * SECOND) {
        let handle = serve(builder().await, limit.per(Key::header("key"))).0.handle("p").unwrap();
        let remaining = async || handle.peek("").await.unwrap().unwrap().remaining;
        let (forgotten, early) = (handle.acquire("").await.unwrap(), handle.acquire("").await.unwrap());
        sleep(5 * MOMENT).await;
        _ = handle.acquire("").await.unwrap();
        early.refund();
        assert_eq!(remaining().await, 1, "{limit}");
        sleep(3 * SECOND).await;
        _ = handle.acquire_with_cost("", 3).await.unwrap();
        forgotten.refund();
        assert_eq!(remaining().await, 0, "{limit}");
    }
}

#[tokio::test]
async fn quota_headers_count_down_the_tightest_limit() {
    let policy =
        Limit::token_bucket(100, 60 * MINUTE).per_ip().and(Limit::sliding_window(2, MINUTE).per_ip());
    let (_, app) = serve(builder().await.quota_headers(QuotaHeaders::IetfDraft10), policy);
    for (status, remaining) in [(200, 1), (200, 0), (429, 0)] {
        let answer = app.get("/").await;
        assert_eq!(answer.status, status);
        assert_eq!(answer.header("ratelimit-policy"), Some(r#""p";q=2;w=60"#));
        assert_eq!(answer.header("ratelimit").unwrap(), format!(r#""p";r={remaining};t=60"#));
    }
}

#[tokio::test]
async fn a_reload_keeps_usage_under_new_numbers_or_another_algorithm() {
    let (limiter, app) = serve(builder().await, Limit::fixed_window(2, 60 * MINUTE).per_ip());
    assert_eq!(app.get("/").passes_of(9).await, 2);
    for (limit, algorithm) in
        (3..).zip(["fixed_window", "token_bucket", "token_bucket", "sliding_window", "fixed_window"])
    {
        let config = format!("[policies.p]\nalgorithm = '{algorithm}'\nlimit = {limit}");
        limiter.reload(Config::from_toml(&config).unwrap()).unwrap();
        assert_eq!(app.get("/").passes_of(9).await, 1, "{config}");
    }
}

#[tokio::test]
async fn waiters_are_served_when_their_permits_are_due() {
    for limit in timed(1, 3 * MOMENT) {
        let app = app(limit.queue(2).per_ip()).await;
        let start = Instant::now();
        assert_eq!(passes(&app.get("/").at_once(5).await), 3, "{limit}");
        assert!(
            ((6 * MOMENT).checked_sub(MOMENT / 10).unwrap()..9 * MOMENT).contains(&start.elapsed()),
            "{limit}: {:?}",
            start.elapsed()
        );
    }
}

#[tokio::test]
async fn a_wait_that_is_known_to_be_too_long_is_refused_at_once() {
    let app = app(Limit::fixed_window(1, 2 * MINUTE).queue(2).max_wait(2 * SECOND).per_ip()).await;
    let start = Instant::now();
    assert_eq!(app.get("/").status().await, 200);
    assert_eq!(app.get("/").await.retry_after(), Some(120));
    assert!(start.elapsed() < SECOND);
}

#[tokio::test]
async fn a_refusal_by_a_full_queue_tells_the_wait_behind_all_its_waiters() {
    let app = app(Limit::fixed_window(1, 10 * SECOND).queue(2).per_ip()).await;
    let _waiters = tokio::task::JoinSet::from_iter([0; 3].map(|_| app.get("/").status()));
    sleep(MOMENT).await;
    assert_eq!(app.get("/").await.retry_after(), Some(30));
}

#[tokio::test]
async fn the_wait_behind_a_long_queue_follows_a_reload() {
    let (limiter, app) =
        serve(builder().await, Limit::fixed_window(1, MINUTE).queue(40).max_wait(60 * MINUTE).per_ip());
    let mut waiters = tokio::task::JoinSet::from_iter([0; 42].map(|_| app.get("/").status()));
    while waiters.join_next().await.unwrap().unwrap() != 429 {}
    let minutes = async || app.get("/").await.retry_after().unwrap().div_ceil(60);
    assert_eq!(minutes().await, 41);
    limiter.reload(Config::from_toml("policies.p.window = '2m'").unwrap()).unwrap();
    assert_eq!(minutes().await, 82);
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_place_and_its_other_permits() {
    let app = app(per_minute(2).and(Limit::concurrency(1).queue(1).for_everyone())).await;
    let running = app.get("/stream").start().await;
    assert!(tokio::time::timeout(MOMENT, app.get("/").start()).await.is_err());
    let next = tokio::spawn(app.get("/").status());
    sleep(MOMENT).await;
    assert_eq!(app.get("/").from("203.0.113.2").status().await, 429, "the queue is full");
    drop(running);
    assert_eq!(next.await.unwrap(), 200);
    assert_eq!(app.get("/").from("203.0.113.2").passes_of(3).await, 2);
}

#[tokio::test]
async fn a_client_in_its_own_queue_holds_nothing_that_is_everyones() {
    let app = app(Limit::concurrency(1).queue(9).per_ip().and(Limit::concurrency(2).for_everyone())).await;
    let _running = app.get("/stream").start().await;
    let _waiters = tokio::task::JoinSet::from_iter([0; 3].map(|_| app.get("/").status()));
    sleep(MOMENT).await;
    assert_eq!(app.get("/").from("203.0.113.2").status().await, 200);
}

#[tokio::test]
async fn a_refund_serves_a_waiter() {
    let app = app(Limit::fixed_window(1, 50 * SECOND).queue(1).per_ip().count_if(|_| false)).await;
    let both = tokio::time::timeout(5 * SECOND, app.get("/status/200").at_once(2));
    assert_eq!(both.await.unwrap(), [200, 200]);
}

#[tokio::test]
async fn a_waiter_gives_up_after_the_longest_wait() {
    let app = app(Limit::concurrency(1).queue(1).max_wait(2 * MOMENT).per_ip()).await;
    let _running = app.get("/stream").start().await;
    let start = Instant::now();
    assert!(app.get("/").await.body.contains("the wait in the queue is too long"));
    assert!(start.elapsed() >= (2 * MOMENT).checked_sub(MOMENT / 10).unwrap());
}

#[tokio::test]
async fn each_order_serves_and_refuses_its_own_end_of_the_queue() {
    for (order, expected) in [
        (QueueOrder::OldestFirst, [(3, 429), (1, 200), (2, 200)]),
        (QueueOrder::NewestFirst, [(1, 429), (3, 200), (2, 200)]),
    ] {
        let app = app(Limit::concurrency(1).queue(2).queue_order(order).per_ip()).await;
        let running = app.get("/stream").start().await;
        let ended = Arc::new(std::sync::Mutex::new(Vec::new()));
        let mut waiters = tokio::task::JoinSet::new();
        for number in 1..=3 {
            let (call, ended) = (app.get("/status/200").status(), ended.clone());
            waiters.spawn(async move {
                let status = call.await;
                ended.lock().unwrap().push((number, status));
            });
            sleep(MOMENT).await;
        }
        drop(running);
        waiters.join_all().await;
        assert_eq!(*ended.lock().unwrap(), expected, "{order:?}");
    }
}
