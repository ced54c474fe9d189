use std::{future::poll_fn, pin::pin, time::Duration};

use futures_util::{FutureExt, future::join_all, poll};
use ratelimit_runtime::{Limit, QueueOrder, Reason};
use tokio::time::{Instant, advance, sleep, timeout};

use crate::{MILLI, SECOND, YEAR, limiter, timed};

#[tokio::test(start_paused = true)]
async fn there_is_no_queue_by_default() {
    let limiter = limiter(Limit::fixed_window(1, SECOND));
    _ = limiter.acquire(&0).await.unwrap();
    assert_eq!(limiter.acquire(&0).await.unwrap_err().reason(), Reason::LimitReached);
}

#[tokio::test(start_paused = true)]
async fn those_behind_a_cancelled_waiter_are_served_if_they_now_fit() {
    for limit in timed(3, 30 * SECOND).into_iter().chain([Limit::concurrency(3)]) {
        let limiter = limiter(limit.queue(9));
        let _held = limiter.try_acquire_many(&0, 2).unwrap();
        let mut large = Box::pin(limiter.acquire_many(&0, 3));
        assert!(poll!(&mut large).is_pending());
        let behind = limiter.clone();
        let small = tokio::spawn(async move { behind.acquire(&0).await });
        sleep(MILLI).await;
        assert!(!small.is_finished() && limiter.try_acquire(&0).is_err(), "{limit}: no jumping the queue");
        drop(large);
        assert!(timeout(MILLI, small).await.unwrap().unwrap().is_ok(), "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_its_waiter_never_collects_goes_back() {
    for limit in timed(2, SECOND).into_iter().chain([Limit::concurrency(2)]) {
        let limiter = limiter(limit.queue(2));
        let held = limiter.try_acquire_many(&0, 2).unwrap();
        let mut waiter = Box::pin(limiter.acquire_many(&0, 2));
        assert!(poll!(&mut waiter).is_pending());
        drop(held);
        advance(SECOND).await;
        assert_eq!(limiter.peek(&0).remaining, 0, "{limit}: granted");
        drop(waiter);
        assert_eq!(limiter.peek(&0).remaining, 2, "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_wakes_when_its_permit_is_due_and_hardly_otherwise() {
    for limit in timed(1, SECOND) {
        let limiter = limiter(limit.queue(50));
        let start = Instant::now();
        let waiters = (0..51).map(|_| {
            let limiter = limiter.clone();
            tokio::spawn(async move {
                let (mut wait, mut polls) = (pin!(limiter.acquire(&0)), 0);
                let counted = poll_fn(|cx| {
                    polls += 1;
                    wait.as_mut().poll(cx)
                });
                _ = counted.await.unwrap();
                (start.elapsed(), polls)
            })
        });
        for (place, served) in (0..).zip(join_all(waiters).await) {
            let (waited, polls) = served.unwrap();
            assert_eq!(waited, place * SECOND, "{limit}");
            assert!(polls <= 3, "{limit}: {polls} polls");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_serves_waiters_and_tells_the_next_its_new_time() {
    let limiter = limiter(Limit::token_bucket(1, 20 * SECOND).queue(2));
    _ = limiter.try_acquire(&0).unwrap();
    let start = Instant::now();
    let wait = async || limiter.acquire(&0).await.map(|_| start.elapsed().as_secs());
    let reset = async {
        sleep(SECOND).await;
        limiter.reset(&0);
    };
    assert_eq!(tokio::join!(wait(), wait(), reset), (Ok(1), Ok(21), ()));
}

#[tokio::test(start_paused = true)]
async fn the_longest_wait_counts_those_ahead_until_they_leave() {
    let limiter = limiter(Limit::fixed_window(1, SECOND).queue(99).max_wait(2 * SECOND));
    _ = limiter.try_acquire(&0).unwrap();
    let mut ahead = [0; 2].map(|_| Box::pin(limiter.acquire(&0)));
    assert!(poll!(&mut ahead[0]).is_pending() && poll!(&mut ahead[1]).is_pending());
    let refusal = limiter.acquire(&0).await.unwrap_err();
    assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::WaitTooLong, Some(3 * SECOND)));
    let [first, second] = ahead;
    drop(first);
    assert!(matches!(tokio::join!(second, limiter.acquire(&0)), (Ok(_), Ok(_))));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_newer_ones_keep_passing_gives_up() {
    let limit =
        Limit::fixed_window(1, SECOND).queue(2).queue_order(QueueOrder::NewestFirst).max_wait(1500 * MILLI);
    let limiter = limiter(limit);
    _ = limiter.try_acquire(&0).unwrap();
    let (mut older, mut newer) = (pin!(limiter.acquire(&0)), pin!(limiter.acquire(&0)));
    assert!(poll!(&mut older).is_pending() && poll!(&mut newer).is_pending());
    let (older, newer) = tokio::join!(older, newer);
    assert!(newer.is_ok());
    assert_eq!(
        older.map(drop).map_err(|refusal| (refusal.reason(), refusal.retry_after())),
        Err((Reason::WaitTooLong, Some(500 * MILLI)))
    );
}

/// However long and uneven the queue, and whoever has left it, a newcomer that waits as told passes.
#[tokio::test(start_paused = true)]
async fn the_wait_behind_a_queue_is_true() {
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..120 {
        let order = [QueueOrder::OldestFirst, QueueOrder::NewestFirst][round % 2];
        let limit = timed(10, SECOND)[round % 3].queue(1000).queue_order(order).max_wait(YEAR);
        let limiter = limiter(limit);
        _ = limiter.try_acquire_many(&0, 10).unwrap();
        let (length, heaviest) = ([3, 100][round / 6 % 2], [1, 7][round / 12 % 2]);
        let mut waiters = Vec::new();
        for _ in 0..length {
            let (limiter, permits) = (limiter.clone(), random.u64(1..=heaviest));
            waiters.push(tokio::spawn(async move { limiter.acquire_many(&0, permits).await }));
            tokio::task::yield_now().await;
        }
        let leaving = random.usize(..3);
        for _ in 0..leaving {
            waiters[random.usize(..length)].abort();
        }
        tokio::task::yield_now().await;
        let wait = limiter.try_acquire_many(&0, 4).unwrap_err().retry_after().unwrap();
        let start = Instant::now();
        join_all(waiters).await;
        while limiter.try_acquire_many(&0, 4).is_err() {
            sleep(10 * MILLI).await;
        }
        let (actual, context) = (start.elapsed(), format!("round {round}: {limit}, {order:?}"));
        assert!(actual <= wait + 10 * MILLI, "{context}: told {wait:?}, and it took {actual:?}");
        assert!(
            wait <= actual + if length > 16 { actual / 8 + SECOND } else { Duration::ZERO },
            "{context}: told {wait:?} for {actual:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_shortens_the_wait_behind_a_long_queue_and_the_key_goes_when_all_have_left() {
    let limiter = limiter(Limit::fixed_window(10, 10 * SECOND).queue(99).max_wait(YEAR));
    _ = limiter.try_acquire_many(&0, 10).unwrap();
    let mut waiters: Vec<_> = (0..69).map(|_| Box::pin(limiter.acquire(&0))).collect();
    assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
    let wait = || limiter.try_acquire(&0).unwrap_err().retry_after();
    assert_eq!(wait(), Some(70 * SECOND));
    limiter.reset(&0);
    assert_eq!(wait(), Some(60 * SECOND));
    drop(waiters);
    sleep(20 * SECOND).await;
    assert_eq!(limiter.tracked_keys(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_queue_has_no_wait_to_tell() {
    let limiter = limiter(Limit::concurrency(1).queue(1));
    let (_held, mut waiter) = (limiter.try_acquire(&0), pin!(limiter.acquire(&0)));
    assert!(poll!(&mut waiter).is_pending());
    let refusal = limiter.acquire(&0).await.unwrap_err();
    assert_eq!((refusal.reason(), refusal.retry_after()), (Reason::QueueFull, None));
}
