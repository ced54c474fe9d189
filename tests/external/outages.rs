//! Serving while Redis fails, and sharing again afterwards.

use ratelimit_runtime::{Key, Limit, OnOutage, RedisStore};
use tokio::time::{Instant, sleep};

use crate::{
    process::eventually,
    redis::{Redis, Replica, assert_shared, patient},
    relay::Relay,
    support::{Client, HOUR, SECOND, logs, per_minute, timed},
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
            assert_eq!(replica.seen.store_failures(), 3);
        }
        redis.restart();
        for replica in &replicas {
            replica.until_available(true).await;
        }
        assert_shared(&replicas, "203.0.113.9").await;
        assert_eq!(
            [replicas[0].seen.states(), replicas[1].seen.states()],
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
    let running = replica.app.get("/stream").start().await;
    let start = Instant::now();
    let waiters = [(); 2].map(|()| tokio::spawn(replica.app.get("/stream").start()));
    sleep(2 * SECOND).await;
    redis.process.kill();
    drop(running);
    // One gets the permit and keeps it. The other has a second left.
    let responses = futures_util::future::try_join_all(waiters).await.unwrap();
    assert_eq!(responses.iter().filter(|response| response.status() == 429).count(), 1);
    assert!((3 * SECOND..SECOND * 9 / 2).contains(&start.elapsed()), "{:?}", start.elapsed());
}

#[tokio::test]
async fn a_silent_server_holds_requests_up_for_a_few_deadlines_and_hears_of_them_afterwards() {
    let logs = logs::capture_with_background();
    let redis = Redis::start(&[]);
    let replica = Replica::new(RedisStore::connect(redis.url()).await.unwrap(), per_minute(100));
    assert_eq!(replica.app.get("/").status().await, 200);
    redis.process.signal("STOP");
    for client in 0..50 {
        let start = Instant::now();
        assert_eq!(replica.app.get("/").from(&format!("192.0.2.{client}")).status().await, 200);
        let waited = start.elapsed();
        assert!(waited < if client < 6 { SECOND } else { SECOND / 10 }, "request {client} waited {waited:?}");
    }
    sleep(2 * SECOND).await;
    redis.process.signal("CONT");
    replica.until_available(true).await;
    eventually("each is written back", async || redis.keys().len() == 51).await;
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
            assert_eq!(replica.seen.states(), [true, false, true], "{fault}");
        }
        assert_shared(&replicas, "203.0.113.9").await;
    }
}

#[tokio::test]
async fn a_password_that_is_refused_only_later_is_logged_once() {
    let logs = logs::capture_with_background();
    let redis = Redis::start(&[]);
    let _replica = Replica::new(patient(&redis.url()).await, per_minute(1));
    redis.run("CONFIG SET requirepass new");
    redis.run("--no-auth-warning -a new CLIENT KILL TYPE normal");
    eventually("it says so", async || !logs.containing("cannot be used").is_empty()).await;
    sleep(SECOND).await;
    assert!(logs.only("cannot be used").contains("password"));
}

#[test]
fn limits_are_shared_whether_the_runtime_that_connected_idles_or_stops() {
    let redis = Redis::start(&[]);
    let [connecting, serving] =
        [0; 2].map(|_| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    let replicas = [0; 2].map(|_| Replica::new(connecting.block_on(patient(&redis.url())), per_minute(2)));
    serving.block_on(assert_shared(&replicas, "203.0.113.1"));
    drop(connecting);
    serving.block_on(assert_shared(&replicas, "203.0.113.2"));
    assert_eq!(replicas.map(|replica| replica.seen.states()), [[true]; 2]);
}

#[test]
fn permits_go_back_before_a_process_can_end() {
    let redis = Redis::start(&[]);
    let relay = Relay::to(redis.port, 0);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async {
        let replica = Replica::new(patient(&relay.url()).await, Limit::concurrency(4).for_everyone());
        for _ in 0..4 {
            let running = replica.app.get("/stream").start().await;
            tokio::spawn(async move {
                sleep(HOUR).await;
                drop(running);
            });
        }
    });
    assert_eq!(redis.keys().len(), 1);
    relay.delay_next_request(SECOND / 5);
    drop(runtime);
    relay.cut();
    assert_eq!(redis.keys(), [""; 0]);
}

#[tokio::test]
async fn an_outage_goes_on_from_what_was_known_and_is_written_back_once() {
    for limit in timed(10, HOUR) {
        let redis = Redis::start(&[]);
        let (relay, policy) = (Relay::to(redis.port, 0), || limit.per_ip().count_if(|it| it.status() == 401));
        let replica = Replica::new(patient(&relay.url()).await, policy());
        let direct = Replica::new(patient(&redis.url()).await, policy());
        assert_eq!(direct.app.get("/401/0").times(3).await, [401; 3]);
        let in_flight = tokio::spawn(replica.app.get("/200/300").status());
        sleep(SECOND / 10).await;

        relay.switch_to(crate::process::free_port());
        assert_eq!(replica.app.get("/200/0").passes_of(20).await, 20);
        assert_eq!(in_flight.await.unwrap(), 200);
        assert_eq!(replica.app.get("/401/0").times(4).await, [401; 4]);
        assert_eq!(replica.app.get("/401/0").from("192.0.2.1").times(11).await[9..], [401, 429]);
        relay.switch_to(redis.port);
        replica.until_available(true).await;

        eventually("it is written back", async || {
            redis.keys().len() == 2 && !redis.keys().concat().contains("pending")
        })
        .await;
        assert_eq!(direct.app.get("/401/0").times(4).await, [401, 401, 401, 429], "{limit}");
        assert_eq!(direct.app.get("/401/0").from("192.0.2.1").status().await, 429, "{limit}");
    }
}

#[tokio::test]
async fn what_passed_long_ago_in_an_outage_is_not_charged_at_its_end() {
    for limit in timed(4, SECOND / 2) {
        let redis = Redis::start(&[]);
        let relay = Relay::to(crate::process::free_port(), 0);
        let replica = Replica::new(patient(&relay.url()).await, limit.per_ip());
        assert_eq!(replica.app.get("/").passes_of(4).await, 4);
        sleep(SECOND * 3 / 5).await;
        relay.switch_to(redis.port);
        replica.until_available(true).await;
        assert_eq!(replica.app.get("/").passes_of(4).await, 4, "{limit}");
    }
}

#[tokio::test]
async fn nor_is_what_was_settled_long_ago_and_a_reset_that_fails_changes_nothing() {
    for limit in timed(100, SECOND) {
        let redis = Redis::start(&[]);
        let relay = Relay::to(redis.port, 0);
        let limiter = crate::redis::builder(patient(&relay.url()).await)
            .policy("p", limit.per(Key::manual()))
            .build()
            .unwrap();
        let handle = limiter.handle("p").unwrap();
        let reservation = handle.acquire("ada").await.unwrap();
        relay.switch_to(crate::process::free_port());
        reservation.settle(100);
        assert!(
            handle.reset("ada").await.is_err() && handle.acquire_with_cost("ada", 50).await.is_err(),
            "{limit}"
        );
        sleep(SECOND * 21 / 10).await;
        relay.switch_to(redis.port);
        eventually("it is back", async || handle.reset("bob").await.is_ok()).await;
        assert_eq!(handle.peek("ada").await.unwrap().unwrap().remaining, 100, "{limit}");
    }
}

#[tokio::test]
async fn a_flood_of_keys_in_an_outage_frees_no_client() {
    let relay = Relay::to(crate::process::free_port(), 0);
    let replica = Replica::new(patient(&relay.url()).await, Limit::fixed_window(5, HOUR).per_ip());
    assert_eq!(replica.app.get("/").passes_of(9).await, 5);
    for client in 0..200_000 {
        let address = std::net::Ipv4Addr::from_bits(0x0a00_0000 + client).to_string();
        assert_eq!(replica.app.get("/").from(&address).start().await.status(), 200);
    }
    assert_eq!(replica.app.get("/").status().await, 429);
}

#[tokio::test]
async fn a_script_flush_goes_unnoticed() {
    let redis = Redis::start(&[]);
    let replica = Replica::new(patient(&redis.url()).await, per_minute(2));
    for status in [200, 200, 429] {
        redis.run("SCRIPT FLUSH");
        assert_eq!(replica.app.get("/").status().await, status);
    }
    assert_eq!(replica.seen.states(), [true]);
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

#[tokio::test]
async fn a_call_whose_reply_is_lost_counts_once_and_is_no_outage() {
    let redis = Redis::start(&[]);
    let relay = Relay::to(redis.port, 0);
    let replica = Replica::new(patient(&relay.url()).await, per_minute(5));
    relay.lose_next_reply();
    assert_eq!(replica.app.get("/").status().await, 200);
    assert_eq!((replica.seen.states(), replica.seen.store_failures()), (vec![true], 0));
    assert_eq!(Replica::new(patient(&redis.url()).await, per_minute(5)).app.get("/").passes_of(9).await, 4);
}

#[tokio::test]
async fn a_call_that_arrives_after_it_was_sent_again_does_nothing() {
    let redis = Redis::start(&[]);
    let relay = Relay::to(redis.port, 0);
    let replica = Replica::new(RedisStore::connect(relay.url()).await.unwrap(), per_minute(5));
    relay.delay_next_request(2 * SECOND);
    assert_eq!(replica.app.get("/").status().await, 200);
    sleep(SECOND * 5 / 2).await;
    assert_eq!(replica.seen.states(), [true, false, true]);
    assert_eq!(Replica::new(patient(&redis.url()).await, per_minute(5)).app.get("/").passes_of(9).await, 4);
}

#[tokio::test]
async fn every_key_expires_however_connections_are_cut() {
    let redis = Redis::start(&[]);
    let relay = Relay::to(redis.port, 0);
    let window = 2 * SECOND;
    let policy = (Limit::fixed_window(2, window).per_ip().and(Limit::sliding_window(2, window).per_ip()))
        .and(Limit::token_bucket(2, window).per_ip())
        .and(Limit::concurrency(2).per_ip());
    let replica = Replica::new(patient(&relay.url()).await.lease(window), policy);
    let times_to_live = "EVAL local\tt={};for\ti,k\tin\tipairs(redis.call('KEYS','*:global:*'))\tdo\tt[i]=redis.call('PTTL',k)\tend;return\tt 0";
    let mut seen = 0;
    for group in 0..20 {
        replica.until_available(true).await;
        relay.lose_next_reply();
        let crowd =
            (0..50).map(|client| replica.app.get("/").from(&format!("192.0.{group}.{client}")).status());
        assert!(futures_util::future::join_all(crowd).await.iter().all(|status| *status == 200));
        for ttl in redis.run(times_to_live).lines().map(|ttl| ttl.parse::<i64>().unwrap()) {
            assert!(ttl != -1 && ttl <= 2002, "{ttl}");
            seen += 1;
        }
    }
    assert!(seen > 1000);
    sleep(window + SECOND / 10).await;
    assert_eq!(redis.keys(), [""; 0]);
    assert!(!redis.run(&times_to_live.replace(":global:", "")).lines().any(|ttl| ttl == "-1"));
}
