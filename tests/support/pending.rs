//! What every store must do while requests are in flight. It is included like `behaviour.rs`.

use std::time::Duration;

use axum::{Router, extract::Path, http::StatusCode, routing::get};
use ratelimit_runtime::{Builder, Config, Key, Limit, Policy, QuotaHeaders, RateLimiter};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use super::builder;
use crate::support::{Client, MINUTE, SECOND, ok, per_minute, timed};

const MOMENT: Duration = Duration::from_millis(100);

fn failures(policy: Policy) -> Policy {
    policy.count_if(|response| response.status() == StatusCode::UNAUTHORIZED)
}

/// `/{status}/{milliseconds}` is behind the policy `p`, and `/` is not.
fn serve(builder: Builder, policy: Policy) -> (RateLimiter, Router) {
    let limiter = builder.policy("p", policy).build().unwrap();
    let answer = async |Path((status, millis)): Path<(u16, u64)>| {
        sleep(Duration::from_millis(millis)).await;
        StatusCode::from_u16(status).unwrap()
    };
    let grouped = get(answer).route_layer(limiter.policy_layer("p").unwrap());
    let app = Router::new().route("/", get(ok)).route("/{status}/{millis}", grouped).layer(limiter.layer());
    (limiter, app)
}

fn count(statuses: &[u16], wanted: u16) -> usize {
    statuses.iter().filter(|status| **status == wanted).count()
}

#[tokio::test]
async fn correct_logins_wait_for_each_other_and_wrong_ones_cannot_pass_the_limit() {
    for limit in timed(5, 15 * MINUTE) {
        let alone = failures(limit.per_ip());
        let combined = per_minute(999).and(alone.clone()).and(failures(per_minute(6)));
        for policy in [alone, combined] {
            let (_, app) = serve(builder().await, policy);
            assert_eq!(app.get("/200/50").at_once(20).await, [200; 20], "{limit}");
            let start = Instant::now();
            assert_eq!(count(&app.get("/401/50").at_once(50).await, 401), 5, "{limit}");
            // The bucket's first token is back after 180 seconds, some of which have passed.
            let told = app.get("/200/0").await.retry_after().unwrap();
            assert!(told + start.elapsed().as_secs() >= 179, "{limit}: {told}");
        }
    }
}

#[tokio::test]
async fn a_request_that_waited_for_permits_which_then_count_is_told_the_true_wait() {
    let (_, app) = serve(builder().await, failures(per_minute(1)));
    let _wrong = tokio::spawn(app.get("/401/300").status());
    sleep(MOMENT).await;
    assert_eq!(app.get("/200/0").await.retry_after(), Some(60));
}

#[tokio::test]
async fn a_wait_for_pending_permits_that_runs_out_tells_no_wait() {
    let limit = Limit::fixed_window(1, 15 * MINUTE);
    for (limit, longest) in [(limit, 5 * SECOND), (limit.max_wait(2 * MOMENT), 2 * MOMENT)] {
        let (_, app) =
            serve(builder().await.quota_headers(QuotaHeaders::IetfDraft10), failures(limit.per_ip()));
        let _slow = JoinSet::from_iter([app.get("/200/60000").status()]);
        sleep(MOMENT).await;
        let (start, refused) = (Instant::now(), app.get("/200/0").await);
        assert_eq!((refused.retry_after(), refused.header("ratelimit")), (None, Some(r#""p";r=0"#)));
        assert!((longest * 9 / 10..longest + SECOND).contains(&start.elapsed()), "{:?}", start.elapsed());
    }
}

#[tokio::test]
async fn a_queue_bounds_only_those_who_wait_for_permits_that_count() {
    let (_, app) = serve(builder().await, failures(Limit::fixed_window(2, 15 * MINUTE).queue(1).per_ip()));
    assert_eq!(app.get("/200/50").at_once(9).await, [200; 9]);
    let (_, app) = serve(builder().await, failures(Limit::fixed_window(2, SECOND).queue(1).per_ip()));
    assert_eq!(count(&app.get("/401/50").at_once(9).await, 401), 3);
}

#[tokio::test]
async fn by_hand_permits_under_count_if_are_pending_until_they_are_settled() {
    let limit = Limit::sliding_window(1, 15 * MINUTE).per(Key::header("key"));
    let handle = serve(builder().await, failures(limit)).0.handle("p").unwrap();
    let log_in = async |is_right: bool| {
        let attempt = handle.acquire("ada").await.map_err(|rejection| rejection.retry_after().is_some())?;
        sleep(MOMENT).await;
        attempt.settle((!is_right).into());
        Ok(())
    };
    assert_eq!(tokio::join!(log_in(true), log_in(true)), (Ok(()), Ok(())));
    assert_eq!(tokio::join!(log_in(false), log_in(true)), (Ok(()), Err(true)));
}

#[tokio::test]
async fn a_reservation_is_settled_for_less_or_for_more_even_past_the_limit() {
    for limit in timed(10, 60 * MINUTE) {
        let handle = serve(builder().await, limit.per(Key::header("key"))).0.handle("p").unwrap();
        let settle = async |taken, used| {
            handle.acquire_with_cost("ada", taken).await.unwrap().settle(used);
            handle.peek("ada").await.unwrap().unwrap().remaining
        };
        assert_eq!([settle(8, 3).await, settle(1, 4).await, settle(2, 2).await], [7, 3, 1], "{limit}");
        assert_eq!(settle(1, 11).await, 0);
        let minutes = handle.acquire("ada").await.unwrap_err().retry_after().unwrap().as_secs().div_ceil(60);
        assert_eq!(minutes, if limit == Limit::token_bucket(10, 60 * MINUTE) { 66 } else { 60 }, "{limit}");
        handle.acquire("bob").await.unwrap().settle(u64::MAX);
        assert!(handle.acquire("bob").await.unwrap_err().retry_after().is_some(), "{limit}");
    }
}

#[tokio::test]
async fn a_refund_after_a_reload_does_not_bring_the_old_window_back() {
    let (limiter, app) = serve(builder().await, failures(Limit::fixed_window(3, SECOND).per_ip()));
    let slow = tokio::spawn(app.get("/200/1500").status());
    sleep(MOMENT).await;
    limiter.reload(Config::from_toml("policies.p.window = '1h'").unwrap()).unwrap();
    assert_eq!(app.get("/401/0").times(2).await, [401; 2]);
    assert_eq!(slow.await.unwrap(), 200);
    assert_eq!(app.get("/401/0").times(2).await, [401, 429]);
}

#[tokio::test]
async fn a_request_in_a_queue_holds_nothing_that_is_everyones() {
    let slots = Limit::concurrency(3);
    let pending = failures(Limit::fixed_window(3, MINUTE).for_everyone());
    let queue = Limit::fixed_window(1, 3 * MOMENT).queue(60);
    for (global, policy) in [
        (slots.for_everyone(), queue.per_ip()),
        (pending, queue.per_ip()),
        (slots.for_everyone(), queue.for_everyone()),
    ] {
        let (_, app) = serve(builder().await.global(global), policy);
        let mut waiters = JoinSet::new();
        for _ in 0..6 {
            waiters.spawn(app.get("/200/0").status());
            sleep(MOMENT / 4).await;
        }
        let start = Instant::now();
        assert_eq!(app.get("/").from("203.0.113.2").passes_of(9).await, 9);
        assert!(start.elapsed() < SECOND);
        assert_eq!(waiters.join_all().await, [200; 6]);
    }
}

#[tokio::test]
async fn a_request_that_has_waited_must_pass_what_is_everyones_again() {
    for (queue, expected) in [(0, 429), (1, 200)] {
        let global = Limit::concurrency(1).queue(queue).for_everyone();
        let (_, app) =
            serve(builder().await.global(global), Limit::fixed_window(1, 4 * MOMENT).queue(1).per_ip());
        assert_eq!(app.get("/200/0").status().await, 200);
        let waiter = tokio::spawn(app.get("/200/0").status());
        sleep(MOMENT).await;
        let (start, _other) =
            (Instant::now(), tokio::spawn(app.get("/200/800").from("203.0.113.2").status()));
        assert_eq!(waiter.await.unwrap(), expected);
        assert_eq!(start.elapsed() >= 8 * MOMENT, expected == 200);
    }
}

#[tokio::test]
async fn a_wait_covers_a_pending_global_permit_only_if_the_refusal_counts() {
    let hourly = || Limit::fixed_window(2, 60 * MINUTE).per_ip();
    let unsuccessful = hourly().count_if(|response| !response.status().is_success());
    for (global, wait) in [(failures(hourly()), 60), (unsuccessful, 3600)] {
        let (_, app) = serve(builder().await.global(global), per_minute(1));
        assert_eq!(app.get("/401/0").status().await, 401);
        assert_eq!(app.get("/401/0").await.retry_after(), Some(wait));
    }
}

#[tokio::test]
async fn a_wait_covers_another_limiter_on_another_store_whichever_refuses() {
    let in_memory = || RateLimiter::builder().check_only("nowhere");
    let hourly = |count| Limit::fixed_window(count, 60 * MINUTE).per_ip();
    let (_, inner) = serve(in_memory(), per_minute(1));
    let shared_outside = inner.layer(builder().await.global(hourly(2)).build().unwrap().layer());
    let (_, inner) = serve(builder().await, hourly(1));
    let shared_inside = inner.layer(in_memory().global(per_minute(1)).build().unwrap().layer());
    for app in [shared_outside, shared_inside] {
        assert_eq!(app.get("/200/0").status().await, 200);
        assert_eq!(app.get("/200/0").await.retry_after(), Some(3600));
    }
}

#[tokio::test]
async fn quota_headers_are_as_of_the_response() {
    let with_headers = async || builder().await.quota_headers(QuotaHeaders::IetfDraft10);
    let (_, app) = serve(with_headers().await, per_minute(1));
    assert_eq!(app.get("/200/2000").await.header("ratelimit"), Some(r#""p";r=0;t=58"#));
    let (_, app) = serve(with_headers().await, Limit::fixed_window(1, MOMENT).per_ip());
    assert_eq!(app.get("/200/200").await.header("ratelimit"), Some(r#""p";r=1;t=0"#));
    let (_, app) = serve(with_headers().await, failures(per_minute(2)));
    assert_eq!(app.get("/200/0").await.header("ratelimit"), Some(r#""p";r=2;t=0"#));
    assert_eq!(app.get("/401/0").status().await, 401);
    assert_eq!(app.get("/401/0").await.header("ratelimit"), Some(r#""p";r=0;t=60"#));
}

#[tokio::test]
async fn a_refusals_headers_describe_the_limit_with_the_longest_wait() {
    let builder = builder().await.quota_headers(QuotaHeaders::IetfDraft10).global(per_minute(5));
    let (_, app) = serve(builder, Limit::fixed_window(3, 60 * MINUTE).per_ip());
    assert_eq!(app.get("/200/0").passes_of(5).await, 3);
    let refused = app.get("/200/0").await;
    assert_eq!((refused.retry_after(), refused.header("ratelimit")), (Some(3600), Some(r#""p";r=0;t=3600"#)));
}

#[tokio::test]
async fn a_refund_follows_its_permit_to_another_algorithm() {
    for (limit, algorithm) in
        timed(2, 15 * MINUTE).into_iter().zip(["sliding_window", "fixed_window", "fixed_window"])
    {
        let (limiter, app) = serve(builder().await, failures(limit.per_ip()));
        let right = tokio::spawn(app.get("/200/400").at_once(2));
        sleep(2 * MOMENT).await;
        limiter.reload(Config::from_toml(&format!("policies.p.algorithm = '{algorithm}'")).unwrap()).unwrap();
        assert_eq!((app.get("/200/0").status().await, right.await.unwrap()), (200, vec![200; 2]), "{limit}");
        assert_eq!(app.get("/401/0").times(3).await, [401, 401, 429], "{limit}");
    }
}

#[tokio::test]
async fn a_waiter_from_before_a_reload_does_not_bring_the_old_window_back() {
    let limit = Limit::fixed_window(1, SECOND).queue(5).max_wait(3 * SECOND / 2);
    let (limiter, app) = serve(builder().await, limit.per_ip());
    let both = tokio::spawn(app.get("/200/0").at_once(2));
    sleep(2 * MOMENT).await;
    limiter.reload(Config::from_toml("policies.p.window = '1h'").unwrap()).unwrap();
    assert_eq!(count(&both.await.unwrap(), 200), 1);
}

#[tokio::test]
async fn a_slow_requests_quota_knows_of_those_that_came_meanwhile() {
    let (_, app) = serve(builder().await.quota_headers(QuotaHeaders::XRateLimit), per_minute(3));
    let slow = tokio::spawn(app.get("/200/500").into_future());
    sleep(MOMENT).await;
    assert_eq!(app.get("/200/0").times(2).await, [200; 2]);
    assert_eq!(slow.await.unwrap().header("x-ratelimit-remaining"), Some("0"));
}

#[tokio::test]
async fn a_permit_that_was_given_up_for_a_wait_counts_if_the_refusal_does() {
    let refusals =
        Limit::fixed_window(3, MINUTE).for_everyone().count_if(|response| response.status() == 429);
    let (_, app) =
        serve(builder().await.global(refusals), Limit::concurrency(1).queue(1).max_wait(MOMENT).per_ip());
    for _ in 0..2 {
        let first = tokio::spawn(app.get("/200/400").status());
        sleep(MOMENT).await;
        assert_eq!((app.get("/200/0").status().await, first.await.unwrap()), (429, 200));
    }
    assert_eq!(app.get("/429/0").await.header("retry-after"), None);
    assert!(app.get("/").await.retry_after() > Some(50));
}
