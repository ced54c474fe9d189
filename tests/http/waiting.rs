//! The bounds on waiting.

use std::time::Duration;

use axum::{
    Router,
    body::Body,
    extract::Request,
    middleware::{Next, from_fn},
    response::Response,
    routing::get,
};
use futures_util::FutureExt;
use ratelimit_runtime::{Key, Limit, Policy, enable_rate_limiting};
use tokio::{
    task::unconstrained,
    time::{sleep, timeout},
};

use crate::{
    builder,
    support::{Client, SECOND, logs, ok},
};

const QUEUED: Limit = Limit::fixed_window(1, Duration::from_secs(30)).queue(1);

#[enable_rate_limiting("first", "second")]
async fn both() {}

#[tokio::test(start_paused = true)]
async fn waiters_are_bounded_whatever_their_keys_and_one_client_cannot_take_every_place() {
    let limiter = builder!().policy("first", Policy::unlimited());
    let limiter = limiter.policy("second", Policy::unlimited()).global(QUEUED.per(Key::header("key")));
    let app = Router::new().route("/", get(ok)).layer(limiter.build().unwrap().layer()).with_state(());
    let mut keys = 0..;
    // The second request for a new key, unless it is refused.
    let mut wait = |client: &str| {
        let call = app.get("/").from(client).header("key", keys.next().unwrap().to_string());
        assert_eq!(call.clone().start().now_or_never().unwrap().status(), 200);
        let mut second = Box::pin(unconstrained(call.into_future()));
        let refusal = (&mut second).now_or_never();
        let refusal =
            refusal.inspect(|it| assert!(it.retry_after() == Some(30) && it.body.contains("queue is full")));
        refusal.is_none().then_some(second)
    };
    let mut waiters = Vec::new();
    for (client, places) in [("192.0.2.1", 25_000), ("192.0.2.2", 12_500)] {
        waiters.push(std::iter::from_fn(|| wait(client)).take(30_000).collect::<Vec<_>>());
        assert_eq!(waiters.last().unwrap().len(), places);
    }
    drop(waiters);
    let waiter = wait("192.0.2.1").unwrap();
    assert_eq!(timeout(31 * SECOND, waiter).await.unwrap().status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_second_queue_that_a_plan_brings_answers_500() {
    let queue = || QUEUED.per_ip();
    let plan = |chosen: Policy| Policy::plan(move |_| chosen.clone());
    for (first, second, status) in [
        (plan(queue().and(queue())), Policy::unlimited(), 500),
        (plan(queue()).and(queue()), Policy::unlimited(), 500),
        (queue(), Policy::plan_async(move |_| async move { queue() }), 500),
        (queue(), plan(queue().report_only()), 200),
    ] {
        let logs = logs::capture();
        let limiter = builder!().policy("first", first).policy("second", second).build().unwrap();
        assert_eq!(
            Router::new().route("/", get(both)).layer(limiter.layer()).get("/").status().await,
            status
        );
        assert_eq!(logs.containing("two limits have a queue").len(), usize::from(status == 500));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_sent_again_after_a_wait_takes_what_is_everyones_again() {
    async fn retry(request: Request, next: Next) -> Response {
        let (head, _) = request.into_parts();
        let send = || next.clone().run(Request::from_parts(head.clone(), Body::empty()));
        if let Ok(response) = timeout(SECOND, send()).await {
            return response;
        }
        sleep(40 * SECOND).await;
        send().await
    }

    let limiter = builder!().policy("first", QUEUED.per_ip()).policy("second", Policy::unlimited());
    let limiter = limiter.global(Limit::concurrency(1).for_everyone()).build().unwrap();
    let app = Router::new().route("/", get(both)).layer(from_fn(retry));
    let app = app.route("/slow", get(async || sleep(99 * SECOND).await)).layer(limiter.layer());
    assert_eq!(app.get("/").status().await, 200);
    let again = tokio::spawn(app.get("/").status());
    sleep(2 * SECOND).await;
    assert_eq!((app.get("/slow").status().await, again.await.unwrap()), (200, 429));
}

#[tokio::test(start_paused = true)]
async fn a_request_does_not_queue_for_a_refusal_that_is_certain() {
    let hourly = Limit::fixed_window(1, 3600 * SECOND).per_ip().count_if(|_| true);
    let limiter = builder!().policy("first", QUEUED.per_ip()).policy("second", hourly).build().unwrap();
    let app = Router::new().route("/", get(both)).layer(limiter.layer());
    assert_eq!(app.get("/").status().await, 200);
    assert_eq!(app.get("/").await.retry_after(), Some(3600));
}
