//! Thread schedules of the queue, the table and the admission loop, chosen by shuttle. Needs `--cfg shuttle`.
//!
//! A waiter that is never woken shows as a deadlock.
#![cfg(shuttle)]

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Waker},
    time::Duration,
};

use ratelimit_runtime::{
    Clock, Config, Key, KeyedLimiter, Limit, Policy, PolicyHandle, QueueOrder, RateLimiter, Reason,
    Rejection, Reservation,
};
use shuttle::{future::block_on, thread};

type Limiter = KeyedLimiter<u8>;
type Work<T> = Box<dyn FnOnce(&Limiter) -> T + Send>;

const HOUR: Duration = Duration::from_secs(3600);

/// Runs `scenario` under every schedule, up to a number that keeps the test quick.
fn explore(limit: Limit, scenario: fn(&Limiter)) {
    schedule(move || scenario(&KeyedLimiter::with_clock(limit, Clock::tokio()).unwrap()));
}

fn schedule(run: impl Fn() + Clone + Send + Sync + 'static) {
    shuttle::check_dfs(run.clone(), Some(10_000));
    shuttle::check_random_with_seed(run, 1, 3000);
}

fn at_once<T: Send + 'static, const N: usize>(limiter: &Limiter, work: [Work<T>; N]) -> [T; N] {
    let spawn = |work: Work<T>| {
        let limiter = limiter.clone();
        thread::spawn(move || work(&limiter))
    };
    work.map(spawn).map(|thread| thread.join().unwrap())
}

fn wait_and_leave(limiter: &Limiter, permits: u64) {
    let _ = pin!(limiter.acquire_many(&0, permits)).poll(&mut Context::from_waker(Waker::noop()));
}

#[test]
fn a_cancel_that_races_a_release_loses_no_permit_and_strands_no_waiter() {
    for order in [QueueOrder::OldestFirst, QueueOrder::NewestFirst] {
        explore(Limit::concurrency(2).queue(3).queue_order(order), |limiter| {
            let held = limiter.try_acquire_many(&0, 2).unwrap();
            let release: Work<()> = Box::new(|_| drop(held));
            let cancel: Work<()> = Box::new(|limiter| wait_and_leave(limiter, 2));
            let wait: Work<()> = Box::new(|limiter| drop(block_on(limiter.acquire(&0)).unwrap()));
            at_once(limiter, [release, cancel, wait]);
            assert_eq!(limiter.peek(&0).remaining, 2);
        });
    }
}

#[test]
fn waiters_that_displace_each_other_never_hold_more_than_the_limit() {
    explore(Limit::concurrency(1).queue(1).queue_order(QueueOrder::NewestFirst), |limiter| {
        let holders = Arc::new(AtomicU64::new(0));
        let contend = |holders: Arc<AtomicU64>| -> Work<_> {
            Box::new(move |limiter| {
                let _permit = block_on(limiter.acquire(&0)).map_err(|refusal| refusal.reason())?;
                assert_eq!(holders.fetch_add(1, SeqCst), 0);
                thread::yield_now();
                Ok::<_, Reason>(holders.fetch_sub(1, SeqCst))
            })
        };
        let outcomes = at_once(limiter, [0; 3].map(|_| contend(holders.clone())));
        assert!(outcomes.iter().filter(|outcome| outcome.is_ok()).count() >= 2, "{outcomes:?}");
        assert_eq!(limiter.peek(&0).remaining, 1);
    });
}

#[test]
fn evictions_at_the_cap_never_take_a_key_that_is_in_use() {
    explore(Limit::concurrency(1).queue(1).max_keys(1), |limiter| {
        let hold = || -> Work<()> {
            Box::new(|limiter| {
                let _permit = block_on(limiter.acquire(&0)).unwrap();
                assert!(limiter.try_acquire(&0).is_err());
            })
        };
        let flood: Work<()> =
            Box::new(|limiter| (1..3).for_each(|key| drop(limiter.try_acquire(&key).unwrap())));
        at_once(limiter, [hold(), hold(), flood]);
        assert!((0..3).all(|key| limiter.peek(&key).remaining == 1));
    });
}

/// The second grant no longer packs, so it is decided again in a cell.
#[test]
fn a_key_that_is_new_or_moves_to_a_cell_is_counted_exactly() {
    for limit in [
        Limit::fixed_window(9000, HOUR),
        Limit::sliding_window(9000, HOUR),
        Limit::token_bucket(1, HOUR).burst(9000),
    ] {
        explore(limit, |limiter| {
            let spend = |_| -> Work<bool> { Box::new(|limiter| limiter.try_acquire_many(&0, 3000).is_ok()) };
            assert_eq!(at_once(limiter, [0; 4].map(spend)).iter().filter(|granted| **granted).count(), 3);
        });
    }
}

fn limiter(policy: Policy) -> (RateLimiter, PolicyHandle) {
    let limiter = RateLimiter::builder().clock(Clock::tokio()).policy("p", policy).build().unwrap();
    let handle = limiter.handle("p").unwrap();
    (limiter, handle)
}

/// Has a thread for each key ask `handle` at once, and returns what each made of the answer.
fn race<T: Send + 'static, const N: usize>(
    handle: &PolicyHandle,
    keys: [&'static str; N],
    then: impl Fn(Result<Reservation, Rejection>) -> T + Clone + Send + 'static,
) -> [T; N] {
    let spawn = |key| {
        let (handle, then) = (handle.clone(), then.clone());
        thread::spawn(move || then(block_on(handle.acquire(key))))
    };
    keys.map(spawn).map(|thread| thread.join().unwrap())
}

fn remaining(handle: &PolicyHandle, key: &str) -> u64 {
    block_on(handle.peek(key)).unwrap().unwrap().remaining
}

/// In one shard, since schedules must not depend on a random hash.
fn hourly(count: u64) -> Limit {
    Limit::fixed_window(count, HOUR).max_keys(100)
}

#[test]
fn a_request_that_loses_the_race_for_one_limit_spends_nothing_from_another() {
    schedule(|| {
        let (limiter, handle) = limiter(hourly(1).per(Key::manual()).and(hourly(2).for_everyone()));
        let keys = ["a", "b", "c"];
        let passed = race(&handle, keys, |outcome| outcome.is_ok());
        assert_eq!(passed.iter().filter(|passed| **passed).count(), 2);
        let without_common = "[[policies.p]]\n[[policies.p]]\nunlimited = true";
        limiter.reload(Config::from_toml(without_common).unwrap()).unwrap();
        assert_eq!(keys.map(|key| remaining(&handle, key)), passed.map(|passed| u64::from(!passed)));
    });
}

#[test]
fn requests_that_wait_for_several_limits_all_pass_and_leave_nothing_behind() {
    schedule(|| {
        let pending = hourly(1).per(Key::manual()).and(hourly(1).for_everyone()).count_if(|_| true);
        let (_, handle) = limiter(Limit::concurrency(1).queue(3).for_everyone().and(pending));
        race(&handle, ["a", "a", "b"], |outcome| outcome.unwrap().refund());
        assert_eq!([remaining(&handle, "a"), remaining(&handle, "b")], [1, 1]);
    });
}

#[test]
fn parallel_guesses_never_pass_a_limit_and_those_who_waited_are_told_a_wait() {
    schedule(|| {
        let (_, handle) =
            limiter(hourly(2).per(Key::manual()).and(hourly(3).for_everyone()).count_if(|_| true));
        let outcomes = race(&handle, ["a"; 3], |outcome| outcome.map(drop).map_err(|it| it.retry_after()));
        assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 2);
        assert!(!outcomes.contains(&Err(None)));
        assert_eq!(remaining(&handle, "b"), 1);
    });
}

#[test]
fn a_shard_that_is_split_under_its_holders_loses_no_permit() {
    schedule(|| {
        let (limiter, handle) = limiter(Limit::concurrency(1).queue(2).max_keys(1).per(Key::manual()));
        let raise = Config::from_toml("policies.p.max_keys = 256").unwrap();
        let reload = thread::spawn(move || limiter.reload(raise).unwrap());
        race(&handle, ["a"; 3], |outcome| drop(outcome.unwrap()));
        reload.join().unwrap();
        assert_eq!(remaining(&handle, "a"), 1);
    });
}
