use std::time::Duration;

use ratelimit_runtime::{KeyedLimiter, Limit};
use tokio::time::advance;

use crate::{MILLI, SECOND, YEAR, limiter, timed};

#[tokio::test(start_paused = true)]
async fn a_rate_is_a_count_in_a_period_whatever_the_burst() {
    let limiter = limiter(Limit::token_bucket(20, SECOND).burst(60));
    let passes = |requests| (0..requests).filter(|_| limiter.try_acquire(&0).is_ok()).count();
    assert_eq!(passes(100), 60);
    advance(SECOND).await;
    assert_eq!(passes(30), 20);
}

#[tokio::test(start_paused = true)]
async fn no_part_of_a_token_is_lost_between_requests() {
    let limiter = limiter(Limit::token_bucket(1, SECOND).burst(5));
    _ = limiter.try_acquire_many(&0, 5).unwrap();
    let mut passes = 0;
    for _ in 0..26 {
        advance(400 * MILLI).await;
        passes += u32::from(limiter.try_acquire(&0).is_ok());
    }
    assert_eq!(passes, 10);
}

#[tokio::test(start_paused = true)]
async fn a_limit_for_a_year_still_refuses_after_a_month() {
    for limit in timed(5, YEAR) {
        let limiter = limiter(limit);
        _ = limiter.try_acquire_many(&0, 5).unwrap();
        advance(30 * 86_400 * SECOND).await;
        assert!(limiter.try_acquire(&0).is_err(), "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_says_when_it_will_grow() {
    for (limit, more_in) in timed(4, 60 * SECOND)
        .into_iter()
        .zip([Some(50), Some(50), Some(5)])
        .chain([(Limit::concurrency(4), None)])
    {
        let limiter = limiter(limit);
        assert_eq!(limiter.peek(&0).more_in, more_in.map(|_| Duration::ZERO));
        assert!(limiter.try_acquire_many(&0, 0).is_ok() && limiter.acquire_many(&0, 0).await.is_ok());
        assert_eq!(limiter.tracked_keys(), 0, "looking, or taking nothing, stores nothing");
        let permit = limiter.try_acquire_many(&0, 3).unwrap();
        advance(10 * SECOND).await;
        let quota = limiter.peek(&0);
        assert_eq!(
            (quota.limit, quota.remaining, quota.more_in),
            (4, 1, more_in.map(Duration::from_secs)),
            "{limit}"
        );
        limiter.reset(&0);
        assert_eq!(limiter.peek(&0).remaining, if more_in.is_some() { 4 } else { 1 }, "{limit}");
        drop(permit);
        assert_eq!(limiter.peek(&0).remaining, 4);
    }
}

#[test]
fn impossible_numbers_are_refused_by_name() {
    let window = Limit::fixed_window(1, SECOND);
    let cases = [
        (Limit::fixed_window(1_000_000_000_001, SECOND), "`limit` is 1000000000001"),
        (Limit::sliding_window(1, Duration::from_micros(999)), "`window` is 999us"),
        (Limit::token_bucket(1, Duration::MAX), "must be from 1 ms to 366 days"),
        (Limit::token_bucket(1, SECOND).burst(0), "`burst` is 0"),
        (Limit::token_bucket(1, YEAR).burst(11), "over ten years to refill"),
        (Limit::sliding_window(1, SECOND).segments(0), "`segments` is 0"),
        (Limit::sliding_window(1, SECOND).segments(1001), "from 1 to 1000"),
        (window.burst(2), "`burst` applies only to a token bucket"),
        (window.segments(2), "`segments` applies only to a sliding window"),
        (window.queue(1_000_001), "`queue` is 1000001"),
        (window.queue(1).max_wait(Duration::ZERO), "`max_wait` is 0s"),
        (window.max_keys(0), "`max_keys` is 0"),
    ];
    for (limit, expected) in cases {
        let error = KeyedLimiter::<u8>::new(limit).unwrap_err();
        assert!(error.problems().len() == 1 && error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_sliding_window_never_refuses_steady_traffic_within_its_limit() {
    for (count, rate) in [(100, 88), (100, 95), (100, 97), (100, 100), (5, 5), (1000, 990)] {
        let limiter = limiter(Limit::sliding_window(count, 60 * SECOND));
        for request in 0..10 * rate {
            assert!(limiter.try_acquire(&0).is_ok(), "request {request} at {rate} of {count}");
            tokio::time::advance(60 * SECOND / rate).await;
        }
    }
}
