//! Bans, blocks, overrides and the admin API across replicas, and through an outage.

use axum::{Router, routing::get};
use ratelimit_runtime::{Config, Key, Limit, Override, OverrideError, Policy, PolicyHandle, RedisStore};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    process::eventually,
    redis::{Redis, builder, patient},
    support::{Admin, Client, DAY, HOUR, SECOND, ok},
};

fn replica(store: RedisStore, policy: Policy) -> (Router, PolicyHandle) {
    let limiter = builder(store).global(policy).build().unwrap();
    let app = Router::new().route("/", get(ok)).nest("/admin", limiter.admin(|_| Some("olga".into())));
    (app.layer(limiter.layer()), limiter.handle("global").unwrap())
}

fn daily(count: u64) -> Policy {
    Limit::sliding_window(count, DAY).per(Key::header("key"))
}

#[tokio::test]
async fn rulings_reach_a_busy_an_idle_and_a_new_replica_within_a_second() {
    let redis = Redis::start(&[]);
    let start = async || replica(patient(&redis.url()).await, daily(1_000_000));
    let [(_, handle), (busy, _), (idle, _)] = [start().await, start().await, start().await];
    assert_eq!(busy.get("/").header("key", "ann").passes_of(2000).await, 2000);
    handle.set_override("ann", Override::limit(10)).await.unwrap();
    handle.block("bob", HOUR).await.unwrap();
    sleep(SECOND).await;
    for app in [busy, idle, start().await.0] {
        assert_eq!(app.get("/").header("key", "ann").status().await, 429);
        assert_eq!(app.get("/").header("key", "bob").status().await, 429);
        assert_eq!(app.get("/").header("key", "cy").status().await, 200);
    }
}

#[tokio::test]
async fn offences_add_up_across_replicas_and_a_reset_lifts_the_ban_on_all() {
    let redis = Redis::start(&[]);
    let policy = || Limit::sliding_window(1, SECOND / 5).per(Key::header("key")).ban([SECOND / 4, HOUR]);
    let (one, handle) = replica(patient(&redis.url()).await, policy());
    let (other, _) = replica(patient(&redis.url()).await, policy());
    assert_eq!(one.get("/").header("key", "ann").times(2).await, [200, 429]);
    sleep(SECOND / 3).await;
    assert_eq!(other.get("/").header("key", "ann").status().await, 200);
    assert_eq!(other.get("/").header("key", "ann").await.retry_after(), Some(3600));
    handle.reset("ann").await.unwrap();
    sleep(SECOND).await;
    assert_eq!(other.get("/").header("key", "ann").status().await, 200);
}

#[tokio::test]
async fn the_lists_are_of_all_replicas() {
    let redis = Redis::start(&[]);
    let (one, _) = replica(patient(&redis.url()).await, daily(4));
    let (other, _) = replica(patient(&redis.url()).await, daily(4));
    for app in [&one, &other] {
        app.get("/").header("key", "ann").times(3).await;
    }
    eventually("both have reported", async || {
        let busiest = one.overview().await["busiest"][0].take();
        (&busiest["admitted"], &busiest["refused"]) == (&json!(4), &json!(2))
    })
    .await;
}

#[tokio::test]
async fn an_override_in_an_outage_holds_here_and_is_shared_afterwards() {
    let mut redis = Redis::start(&[]);
    let start = async || replica(RedisStore::connect(&redis.url()).await.unwrap(), daily(1));
    let [(one, handle), (_, other)] = [start().await, start().await];
    redis.process.kill();
    assert_eq!(handle.set_override("ann", Override::limit(5)).await, Err(OverrideError::StoreUnavailable));
    assert_eq!(one.get("/").header("key", "ann").passes_of(9).await, 5);
    eventually("the page knows", async || {
        one.get("/admin/api/overview").await.body.contains(r#""available":false"#)
    })
    .await;
    redis.restart();
    eventually("it is shared", async || other.usage("ann").await.is_ok_and(|usage| usage[0].limit == 5))
        .await;
}

#[tokio::test]
async fn a_key_that_a_config_lifts_still_hears_of_a_block() {
    let redis = Redis::start(&[]);
    let start = async || {
        let config =
            Config::from_toml("[[overrides]]\npolicy = 'global'\nkey = 'ann'\nunlimited = true").unwrap();
        builder(patient(&redis.url()).await)
            .global(daily(1))
            .config(config)
            .build()
            .unwrap()
            .handle("global")
            .unwrap()
    };
    let [one, other] = [start().await, start().await];
    assert!(other.acquire("ann").await.is_ok() && other.acquire("ann").await.is_ok());
    one.block("ann", HOUR).await.unwrap();
    sleep(SECOND).await;
    assert!(other.acquire("ann").await.is_err());
}
