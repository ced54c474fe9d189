//! Replicas that share a healthy server.

use std::{env, process::Command, time::Duration};

use axum::{Router, routing::get};
use ratelimit_runtime::{Clock, Key, Limit, Policy};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    process::{Process, eventually},
    redis::{Redis, Replica, assert_shared, builder, patient},
    support::{Client, MINUTE, SECOND, logs, ok, per_minute},
};

#[tokio::test(flavor = "multi_thread")]
async fn a_parallel_burst_on_two_replicas_gets_exactly_the_limit() {
    let redis = Redis::start(&[]);
    let hour = 60 * MINUTE;
    for limit in [
        Limit::fixed_window(5, hour),
        Limit::sliding_window(5, hour),
        Limit::token_bucket(5, hour),
        Limit::concurrency(5),
    ] {
        redis.run("FLUSHALL");
        let replicas = [
            Replica::new(patient(&redis.url()).await, limit.per_ip()),
            Replica::new(patient(&redis.url()).await, limit.per_ip()),
        ];
        let burst = replicas
            .iter()
            .cycle()
            .take(1000)
            .map(|replica| tokio::spawn(replica.app.get("/stream").start()));
        let responses = futures_util::future::try_join_all(burst).await.unwrap();
        assert_eq!(responses.iter().filter(|response| response.status() == 200).count(), 5, "{limit}");
    }
}

#[tokio::test]
async fn a_bucket_refills_on_the_servers_clock_whatever_a_replicas_says() {
    let redis = Redis::start(&[]);
    let policy = || Limit::token_bucket(1, SECOND / 2).burst(5).per_ip();
    // A replica's clock counts from when it was made, so these two disagree.
    let ahead = Replica::new(patient(&redis.url()).await, policy());
    sleep(SECOND).await;
    let behind = Replica::build(builder(patient(&redis.url()).await).clock(Clock::tokio()), policy());
    let start = Instant::now();
    assert_eq!(ahead.app.get("/").passes_of(5).await, 5);
    let mut passes = 0;
    for (step, replica) in (1..=26).zip([&ahead, &behind].into_iter().cycle()) {
        sleep_until(start + step * SECOND / 5).await;
        passes += replica.app.get("/").passes_of(1).await;
    }
    assert_eq!(passes, 10);
}

#[tokio::test]
async fn a_local_policy_and_another_prefix_share_nothing() {
    let redis = Redis::start(&[]);
    let store = patient(&redis.url()).await;
    let replicas = [
        Replica::new(store.clone(), per_minute(1)),
        Replica::new(store.clone().prefix("other"), per_minute(1)),
        Replica::new(store.clone(), per_minute(1).local()),
    ];
    for replica in replicas {
        assert_eq!(replica.app.get("/").times(2).await, [200, 429]);
    }
    assert_eq!(redis.keys().len(), 2);
    let error =
        builder(store.prefix("{app}").deadline(Duration::ZERO).lease(Duration::ZERO)).build().unwrap_err();
    assert_eq!(error.problems().len(), 3, "{error}");
}

/// These names and values are format version 2, which every later release must read.
#[tokio::test]
async fn keys_and_values_keep_their_format_and_hold_no_client_text() {
    let redis = Redis::start(&[]);
    let policy = per_minute(9)
        .and(Limit::sliding_window(9, MINUTE).per_ip())
        .and(Limit::token_bucket(9, 60 * MINUTE).per(Key::header("key")))
        .and(Limit::concurrency(9).for_everyone())
        .and(Policy::plan(|_| Limit::fixed_window(9, MINUTE).per(Key::value("user", 7))));
    let replica = Replica::new(patient(&redis.url()).await, policy);
    let _running = replica.app.get("/stream").header("key", "}{secret").start().await;
    assert_eq!(
        redis.keys(),
        [
            "ratelimit:v1:global:c0:{fffffffe000000000000000000000000}",
            "ratelimit:v2:global:p0t:{4bda25da11bd5f70c597f5af7cd02f3b}",
            "ratelimit:v2:global:t:{ad8ba7ef0b3b8912a666bcb5ee583f8f}",
            "ratelimit:v2:global:t:{ffffffffcb0071010000000000000000}",
        ]
    );

    // Seven of nine used, in each algorithm's format, by a release that may be long gone.
    let values = [
        (Limit::fixed_window(9, 60 * MINUTE), "',1,0,0,1024*2^19,439453,9,3.6e9,1,now,7,0,0,0,0,0,0,0"),
        (
            Limit::sliding_window(9, 60 * MINUTE),
            "dd',1,0,1,1024*2^19,439453,9,3.6e9,6e8,now,7,4,0,0,0,0,0,16,now-7e8,3",
        ),
        (Limit::token_bucket(9, 60 * MINUTE), "',1,0,2,1024*2^19+64,439453,9,4e8,1,now,6,3e8,0,0,0,0,0,0"),
    ];
    for (limit, value) in values {
        let value = format!("struct.pack('<BdBI4I4dddddddI4I4dI4I4{value})");
        let script = format!("local\tnow=redis.call('TIME')[1]*1e6;redis.call('SET',KEYS[1],{value})");
        redis.run(&format!("EVAL {script} 1 ratelimit:v2:global:t:{{ffffffffcb0071010000000000000000}}"));
        assert_eq!(
            Replica::new(patient(&redis.url()).await, limit.per_ip()).app.get("/").passes_of(9).await,
            2,
            "{limit}"
        );
    }
}

#[tokio::test]
async fn a_redeploy_with_other_numbers_or_another_algorithm_keeps_usage() {
    let redis = Redis::start(&[]);
    let hour = 60 * MINUTE;
    for limit in [
        Limit::token_bucket(1, hour),
        Limit::token_bucket(2, 2 * hour),
        Limit::sliding_window(3, hour),
        Limit::fixed_window(4, hour),
    ] {
        assert_eq!(
            Replica::new(patient(&redis.url()).await, limit.per_ip()).app.get("/").passes_of(5).await,
            1,
            "{limit}"
        );
    }
}

#[tokio::test]
async fn a_refused_clients_flood_barely_reaches_the_server_and_a_crowd_shares_its_calls() {
    let redis = Redis::start(&[]);
    let replica = Replica::new(patient(&redis.url()).await, per_minute(1));
    let start = Instant::now();
    assert_eq!(replica.app.get("/").passes_of(3000).await, 1);
    let (tenths, flood_calls) = (start.elapsed().as_millis() / 100, redis.script_calls());
    assert!(u128::from(flood_calls) <= 4 + 2 * tenths, "{flood_calls} calls in {tenths} tenths of a second");

    let crowd = (0..1000).map(|client| replica.app.get("/").from(&format!("2001:db8:{client}::1")).status());
    assert!(futures_util::future::join_all(crowd).await.iter().all(|status| *status == 200));
    assert!(redis.script_calls() - flood_calls < 100);
}

#[tokio::test]
async fn nor_does_a_flood_reach_it_on_a_route_with_a_policy_of_its_own() {
    for own in [1, 9] {
        let redis = Redis::start(&[]);
        let limiter = builder(patient(&redis.url()).await)
            .global(per_minute(1))
            .policy("p", per_minute(own))
            .build()
            .unwrap();
        let app = Router::new()
            .route("/", get(ok))
            .route_layer(limiter.policy_layer("p").unwrap())
            .layer(limiter.layer());
        let start = Instant::now();
        assert_eq!(app.get("/").passes_of(1000).await, 1);
        assert!(u128::from(redis.script_calls()) <= 6 + 3 * (start.elapsed().as_millis() / 100));
    }
}

#[tokio::test]
async fn nor_does_one_that_a_local_limit_refuses_whatever_keys_it_brings() {
    let redis = Redis::start(&[]);
    let by_key = || Limit::fixed_window(9, MINUTE).per(Key::header("key"));
    let limiter = builder(patient(&redis.url()).await)
        .global(per_minute(1).local().and(by_key()))
        .policy("p", by_key());
    let limiter = limiter.quota_headers(ratelimit_runtime::QuotaHeaders::IetfDraft10).build().unwrap();
    let app = Router::new()
        .route("/", get(ok))
        .route_layer(limiter.policy_layer("p").unwrap())
        .layer(limiter.layer());
    let start = Instant::now();
    for key in 0..5000 {
        assert_eq!(
            app.get("/").header("key", key.to_string()).status().await,
            if key == 0 { 200 } else { 429 }
        );
    }
    assert!(redis.script_calls() <= 5 + 10 * (start.elapsed().as_secs() + 2), "{}", redis.script_calls());
}

#[tokio::test]
async fn an_idle_store_makes_hardly_any_calls() {
    let redis = Redis::start(&[]);
    let replica = Replica::new(patient(&redis.url()).await, per_minute(1));
    assert_eq!(replica.app.get("/").status().await, 200);
    redis.run("CONFIG RESETSTAT");
    sleep(7 * SECOND).await;
    assert_eq!(redis.script_calls() + redis.statistic("eval", "calls"), 0);
    assert_eq!(redis.run("DBSIZE"), "1", "the receipt is gone");
}

#[tokio::test]
async fn a_key_that_holds_something_else_affects_only_its_client() {
    for (set, value) in [("SET", "hello"), ("SET", "0123456789"), ("RPUSH", "hello"), ("HSET", "a b")] {
        let (logs, redis) = (logs::capture_with_background(), Redis::start(&[]));
        let policy = || per_minute(2).and(Limit::concurrency(9).per_ip());
        let replicas = [
            Replica::new(patient(&redis.url()).await, policy()),
            Replica::new(patient(&redis.url()).await, policy()),
        ];
        let keys = [
            "v2:global:t:{ffffffffcb0071010000000000000000}",
            "v1:global:c0:{ffffffffcb0071020000000000000000}",
        ];
        for (key, client) in keys.iter().zip(["203.0.113.1", "203.0.113.2"]) {
            redis.run(&format!("{set} ratelimit:{key} {value}"));
            let neighbour = client.replace("113", "114");
            let (bad, ()) = tokio::join!(
                replicas[0].app.get("/").from(client).times(3),
                assert_shared(&replicas, &neighbour)
            );
            assert_eq!(bad, [200, 200, 429], "{set} {key}");
            assert_eq!(redis.run(&format!("PTTL ratelimit:{key}")), "-1", "it is left as it was");
        }
        assert!(!logs.containing(keys[0]).is_empty());
        assert_eq!(replicas.map(|replica| replica.seen.states()), [[true]; 2]);
    }
}

#[tokio::test]
async fn a_waiter_gets_a_permit_that_another_replica_releases() {
    let redis = Redis::start(&[]);
    let policy = || Limit::concurrency(1).queue(1).for_everyone();
    let [one, other] = [
        Replica::new(patient(&redis.url()).await, policy()),
        Replica::new(patient(&redis.url()).await, policy()),
    ];
    let running = one.app.get("/stream").start().await;
    let waiter = tokio::spawn(other.app.get("/").status());
    sleep(SECOND / 5).await;
    assert!(!waiter.is_finished());
    drop(running);
    assert_eq!(waiter.await.unwrap(), 200);
}

#[tokio::test]
async fn a_request_waits_for_permits_that_are_pending_on_another_replica() {
    let redis = Redis::start(&[]);
    let replica = async || {
        let policy = per_minute(2).count_if(|response| response.status() == 401);
        let limiter = builder(patient(&redis.url()).await).global(policy).build().unwrap();
        Router::new().route("/", get(async || sleep(SECOND / 10).await)).layer(limiter.layer())
    };
    let (one, other) = (replica().await, replica().await);
    assert_eq!(
        tokio::join!(one.get("/").at_once(5), other.get("/").at_once(5)),
        (vec![200; 5], vec![200; 5])
    );
    eventually("nothing is left", async || redis.keys().is_empty()).await;
}

#[tokio::test]
async fn a_request_that_is_dropped_while_redis_decides_spends_nothing() {
    let redis = Redis::start(&[]);
    let replica =
        Replica::new(patient(&redis.url()).await, per_minute(1).and(Limit::concurrency(1).per_ip()));
    assert!(futures_util::poll!(Box::pin(replica.app.get("/").start())).is_pending());
    eventually("it was decided and undone", async || redis.script_calls() >= 3 && redis.keys().is_empty())
        .await;
    assert_eq!(replica.app.get("/").times(2).await, [200, 429]);
}

/// Runs itself again, in another process, as the replica that holds the permit.
#[tokio::test]
async fn a_live_replica_keeps_its_permit_and_a_killed_ones_comes_back() {
    let replica = async |url: &str| {
        Replica::new(patient(url).await.lease(SECOND), Limit::concurrency(1).for_everyone())
    };
    if let Ok(url) = env::var("HOLD_A_PERMIT_IN") {
        let _running = replica(&url).await.app.get("/stream").start().await;
        return sleep(MINUTE).await;
    }
    let redis = Redis::start(&[]);
    let mut again = Command::new(env::current_exe().unwrap());
    again
        .arg("a_live_replica_keeps_its_permit")
        .env("HOLD_A_PERMIT_IN", redis.url())
        .stdout(std::process::Stdio::null());
    let mut holder = Process::spawn(&mut again);
    eventually("the permit is held", async || !redis.keys().is_empty()).await;

    let other = replica(&redis.url()).await;
    for _ in 0..30 {
        assert_eq!(other.app.get("/").status().await, 429);
        sleep(SECOND / 10).await;
    }
    holder.kill();
    sleep(SECOND * 11 / 10).await;
    assert_eq!(other.app.get("/").status().await, 200);
}
