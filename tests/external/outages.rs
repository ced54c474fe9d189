//! Serving while Redis fails, and sharing again afterwards.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use ratelimit_runtime::{Limit, OnOutage, RedisStore};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{Instant, sleep},
};

use crate::{
    process::eventually,
    redis::{Redis, Replica, assert_shared, patient},
    support::{Client, SECOND, logs, per_minute},
};

#[tokio::test]
async fn each_failure_mode_answers_as_it_says_whether_redis_goes_down_or_never_was_up() {
    let modes = [
        (OnOutage::LimitLocally, [200, 200, 429]),
        (OnOutage::Allow, [200; 3]),
        (OnOutage::Refuse, [503; 3]),
    ];
    for (mode, expected) in modes {
        let mut redis = Redis::start(&[]);
        let running = Replica::new(patient(&redis.url()).await.on_outage(mode), per_minute(2));
        redis.process.kill();
        let starting = Replica::new(patient(&redis.url()).await.on_outage(mode), per_minute(2));
        let replicas = [running, starting];
        for replica in &replicas {
            assert_eq!(replica.app.get("/").times(3).await, expected, "{mode:?}");
            assert_eq!(replica.app.get("/health").passes_of(10).await, 10);
            assert_eq!(replica.store_failures(), 3);
        }
        redis.restart();
        for replica in &replicas {
            replica.until_available(true).await;
        }
        assert_shared(&replicas, "203.0.113.9").await;
        assert_eq!(
            [replicas[0].states(), replicas[1].states()],
            [vec![true, false, true], vec![false, true]]
        );
    }
}

#[tokio::test]
async fn a_queue_goes_on_locally() {
    let mut redis = Redis::start(&[]);
    let replica =
        Replica::new(patient(&redis.url()).await, Limit::fixed_window(1, SECOND / 2).queue(3).per_ip());
    let waiters = tokio::spawn(replica.app.get("/").at_once(3));
    sleep(SECOND / 5).await;
    redis.process.kill();
    assert_eq!(waiters.await.unwrap(), [200; 3]);
}

#[tokio::test]
async fn an_outage_does_not_start_a_wait_anew() {
    let mut redis = Redis::start(&[]);
    let limit = Limit::concurrency(1).queue(2).max_wait(3 * SECOND);
    let replica = Replica::new(patient(&redis.url()).await, limit.per_ip());
    let _running = replica.app.get("/stream").start().await;
    let start = Instant::now();
    let waiters = [(); 2].map(|()| tokio::spawn(replica.app.get("/stream").start()));
    sleep(2 * SECOND).await;
    redis.process.kill();
    // One gets the local permit and keeps it. The other has a second left.
    let responses = futures_util::future::try_join_all(waiters).await.unwrap();
    assert_eq!(responses.iter().filter(|response| response.status() == 429).count(), 1);
    assert!((3 * SECOND..SECOND * 9 / 2).contains(&start.elapsed()), "{:?}", start.elapsed());
}

#[tokio::test]
async fn a_silent_server_holds_requests_up_for_one_deadline_and_gets_no_backlog() {
    let logs = logs::capture();
    let redis = Redis::start(&[]);
    let replica = Replica::new(RedisStore::connect(redis.url()).await.unwrap(), per_minute(100));
    assert_eq!(replica.app.get("/").status().await, 200);
    redis.process.signal("STOP");
    for client in 0..50 {
        let start = Instant::now();
        assert_eq!(replica.app.get("/").from(&format!("192.0.2.{client}")).status().await, 200);
        let waited = start.elapsed();
        assert!(
            waited < if client == 0 { SECOND } else { SECOND / 10 },
            "request {client} waited {waited:?}"
        );
    }
    sleep(2 * SECOND).await;
    redis.process.signal("CONT");
    replica.until_available(true).await;
    assert!(redis.keys().len() <= 2, "only the call that was under way may have run");
    assert!(logs.only("Redis is unavailable").contains("no answer in time"));
    logs.only("Redis is available");
}

#[tokio::test]
async fn sharing_resumes_after_the_server_refuses_writes() {
    let faults = [
        ("REPLICAOF 127.0.0.1 PORT", "REPLICAOF NO ONE"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
    ];
    for (fault, cure) in faults {
        let (redis, primary) = (Redis::start(&[]), Redis::start(&[]));
        let policy = || per_minute(2).and(Limit::concurrency(9).per_ip());
        let replicas = [
            Replica::new(patient(&redis.url()).await, policy()),
            Replica::new(patient(&redis.url()).await, policy()),
        ];
        redis.run(&fault.replace("PORT", &primary.port.to_string()));
        assert_eq!(replicas[0].app.get("/").times(3).await, [200, 200, 429], "{fault}");
        // The idle one finds out too, and neither mistakes a server that can still read for a sound one.
        replicas[1].until_available(false).await;
        sleep(SECOND).await;
        redis.run(cure);
        for replica in &replicas {
            replica.until_available(true).await;
            assert_eq!(replica.states(), [true, false, true], "{fault}");
        }
        assert_shared(&replicas, "203.0.113.9").await;
    }
}

#[tokio::test]
async fn a_password_that_is_refused_only_later_is_logged_once() {
    let logs = logs::capture();
    let redis = Redis::start(&[]);
    let _replica = Replica::new(patient(&redis.url()).await, per_minute(1));
    redis.run("CONFIG SET requirepass new");
    redis.run("--no-auth-warning -a new CLIENT KILL TYPE normal");
    eventually("it says so", async || !logs.containing("cannot be used").is_empty()).await;
    sleep(SECOND).await;
    assert!(logs.only("cannot be used").contains("password"));
}

#[test]
fn requests_are_limited_locally_if_the_runtime_that_connected_stops() {
    let redis = Redis::start(&[]);
    let [connecting, serving] =
        [0; 2].map(|_| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    let replica = Replica::new(connecting.block_on(RedisStore::connect(redis.url())).unwrap(), per_minute(1));
    assert_eq!(serving.block_on(replica.app.get("/").status()), 200);
    drop(connecting);
    assert_eq!(serving.block_on(replica.app.get("/").status()), 429);
    assert_eq!(replica.states(), [true, false]);
}

#[tokio::test]
async fn a_script_flush_goes_unnoticed() {
    let redis = Redis::start(&[]);
    let replica = Replica::new(patient(&redis.url()).await, per_minute(2));
    for status in [200, 200, 429] {
        redis.run("SCRIPT FLUSH");
        assert_eq!(replica.app.get("/").status().await, status);
    }
    assert_eq!(replica.states(), [true]);
}

#[tokio::test]
async fn a_held_permit_is_leased_again_after_a_restart() {
    let mut redis = Redis::start(&[]);
    let policy = || Limit::concurrency(1).for_everyone();
    let holder = Replica::new(patient(&redis.url()).await, policy());
    let running = holder.app.get("/stream").start().await;
    redis.restart();
    eventually("the lease is back", async || !redis.keys().is_empty()).await;
    assert_eq!(Replica::new(patient(&redis.url()).await, policy()).app.get("/").status().await, 429);
    drop(running);
    eventually("the lease is released", async || redis.keys().is_empty()).await;
}

/// Relays to `port`, and cuts the connection in place of the reply to each call that `cuts` picks.
async fn unreliable_relay(port: u16, cuts: impl Fn() -> bool + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (mut server, cuts) = (TcpStream::connect(("127.0.0.1", port)).await.unwrap(), cuts.clone());
            tokio::spawn(async move {
                let (mut request, mut reply, mut doomed) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
                loop {
                    tokio::select! {
                        Ok(length @ 1..) = client.read(&mut request) => {
                            doomed |= request[..length].windows(8).any(|bytes| bytes == b":global:") && cuts();
                            server.write_all(&request[..length]).await?;
                        }
                        Ok(length @ 1..) = server.read(&mut reply) => {
                            if doomed {
                                return std::io::Result::Ok(());
                            }
                            client.write_all(&reply[..length]).await?;
                        }
                        else => return Ok(()),
                    }
                }
            });
        }
    });
    url
}

#[tokio::test]
async fn a_call_whose_reply_is_lost_is_not_sent_again() {
    let redis = Redis::start(&[]);
    let direct = Replica::new(patient(&redis.url()).await, per_minute(5));
    assert_eq!(direct.app.get("/").from("203.0.113.9").status().await, 200, "which loads the script");
    let calls = Arc::new(AtomicU32::new(0));
    let relay = unreliable_relay(redis.port, move || calls.fetch_add(1, SeqCst) == 0).await;
    let replica = Replica::new(patient(&relay).await, per_minute(5));
    assert_eq!(replica.app.get("/").status().await, 200);
    replica.until_available(true).await;
    assert_eq!(replica.states(), [true, false, true]);
    assert_eq!(direct.app.get("/").passes_of(9).await, 4);
}

#[tokio::test]
async fn every_key_expires_however_connections_are_cut() {
    let redis = Redis::start(&[]);
    let random = Arc::new(std::sync::Mutex::new(fastrand::Rng::with_seed(5)));
    let relay = unreliable_relay(redis.port, move || random.lock().unwrap().u8(..5) == 0).await;
    let window = 2 * SECOND;
    let policy = (Limit::fixed_window(2, window).per_ip().and(Limit::sliding_window(2, window).per_ip()))
        .and(Limit::token_bucket(2, window).per_ip())
        .and(Limit::concurrency(2).per_ip());
    let replica = Replica::new(patient(&relay).await.lease(window), policy);
    let times_to_live = "EVAL local\tt={};for\ti,k\tin\tipairs(redis.call('KEYS','*'))\tdo\tt[i]=redis.call('PTTL',k)\tend;return\tt 0";
    let mut seen = 0;
    for group in 0..20 {
        replica.until_available(true).await;
        let crowd =
            (0..50).map(|client| replica.app.get("/").from(&format!("192.0.{group}.{client}")).status());
        assert!(futures_util::future::join_all(crowd).await.iter().all(|status| *status == 200));
        for ttl in redis.run(times_to_live).lines().map(|ttl| ttl.parse::<i64>().unwrap()) {
            assert!(ttl != -1 && ttl <= 2002, "{ttl}");
            seen += 1;
        }
    }
    assert!(seen > 1000 && replica.states().len() > 2);
    sleep(window + Duration::from_millis(100)).await;
    assert_eq!(redis.keys(), [""; 0]);
}
