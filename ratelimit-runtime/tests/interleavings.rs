//! Thread schedules of the queue and the table, chosen by shuttle. Needs `--cfg shuttle`.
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

use ratelimit_runtime::{Clock, KeyedLimiter, Limit, QueueOrder, Reason};
use shuttle::{future::block_on, thread};

type Limiter = KeyedLimiter<u8>;
type Work<T> = Box<dyn FnOnce(&Limiter) -> T + Send>;

const HOUR: Duration = Duration::from_secs(3600);

/// Runs `scenario` under every schedule, up to a number that keeps the test quick.
fn explore(limit: Limit, scenario: fn(&Limiter)) {
    let run = move || scenario(&KeyedLimiter::with_clock(limit, Clock::tokio()).unwrap());
    shuttle::check_dfs(run, Some(10_000));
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
