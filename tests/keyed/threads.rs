use std::{
    sync::{
        Barrier,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Waker},
    thread,
};

use ratelimit_runtime::{KeyedLimiter, Limit};

use crate::{YEAR, timed};

const THREADS: usize = 8;

fn on_each_thread(work: impl Fn() + Sync) {
    thread::scope(|scope| (0..THREADS).for_each(|_| drop(scope.spawn(&work))));
}

#[test]
fn exactly_the_limit_passes() {
    for limit in timed(5000, YEAR) {
        let (limiter, granted) = (KeyedLimiter::new(limit).unwrap(), AtomicU64::new(0));
        on_each_thread(|| {
            let passes = (0..10_000_u32).filter(|request| limiter.try_acquire(&(request % 4)).is_ok());
            granted.fetch_add(passes.count() as u64, SeqCst);
        });
        assert_eq!(granted.into_inner(), 4 * 5000, "{limit}");
    }
}

#[test]
fn no_more_than_the_limit_are_ever_held() {
    let (limiter, held) = (KeyedLimiter::new(Limit::concurrency(3)).unwrap(), AtomicU64::new(0));
    on_each_thread(|| {
        for _permit in (0..10_000).filter_map(|_| limiter.try_acquire(&0).ok()) {
            assert!(held.fetch_add(1, SeqCst) < 3);
            held.fetch_sub(1, SeqCst);
        }
    });
    assert_eq!(limiter.peek(&0).remaining, 3);
}

#[test]
fn no_permit_is_lost_when_a_cancel_races_a_grant() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _timers = runtime.enter();
    let (limiter, start) = (KeyedLimiter::new(Limit::concurrency(1).queue(1)).unwrap(), Barrier::new(2));
    let (give, holders) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            for permit in holders {
                start.wait();
                drop(permit);
                start.wait();
            }
        });
        let give = give;
        for round in 0..10_000 {
            give.send(limiter.try_acquire(&0).unwrap_or_else(|_| panic!("lost by round {round}"))).unwrap();
            let mut waiter = Box::pin(limiter.acquire(&0));
            let queued = waiter.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending();
            start.wait();
            drop(waiter);
            start.wait();
            assert!(queued, "round {round}");
        }
    });
}
