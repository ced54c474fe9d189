//! A Redis that answers late, under the default deadline.

use std::time::Duration;

use ratelimit_runtime::{Limit, OnOutage, Policy, RedisStore};
use tokio::time::sleep;

use crate::{
    process::eventually,
    redis::{Redis, Replica, patient},
    relay::Relay,
    support::{Client, DAY, MINUTE, SECOND, per_minute, timed},
};

async fn behind_relay(policy: Policy, on_outage: OnOutage) -> (Replica, Relay, Redis) {
    let redis = Redis::start(&[]);
    let relay = Relay::to(redis.port, 1);
    (Replica::new(RedisStore::connect(relay.url()).await.unwrap().on_outage(on_outage), policy), relay, redis)
}

#[tokio::test]
async fn one_late_reply_is_no_outage_and_leaves_no_lease_behind() {
    let (replica, relay, redis) =
        behind_relay(Limit::concurrency(4).for_everyone(), OnOutage::LimitLocally).await;
    relay.delay_next_reply(Duration::from_millis(150));
    assert_eq!(replica.app.get("/200/100").at_once(4).await, [200; 4]);
    assert_eq!(replica.app.get("/200/50").at_once(4).await, [200; 4]);
    assert_eq!(replica.seen.states(), [true]);
    sleep(SECOND / 2).await;
    assert_eq!(redis.keys(), [""; 0]);
}

#[tokio::test]
async fn jitter_never_counts_a_correct_login() {
    let logins = timed(5, 15 * MINUTE).map(async |limit| {
        let policy = limit.per_ip().count_if(|response| response.status() == 401);
        let (replica, relay, redis) = behind_relay(policy, OnOutage::LimitLocally).await;
        relay.delay_replies(20..=150);
        assert_eq!(replica.app.get("/").passes_of(60).await, 60, "{limit}");
        assert!(replica.seen.store_failures() > 5);
        eventually("nothing is counted", async || redis.keys().is_empty()).await;
    });
    futures_util::future::join_all(logins).await;
}

#[tokio::test]
async fn a_pause_gives_a_spent_client_nothing() {
    for limit in timed(20, DAY) {
        let redis = Redis::start(&[]);
        let replica = Replica::new(RedisStore::connect(redis.url()).await.unwrap(), limit.per_ip());
        assert_eq!(replica.app.get("/").passes_of(20).await, 20);
        sleep(SECOND / 5).await;
        redis.run("CLIENT PAUSE 300");
        assert_eq!(replica.app.get("/").passes_of(20).await, 0, "{limit}");
        assert!(replica.seen.store_failures() > 0);
    }
}

#[tokio::test]
async fn a_request_counts_by_what_it_was_told_and_not_by_the_late_reply() {
    for (on_outage, status, left) in
        [(OnOutage::LimitLocally, 200, 2), (OnOutage::Allow, 200, 2), (OnOutage::Refuse, 503, 3)]
    {
        let (replica, relay, redis) = behind_relay(per_minute(3), on_outage).await;
        relay.delay_next_reply(Duration::from_millis(300));
        assert_eq!(replica.app.get("/").status().await, status);
        sleep(SECOND / 2).await;
        assert_eq!(
            Replica::new(patient(&redis.url()).await, per_minute(3)).app.get("/").passes_of(5).await,
            left
        );
    }
}

#[tokio::test]
async fn while_a_reply_is_late_its_requests_count_once_for_other_replicas() {
    for limit in [Limit::fixed_window(10, DAY), Limit::concurrency(10)] {
        let (replica, relay, redis) = behind_relay(limit.per_ip(), OnOutage::LimitLocally).await;
        let other = Replica::new(patient(&redis.url()).await, limit.per_ip());
        relay.delay_next_reply(Duration::from_millis(400));
        let _running =
            futures_util::future::join_all([(); 5].map(|()| replica.app.get("/stream").start())).await;
        sleep(SECOND / 20).await;
        assert_eq!(crate::support::passes(&other.app.get("/200/50").at_once(9).await), 5, "{limit}");
    }
}

#[tokio::test]
async fn a_server_that_is_always_late_refuses_nobody_within_a_quick_bucket() {
    let limit = Limit::token_bucket(50, SECOND).burst(5);
    let (replica, relay, _redis) = behind_relay(limit.per_ip(), OnOutage::LimitLocally).await;
    relay.delay_replies(250..=250);
    let mut requests = tokio::task::JoinSet::new();
    for _ in 0..60 {
        requests.spawn(replica.app.get("/").status());
        sleep(SECOND / 25).await;
    }
    assert_eq!(requests.join_all().await, [200; 60]);
}

#[tokio::test]
async fn a_server_that_stays_too_slow_is_one_outage() {
    let redis = Redis::start(&[]);
    let relay = Relay::to(redis.port, 1);
    let replica =
        Replica::new(RedisStore::connect(relay.url()).await.unwrap().deadline(SECOND / 100), per_minute(99));
    relay.delay_replies(100..=100);
    for _ in 0..30 {
        assert_eq!(replica.app.get("/").status().await, 200);
        sleep(SECOND / 15).await;
    }
    assert_eq!(replica.seen.states(), [true, false]);
}
