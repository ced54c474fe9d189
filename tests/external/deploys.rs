//! Replicas whose limits differ, as in a rolling deploy, and usage that an earlier release stored.

use axum::Router;
use ratelimit_runtime::{Config, Key, Limit, Policy, redis::Commands};
use tokio::time::sleep;

use crate::{
    process::eventually,
    redis::{Redis, Replica, builder, patient},
    support::{ALGORITHMS, Client, DAY, SECOND, limits},
    upgrade_cases,
};

async fn replica(redis: &Redis, prefix: &str, algorithm: &str, numbers: &[&str]) -> Replica {
    Replica::of(builder(patient(&redis.url()).await.prefix(prefix)).config(limits(algorithm, numbers)))
}

#[tokio::test]
async fn a_limit_holds_while_only_some_replicas_have_another_before_it() {
    let redis = Redis::start(&[]);
    for algorithm in ALGORITHMS {
        let replicas = [
            replica(&redis, algorithm, algorithm, &["5/1d"]).await,
            replica(&redis, algorithm, algorithm, &["50/100ms", "5/1d"]).await,
        ];
        let mut passes = 0;
        for replica in replicas.iter().cycle().take(12) {
            passes += replica.app.get("/").passes_of(1).await;
            sleep(SECOND / 16).await;
        }
        assert_eq!(passes, 5, "{algorithm}");
    }
}

#[tokio::test]
async fn rules_that_take_turns_never_refuse_a_client_at_half_their_rate() {
    let redis = Redis::start(&[]);
    let pairs = ALGORITHMS
        .into_iter()
        .flat_map(|old| ALGORITHMS.map(|new| [(old, new, "6/600ms"), (old, new, "9/900ms")]));
    let runs = pairs.flatten().enumerate().map(async |(number, (old, new, numbers))| {
        let prefix = number.to_string();
        let replicas = [
            replica(&redis, &prefix, old, &["6/600ms"]).await,
            replica(&redis, &prefix, new, &[numbers]).await,
        ];
        for replica in replicas.iter().cycle().take(20) {
            assert_eq!(replica.app.get("/").status().await, 200, "{old}, and {new} {numbers}");
            sleep(SECOND / 5).await;
        }
    });
    futures_util::future::join_all(runs).await;
}

#[tokio::test]
async fn rules_that_take_turns_admit_no_more_than_each_would_alone() {
    let redis = Redis::start(&[]);
    for (old, new) in ALGORITHMS.into_iter().flat_map(|old| ALGORITHMS.map(|new| (old, new))) {
        let prefix = format!("{old}{new}");
        let replicas =
            [replica(&redis, &prefix, old, &["9/1d"]).await, replica(&redis, &prefix, new, &["9/1d"]).await];
        let mut passes = 0;
        for _ in 0..20 {
            passes +=
                replicas[0].app.get("/").passes_of(3).await + replicas[1].app.get("/").passes_of(1).await;
        }
        let shares_a_counter = (old == "token_bucket") == (new == "token_bucket");
        assert!((9..=if shares_a_counter { 9 } else { 18 }).contains(&passes), "{old} and {new}: {passes}");
    }
}

#[tokio::test]
async fn a_spent_day_is_handed_to_a_short_window_only_once() {
    let redis = Redis::start(&[]);
    let old = replica(&redis, "p", "token_bucket", &["9/1d"]).await;
    let new = replica(&redis, "p", "token_bucket", &["2/400ms"]).await;
    assert_eq!((old.app.get("/").passes_of(20).await, new.app.get("/").status().await), (9, 429));
    for _ in 0..3 {
        sleep(SECOND / 2).await;
        assert_eq!((old.app.get("/").status().await, new.app.get("/").status().await), (429, 200));
    }
}

#[tokio::test]
async fn a_record_stays_small_however_many_windows_it_has_had() {
    let redis = Redis::start(&[]);
    let plan = Policy::plan(|request| {
        Limit::fixed_window(9, DAY + SECOND * request.uri.query().unwrap().parse().unwrap()).per_ip()
    });
    let replica = Replica::new(patient(&redis.url()).await, plan);
    for number in 0..100 {
        replica.app.get(&format!("/?{number}")).await;
    }
    assert!(redis.run(&format!("STRLEN {}", redis.keys()[0])).parse::<u32>().unwrap() < 1000);
}

/// Writes the keys that release 0.1.0 left after seven requests to each policy, as if it had just done so.
fn restore_first_release(redis: &Redis) {
    let mut connection =
        ratelimit_runtime::redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    let (recorded_at, keys) = include_str!("../data/redis-v1.txt").split_once('\n').unwrap();
    let since = std::time::UNIX_EPOCH
        .elapsed()
        .unwrap()
        .as_secs_f64()
        .mul_add(1e6, -recorded_at.parse::<f64>().unwrap())
        .round();
    let bytes = |hex: &str| {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect::<Vec<_>>()
    };
    for line in keys.lines() {
        let [key, ttl, values @ ..] = &line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        for value in values {
            if let Some((lease, expiry)) = value.split_once('=') {
                let () = connection.zadd(key, bytes(lease), expiry.parse::<f64>().unwrap() + since).unwrap();
                continue;
            }
            let mut value = bytes(value);
            for field in value[3..].chunks_mut(8) {
                let number = f64::from_le_bytes((&*field).try_into().unwrap());
                field.copy_from_slice(&if number > 1e15 { number + since } else { number }.to_le_bytes());
            }
            let () = connection.set(key, value).unwrap();
        }
        let () = connection.pexpire(key, ttl.parse().unwrap()).unwrap();
    }
}

#[tokio::test]
async fn usage_that_the_first_release_stored_still_counts() {
    let redis = Redis::start(&[]);
    let app = upgrade_cases::app(builder(patient(&redis.url()).await), &upgrade_cases::policies());
    restore_first_release(&redis);
    for (name, _) in upgrade_cases::policies() {
        let responses =
            futures_util::future::join_all([(); 5].map(|()| upgrade_cases::request(&app, &name).start()))
                .await;
        assert_eq!(responses.iter().filter(|response| response.status() == 200).count(), 2, "{name}");
    }
}

#[tokio::test]
async fn it_counts_once_even_if_the_upgrade_also_changes_the_limits() {
    let key = || Key::header("key");
    let changes = [
        (Limit::fixed_window(50, SECOND).per(key()).and(Limit::token_bucket(10, DAY).per(key())), 3),
        (Limit::sliding_window(8, 2 * DAY).per(key()), 1),
    ];
    for (policy, left) in changes {
        let redis = Redis::start(&[]);
        restore_first_release(&redis);
        for name in ["fixed-header", "sliding-header", "bucket-header"] {
            let replica = async || {
                builder(patient(&redis.url()).await)
                    .policy(name, policy.clone())
                    .build()
                    .unwrap()
                    .handle(name)
                    .unwrap()
            };
            let remaining = async || replica().await.peek("secret").await.unwrap().unwrap().remaining;
            assert_eq!((remaining().await, remaining().await), (left, left), "{name}");
            replica().await.reset("secret").await.unwrap();
            assert_eq!(remaining().await, left + 7, "{name}");
        }
    }
}

#[tokio::test]
async fn what_a_local_limit_counted_reaches_the_other_replicas_once_it_is_shared() {
    let redis = Redis::start(&[]);
    let (limit, shared) =
        (Limit::sliding_window(5, DAY).per_ip(), || Config::from_toml("global.local = false").unwrap());
    let limiter = builder(patient(&redis.url()).await).global(limit.clone().local()).build().unwrap();
    let app = Router::new().layer(limiter.layer());
    for client in 0..200 {
        assert_eq!(app.get("/").from(&format!("192.0.2.{client}")).times(3).await, [404; 3]);
    }
    limiter.reload(shared()).unwrap();
    eventually("all are written", async || redis.keys().len() == 200).await;
    let other = Replica::new(patient(&redis.url()).await, limit.clone());
    assert_eq!(other.app.get("/").from("192.0.2.7").passes_of(5).await, 2);

    let plan = Policy::plan(move |_| limit.clone()).local();
    let error =
        builder(patient(&redis.url()).await).global(plan).build().unwrap().reload(shared()).unwrap_err();
    assert!(error.to_string().contains("cannot change `local` for a plan"), "{error}");
}
