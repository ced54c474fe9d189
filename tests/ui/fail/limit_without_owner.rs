use std::time::Duration;

use ratelimit_runtime::{Limit, RateLimiter};

fn main() {
    let _ = RateLimiter::builder().policy("login", Limit::fixed_window(5, Duration::from_secs(60)));
}
