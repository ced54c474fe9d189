//! Memory stays bounded, and comes back, with nothing for the user to run.

mod support;

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use allocation_counter::measure;
use axum::{Router, routing::get};
use futures_util::{FutureExt, future::join_all, poll};
use ratelimit_runtime::{Clock, Config, Key, KeyedLimiter, Limit, enable_rate_limiting};
use support::{Client, MINUTE, SECOND, ok, per_minute};
use tokio::{runtime::Runtime, time::sleep};

const CAP: usize = 10_000;

fn paused() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn timed(count: u64) -> [Limit; 3] {
    [
        Limit::fixed_window(count, MINUTE),
        Limit::sliding_window(count, MINUTE),
        Limit::token_bucket(count, MINUTE),
    ]
}

fn capped(limit: Limit) -> KeyedLimiter<usize> {
    KeyedLimiter::with_clock(limit.max_keys(CAP as u64), Clock::tokio()).unwrap()
}

async fn flood(limiter: &KeyedLimiter<usize>, keys: std::ops::Range<usize>) {
    for key in keys {
        assert!(limiter.try_acquire(&key).is_ok(), "a new client is never locked out");
        assert!(limiter.tracked_keys() <= CAP);
        if key % 1000 == 0 {
            sleep(Duration::from_millis(1)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_frees_no_client_that_is_refused_or_came_before_it() {
    for limit in timed(1) {
        let limiter = capped(limit);
        let (early, late) = (0..100, 100..2000);
        assert!(early.clone().all(|key| limiter.try_acquire(&key).is_ok()));
        flood(&limiter, 10_000..30_000).await;
        assert!(
            late.clone().all(|key| limiter.try_acquire(&key).is_ok() && limiter.try_acquire(&key).is_err())
        );
        flood(&limiter, 30_000..110_000).await;
        assert!(early.chain(late).all(|key| limiter.try_acquire(&key).is_err()), "{limit}");
        assert_eq!(limiter.tracked_keys(), CAP);
        sleep(MINUTE + 2 * SECOND).await;
        assert_eq!(limiter.tracked_keys(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_displaces_light_users_before_heavy_ones() {
    let limiter = capped(Limit::fixed_window(10, MINUTE));
    flood(&limiter, 10_000..30_000).await;
    assert!((0..500).all(|key| limiter.try_acquire_many(&key, 2).is_ok()));
    flood(&limiter, 30_000..80_000).await;
    assert!((0..500).all(|key| limiter.peek(&key).remaining == 8));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_evicted_below_the_cap() {
    let limiter = capped(Limit::fixed_window(1, MINUTE));
    flood(&limiter, 0..CAP).await;
    assert!((0..CAP).all(|key| limiter.peek(&key).remaining == 0));
}

#[tokio::test(start_paused = true)]
async fn a_key_with_permits_or_waiters_is_never_dropped() {
    let limiter = capped(Limit::concurrency(1));
    let held: Vec<_> = (0..CAP + 50).map(|key| limiter.try_acquire(&key).unwrap()).collect();
    assert!((20_000..60_000).all(|key| limiter.try_acquire(&key).is_ok()));
    sleep(MINUTE).await;
    assert_eq!(limiter.tracked_keys(), CAP + 50);
    assert!((0..CAP + 50).all(|key| limiter.try_acquire(&key).is_err()));
    drop(held);
    sleep(MINUTE).await;
    assert_eq!(limiter.tracked_keys(), 0);

    let limiter =
        KeyedLimiter::with_clock(Limit::fixed_window(1, 30 * SECOND).queue(1).max_keys(1), Clock::tokio())
            .unwrap();
    _ = limiter.try_acquire(&0).unwrap();
    let mut waiter = Box::pin(limiter.acquire(&0));
    assert!(poll!(&mut waiter).is_pending());
    assert!((1..100).all(|key| limiter.try_acquire(&key).is_ok()));
    assert!(waiter.await.is_ok() && limiter.try_acquire(&0).is_err());
}

#[test]
fn idle_keys_give_their_memory_back_even_beside_busy_ones() {
    for limit in timed(5000) {
        let runtime = paused();
        let mut kept = None;
        let used = measure(|| {
            runtime.block_on(async {
                let limiter = KeyedLimiter::with_clock(limit, Clock::tokio()).unwrap();
                // So much use that no window's key packs into a word.
                assert!((0..100_000).all(|key| limiter.try_acquire_many(&key, 4500).is_ok()));
                for _ in 0..5 {
                    (99_500..100_000).for_each(|key| drop(limiter.try_acquire_many(&key, 4500)));
                    sleep(MINUTE / 2).await;
                }
                kept = Some(limiter);
            });
        });
        assert!(used.bytes_max > 1_500_000 && used.bytes_current < 400_000, "{limit}: {used:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn idle_concurrency_keys_make_room_long_before_the_cap() {
    let limiter = KeyedLimiter::with_clock(Limit::concurrency(1), Clock::tokio()).unwrap();
    let held: Vec<_> = (0..20_000).map(|key| limiter.try_acquire(&key).unwrap()).collect();
    assert!((20_000..200_000).all(|key| limiter.try_acquire(&key).is_ok()));
    assert!(limiter.tracked_keys() < 25_000);
    assert!((0..20_000).all(|key| limiter.try_acquire(&key).is_err()));
    drop(held);
    sleep(MINUTE).await;
    assert_eq!(limiter.tracked_keys(), 0);
}

/// The system's clock cannot be paused, so this waits for the real sweep.
#[test]
fn idle_keys_go_away_in_a_program_with_no_runtime() {
    let limiter = KeyedLimiter::new(Limit::fixed_window(1, Duration::from_millis(1))).unwrap();
    for _ in 0..2 {
        _ = limiter.try_acquire(&0).unwrap();
        let mut patience = 0..1000;
        while limiter.tracked_keys() > 0 {
            assert!(patience.next().is_some());
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

#[test]
fn an_ordinary_key_takes_one_word_beside_itself() {
    for limit in timed(6_000_000) {
        let runtime = paused();
        let _clock = runtime.enter();
        let limiter = KeyedLimiter::with_clock(limit, Clock::tokio()).unwrap();
        runtime.block_on(tokio::time::advance(MINUTE * 60 * 24 * 600 + Duration::from_micros(1)));
        let used = measure(|| assert!((0..200_000_u64).all(|key| limiter.try_acquire(&(key / 2)).is_ok())));
        assert!(used.bytes_current < 100_000 * 25, "{limit}: {used:?}");
    }
}

#[test]
fn a_sliding_window_grows_with_its_segments_and_not_its_requests() {
    let runtime = paused();
    let _clock = runtime.enter();
    let limiter = KeyedLimiter::with_clock(Limit::sliding_window(10_000, MINUTE), Clock::tokio()).unwrap();
    let requests = async |count| {
        for _ in 0..count {
            _ = limiter.try_acquire(&0).unwrap();
            tokio::time::advance(SECOND / 10).await;
        }
    };
    runtime.block_on(requests(700));
    assert_eq!(measure(|| runtime.block_on(requests(2000))).bytes_current, 0);
}

#[test]
fn a_known_key_allocates_nothing() {
    let runtime = paused();
    let _clock = runtime.enter();
    for limit in timed(100).into_iter().chain([Limit::concurrency(100)]) {
        let limiter = KeyedLimiter::<String>::with_clock(limit, Clock::tokio()).unwrap();
        let _held = limiter.try_acquire("key");
        let used = measure(|| (0..200).for_each(|_| drop(limiter.try_acquire("key"))));
        assert_eq!(used.count_total, 0, "{limit}");
    }
}

#[test]
fn a_long_key_takes_no_more_memory_than_a_short_one() {
    let [short, long] = [1, 8000].map(|length| {
        let runtime = paused();
        let _clock = runtime.enter();
        let limit = Limit::fixed_window(1, MINUTE).max_keys(1000).per(Key::header("key"));
        let limiter = builder!().global(limit).policy("p", per_minute(1)).build().unwrap();
        let app = Router::new().route("/", get(ok)).layer(limiter.layer());
        let send = |key| {
            assert_eq!(runtime.block_on(app.get("/").header("key", format!("{key:length$}")).status()), 200);
        };
        measure(|| (0..5000).for_each(send)).bytes_current
    });
    assert!(short < 100_000 && long < 100_000, "{short} and {long} bytes");
}

#[test]
fn an_admitted_request_allocates_once_for_the_layer_and_once_for_an_attribute() {
    #[enable_rate_limiting("p")]
    async fn limited() -> &'static str {
        "ok"
    }

    let runtime = paused();
    let _clock = runtime.enter();
    let allocations = |app: Router| {
        let send = || {
            let call = app.get("/").start();
            measure(|| assert_eq!(call.now_or_never().unwrap().status(), 200)).count_total
        };
        (send(), send()).1
    };
    let limiter = builder!().global(per_minute(9)).policy("p", per_minute(9)).build().unwrap();
    // axum allocates for a handler's service unless both it and its state have no size.
    let empty = allocations(
        Router::new().route("/", get(ok)).layer(tower::layer::util::Identity::new()).with_state(1),
    );
    assert_eq!(
        allocations(Router::new().route("/", get(ok)).layer(limiter.layer()).with_state(1)),
        empty + 1
    );
    assert_eq!(
        allocations(Router::new().route("/", get(limited)).layer(limiter.layer()).with_state(1)),
        empty + 2
    );
}

#[test]
fn a_limit_whose_cap_was_raised_grows_in_small_steps_and_keeps_its_keys() {
    let runtime = paused();
    let _clock = runtime.enter();
    let limiter = builder!()
        .policy("p", per_minute(1))
        .policy("q", Limit::fixed_window(1, MINUTE).max_keys(100).per(Key::manual()));
    let limiter = limiter.build().unwrap();
    let handle = limiter.handle("q").unwrap();
    let passes = |key: u32| handle.acquire(&key.to_string()).now_or_never().unwrap().is_ok();
    assert!((0..100).all(passes));
    limiter.reload(Config::from_toml("policies.q.max_keys = 1_000_000").unwrap()).unwrap();
    let largest_step = (100..100_000).map(|key| measure(|| assert!(passes(key))).bytes_max).max();
    assert!(largest_step < Some(100_000), "{largest_step:?}");
    assert!(!(0..100_000).any(passes));
}

#[tokio::test(start_paused = true)]
async fn permits_and_waiters_outlast_a_raised_cap() {
    let one = Limit::concurrency(1).queue(1).max_keys(10).per(Key::header("key"));
    let limiter = builder!().policy("p", one).build().unwrap();
    let handle = limiter.handle("p").unwrap();
    let keys = || (0..10).map(|key| key.to_string());
    let held = join_all(keys().map(async |key| handle.acquire(&key).await.unwrap())).await;
    let mut waiters = Box::pin(join_all(keys().map(async |key| handle.acquire(&key).await.is_ok())));
    assert!(poll!(&mut waiters).is_pending());
    for cap in [10_000, 10_000_000] {
        limiter.reload(Config::from_toml(&format!("policies.p.max_keys = {cap}")).unwrap()).unwrap();
        for key in keys() {
            assert!(handle.acquire(&key).await.is_err(), "its permit is held, and its queue full");
        }
    }
    drop(held);
    assert_eq!(waiters.await, [true; 10]);
    assert_eq!(handle.peek("0").await.unwrap().unwrap().remaining, 1);
}

#[test]
fn a_key_whose_permits_were_pending_goes_back_into_a_word() {
    let runtime = paused();
    let _clock = runtime.enter();
    let limiter = builder!().policy("p", per_minute(9).count_if(|_| true)).build().unwrap();
    let handle = limiter.handle("p").unwrap();
    let used = measure(|| {
        runtime.block_on(async {
            for client in 0..100_000 {
                _ = handle.acquire(IpAddr::from(Ipv4Addr::from_bits(client))).await.unwrap();
            }
            sleep(2 * SECOND).await;
        });
    });
    assert!(used.bytes_current < 100_000 * 30, "{used:?}");
}
