//! Calendar quotas that replicas share, whatever their own clocks say.

use std::time::{Duration, SystemTime};

use ratelimit_runtime::{Clock, Limit, Period, QuotaHeaders};
use tokio::time::sleep;

use crate::{
    process::eventually,
    redis::{Redis, Replica, builder, patient},
    support::{Client, SECOND},
};

#[tokio::test]
async fn replicas_whose_clocks_differ_begin_a_period_together() {
    // Permits are taken ahead under the larger.
    let runs = [4, 300].map(async |count| {
        let (redis, now) = (Redis::start(&[]), SystemTime::now());
        let reset = now.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs() + 8;
        let boundary = SystemTime::UNIX_EPOCH + Duration::from_secs(reset);
        let mut replicas = Vec::new();
        for own_time in [now - 20 * SECOND, now + 20 * SECOND] {
            let builder = builder(patient(&redis.url()).await).clock(Clock::tokio_at(own_time));
            let policy = Limit::calendar(count, Period::Month).starting_at(boundary).per_ip();
            replicas.push(Replica::build(builder.quota_headers(QuotaHeaders::XRateLimit), policy));
        }
        let spend_all = async || {
            let mut passes = 0;
            for replica in replicas.iter().cycle().take(4) {
                passes += replica.app.get("/").passes_of(usize::try_from(count).unwrap() / 4 + 1).await;
            }
            assert_eq!(passes as u64, count);
        };
        spend_all().await;
        let mut wait = 0;
        for replica in &replicas {
            let answer = replica.app.get("/").await;
            assert_eq!(answer.header("x-ratelimit-reset"), Some(&*reset.to_string()));
            wait = answer.retry_after().unwrap();
        }
        assert!((1..=8).contains(&wait));
        sleep(Duration::from_secs(wait)).await;
        spend_all().await;
        assert!(replicas[0].app.get("/").await.retry_after() > Some(27 * 86_400));
    });
    futures_util::future::join_all(runs).await;
}

#[tokio::test]
async fn a_report_has_no_permits_that_were_only_taken_ahead_and_is_never_a_guess() {
    let mut redis = Redis::start(&[]);
    let (policy, url) = (Limit::calendar(1_000_000, Period::Year).for_everyone(), redis.url());
    let handle = async || {
        builder(patient(&url).await).global(policy.clone()).build().unwrap().handle("global").unwrap()
    };
    let (busy, reader) = (handle().await, handle().await);
    for sent in 1..=300 {
        drop(busy.acquire("").await.unwrap());
        assert!(reader.usage("").await.unwrap()[0].used <= sent);
    }
    eventually("all are reported", async || reader.usage("").await.unwrap()[0].used == 300).await;
    redis.process.kill();
    assert_eq!(reader.usage("").await.unwrap_err().status(), 503);
}
