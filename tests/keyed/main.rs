//! The engine, through `KeyedLimiter`.

mod model;
mod numbers;
mod queues;
mod threads;

use std::time::Duration;

use ratelimit_runtime::{Clock, KeyedLimiter, Limit};

const MILLI: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
const YEAR: Duration = Duration::from_secs(365 * 86_400);

fn limiter(limit: Limit) -> KeyedLimiter<u32> {
    KeyedLimiter::with_clock(limit, Clock::tokio()).unwrap()
}

fn timed(count: u64, window: Duration) -> [Limit; 3] {
    [
        Limit::fixed_window(count, window),
        Limit::sliding_window(count, window),
        Limit::token_bucket(count, window),
    ]
}
