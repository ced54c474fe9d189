//! Tests that start real servers on loopback. They fail if a program is missing.
//!
//! `REDIS_SERVER` names another server to test with, such as `valkey-server`.

mod ahead;
mod browser;
mod calendar;
mod crashes;
mod deployments;
mod deploys;
mod faults;
mod hosted;
mod operations;
mod outages;
mod process;
mod production;
mod redis;
mod relay;
mod sharing;
mod slowness;
#[path = "../support/mod.rs"]
mod support;
mod upgrade_cases;

#[path = "../support"]
mod in_redis {
    mod arguments;
    mod behaviour;
    mod counters;
    mod metering;
    mod pending;
    mod rulings;

    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use crate::redis::Redis;

    /// Each test has a server of its own, and each limiter a prefix.
    async fn builder() -> ratelimit_runtime::Builder {
        static LIMITERS: AtomicU32 = AtomicU32::new(0);
        thread_local!(static REDIS: Redis = Redis::start(&[]));
        let store = crate::redis::patient(&REDIS.with(Redis::url)).await;
        crate::redis::builder(store.prefix(&LIMITERS.fetch_add(1, Relaxed).to_string()))
    }
}
