//! Busy keys spend permits that their replica took ahead, and shared queues drain at their limit's rate.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use ratelimit_runtime::{Key, Limit, Policy, QuotaHeaders};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    process::eventually,
    redis::{Redis, Replica, builder, patient},
    relay::Relay,
    support::{Client, DAY, SECOND, passes, timed},
};

async fn replicas<const N: usize>(url: &str, policy: &Policy) -> [Replica; N] {
    let store = patient(url).await;
    [(); N].map(|()| Replica::new(store.clone(), policy.clone()))
}

/// Sends requests until one needs no waiting, and returns how many it sent.
async fn make_busy(replica: &Replica, path: &str) -> usize {
    for sent in 1..1000 {
        let mut request = Box::pin(replica.app.get(path).start());
        if (&mut request).now_or_never().is_some() {
            return sent;
        }
        assert_eq!(request.await.status(), 200);
    }
    panic!("every request waited for Redis");
}

/// What a new replica hears is left, under a policy named `global`.
async fn remaining(redis: &Redis, policy: &Policy) -> u64 {
    let asker = Replica::build(
        builder(patient(&redis.url()).await).quota_headers(QuotaHeaders::XRateLimit),
        policy.clone().count_if(|_| false),
    );
    asker.app.get("/").await.header("x-ratelimit-remaining").unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_busy_key_is_decided_with_no_call_and_what_is_unused_goes_back_within_a_second() {
    let runs = timed(100_000, 300 * DAY).map(async |limit| {
        let (redis, policy) =
            (Redis::start(&[]), limit.per_ip().count_if(|_| true).and(limit.for_everyone().cost(|_| 1)));
        let [replica] = replicas(&redis.url(), &policy).await;
        let (mut sent, mut waited) = (make_busy(&replica, "/").await, 0);
        for _ in 0..1000 {
            let mut request = Box::pin(replica.app.get("/").start());
            if (&mut request).now_or_never().is_none() {
                waited += 1;
                request.await;
            }
            sent += 1;
            sleep(Duration::from_millis(1)).await;
        }
        assert!(
            waited < 50 && redis.script_calls() < 150,
            "{limit}: {waited} waited, in {} calls",
            redis.script_calls()
        );
        sleep(SECOND * 11 / 10).await;
        assert_eq!(remaining(&redis, &limit.per_ip()).await, 100_000 - sent as u64, "{limit}");
    });
    join_all(runs).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_on_three_replicas_gets_exactly_the_limit() {
    for limit in timed(3000, 300 * DAY) {
        let redis = Redis::start(&[]);
        let relay = Relay::to(redis.port, 0);
        relay.delay_replies(0..=2);
        let replicas: [_; 3] = replicas(
            &relay.url(),
            &limit.per(Key::route()).cost(|request| 1 + u64::from(request.uri.query().is_some())),
        )
        .await;
        // This one falls silent with permits in hand, and the others wait for them.
        let mut spent = make_busy(&replicas[2], "/").await;
        let floods = (0..8).map(|task| {
            let cost = 1 + usize::from(task > 5);
            tokio::spawn(
                replicas[task % 2]
                    .app
                    .get(if cost == 2 { "/?double" } else { "/" })
                    .passes_of(600)
                    .map(move |passes| passes * cost),
            )
        });
        spent += join_all(floods).await.into_iter().map(Result::unwrap).sum::<usize>();
        assert_eq!(spent, 3000, "{limit}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_span_sees_more_requests_pass_than_the_algorithm_allows() {
    let window = SECOND / 2;
    // The least time in which one more than the limit may pass, and in which one more than twice it may.
    for (limit, spans) in timed(400, window).into_iter().zip([
        [Duration::ZERO, window],
        [window, 2 * window],
        [Duration::ZERO, window],
    ]) {
        let redis = Redis::start(&[]);
        let replicas: [_; 3] = replicas(&redis.url(), &limit.per_ip()).await;
        let (start, passed) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
        let clients = replicas.iter().enumerate().map(|(number, replica)| {
            let (app, passed) = (replica.app.clone(), passed.clone());
            tokio::spawn(async move {
                while start.elapsed() < 6 * window {
                    for _ in 0..[1, 5, 60][number] {
                        let before = Instant::now();
                        if app.get("/").status().await == 200 {
                            passed.lock().unwrap().push((before, Instant::now()));
                        }
                    }
                    sleep(Duration::from_millis([1, 10, 150][number])).await;
                }
            })
        });
        join_all(clients).await;
        let mut passed = std::mem::take(&mut *passed.lock().unwrap());
        passed.sort();
        assert!(passed.len() > 1000, "{limit}: only {} passed", passed.len());
        for (count, span) in [401, 801].into_iter().zip(spans) {
            for run in passed.windows(count) {
                let took = run.iter().map(|(_, after)| *after).max().unwrap() - run[0].0;
                // A replica knows Redis's time only to within the latency of a reply.
                assert!(took + window / 25 >= span, "{limit}: {count} passed in {took:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_small_limit_and_a_key_near_its_limit_ask_every_time() {
    for (count, head_start) in [(199, 0), (1000, 920)] {
        let redis = Redis::start(&[]);
        let policy = Limit::fixed_window(count, DAY)
            .per_ip()
            .cost(|request| request.uri.query().map_or(1, |cost| cost.parse().unwrap()));
        let [replica] = replicas(&redis.url(), &policy).await;
        assert_eq!(replica.app.get(&format!("/?{head_start}")).status().await, 200);
        let before = redis.script_calls();
        assert_eq!(replica.app.get("/").passes_of(60).await, 60);
        assert!(redis.script_calls() - before >= 60);
    }
}

#[tokio::test]
async fn refunds_and_quota_headers_are_exact_and_a_plan_applies_at_once() {
    for limit in timed(1000, 300 * DAY) {
        let redis = Redis::start(&[]);
        let plan = Policy::plan(move |request| match request.uri.query() {
            None => limit.per_ip(),
            Some(_) => Limit::sliding_window(200, 300 * DAY).per_ip().cost(|_| 199),
        });
        let builder = builder(patient(&redis.url()).await).quota_headers(QuotaHeaders::XRateLimit);
        let replica = Replica::build(builder, plan.count_if(|response| response.status() == 401));
        for failures in 1..=40 {
            for path in ["/401/0", "/", "/"] {
                let answer = replica.app.get(path).await;
                assert_eq!(
                    answer.header("x-ratelimit-remaining").unwrap(),
                    (1000 - failures).to_string(),
                    "{limit}"
                );
            }
        }
        assert_eq!(replica.app.get("/?small").status().await, 429, "{limit}");
    }
}

#[tokio::test]
async fn a_replica_that_ends_returns_what_it_holds_and_one_that_is_lost_costs_a_hundredth() {
    let policy = Limit::sliding_window(1000, DAY).per_ip().count_if(|_| true);
    for is_lost in [false, true] {
        let redis = Redis::start(&[]);
        let relay = Relay::to(redis.port, 0);
        let [replica] = replicas(&relay.url(), &policy).await;
        let sent = make_busy(&replica, "/").await as u64;
        if !is_lost {
            drop(replica);
            assert_eq!(remaining(&redis, &policy).await, 1000 - sent);
            continue;
        }
        relay.switch_to(crate::process::free_port());
        sleep(SECOND * 5 / 2).await;
        assert!((990 - sent..1000 - sent).contains(&remaining(&redis, &policy).await));
        // If it comes back, the count is put right.
        relay.switch_to(redis.port);
        eventually("it is exact", async || remaining(&redis, &policy).await == 1000 - sent).await;
    }
}

#[tokio::test]
async fn a_shared_queue_drains_at_its_limits_rate_and_not_at_one_for_each_round_trip() {
    let redis = Redis::start(&[]);
    let relay = Relay::to(redis.port, 0);
    relay.delay_replies(5..=5);
    let [replica] =
        replicas(&relay.url(), &Limit::token_bucket(1000, SECOND).burst(100).queue(200).for_everyone()).await;
    let (start, burst) = (Instant::now(), tokio::spawn(replica.app.get("/").at_once(300)));
    let mut steady = Vec::new();
    for step in 0..600 {
        sleep_until(start + SECOND / 2 + step * SECOND / 300).await;
        steady.push(tokio::spawn(replica.app.get("/").status()));
    }
    assert_eq!(passes(&burst.await.unwrap()), 300);
    assert!(join_all(steady).await.into_iter().all(|status| status.unwrap() == 200));
}

#[tokio::test]
async fn a_request_that_needs_what_a_busy_replica_holds_gets_it_soon_unless_it_only_reports() {
    let cost =
        |request: &axum::http::request::Parts| request.uri.query().map_or(1, |cost| cost.parse().unwrap());
    let quick = Limit::token_bucket(50_000, SECOND).burst(1000).for_everyone().cost(cost);
    let uncounted = Limit::sliding_window(1000, DAY).for_everyone().cost(cost).count_if(|_| false);
    for (policy, longest) in
        [(quick.clone(), 3 * SECOND / 2), (uncounted, 3 * SECOND / 2), (quick.report_only(), SECOND / 5)]
    {
        let redis = Redis::start(&[]);
        let relay = Relay::to(redis.port, 0);
        relay.delay_replies(2..=2);
        let [busy, other] = replicas(&relay.url(), &policy).await;
        make_busy(&busy, "/").await;
        let steady = tokio::spawn(async move {
            loop {
                busy.app.get("/").await;
                sleep(SECOND / 30).await;
            }
        });
        let (start, calls) = (Instant::now(), redis.script_calls());
        assert_eq!(other.app.get("/?1000").status().await, 200, "{policy:?}");
        assert!(
            start.elapsed() < longest && redis.script_calls() - calls < 300,
            "{policy:?}: {:?}",
            start.elapsed()
        );
        steady.abort();
    }
}
