//! Any text is a config or an error, and a config that builds can be listed, reloaded and used.
#![no_main]

use futures_util::FutureExt;
use ratelimit_runtime::{Clock, Config, RateLimiter};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(config) = Config::from_toml(text).map_err(|error| error.to_string()) else { return };
    let builder = RateLimiter::builder().clock(Clock::tokio()).config(config.clone());
    let Ok(limiter) = builder.build().map_err(|error| error.to_string()) else { return };
    let table = limiter.policies();
    for handle in table.policies.iter().filter_map(|policy| limiter.handle(&policy.name).ok()) {
        assert!(matches!(handle.acquire("key").now_or_never(), Some(Ok(_))), "a first request passes");
    }
    limiter.reload(config).unwrap();
    assert_eq!(limiter.policies().to_string(), table.to_string());
});
