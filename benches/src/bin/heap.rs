//! Heap per key, and allocations per request.

use std::net::IpAddr;

use allocation_counter::measure;
use axum::Router;
use ratelimit_benches::*;
use ratelimit_runtime::{KeyedLimiter, Limit};

/// The bytes per key that `limiter` holds once `keys` have been added to it.
fn per_key<L>(keys: usize, limiter: impl FnOnce() -> L, add: impl Fn(&mut L, usize) -> bool) -> f64 {
    let mut kept = None;
    let used = measure(|| {
        let limiter = kept.insert(limiter());
        assert!((0..keys).all(|key| add(limiter, key)) && !add(limiter, 0));
    });
    used.bytes_current as f64 / keys as f64
}

fn main() {
    heading(
        "Heap per IP key, token bucket (bytes)",
        &["Keys", "governor", "`KeyedLimiter`", "Share", "Layer", "Share"],
    );
    let limit = Limit::token_bucket(1, HOUR);
    let quota = governor::Quota::per_hour(1.try_into().unwrap());
    for keys in [100_000, 300_000, 600_000, 1_000_000] {
        let peer = per_key(
            keys,
            || governor::RateLimiter::keyed(quota),
            |limiter, key| limiter.check_key(&address(key)).is_ok(),
        );
        let keyed = per_key(
            keys,
            || KeyedLimiter::<IpAddr>::new(limit).unwrap(),
            |limiter, key| limiter.try_acquire(&address(key)).is_ok(),
        );
        let layer = per_key(
            keys,
            || under_global(builder(), limit.per_ip()),
            |app, key| send(app, request(key)) == 200,
        );
        println!(
            "| {keys} | {peer:.1} | {keyed:.1} | {:.2} | {layer:.1} | {:.2} |",
            keyed / peer,
            layer / peer
        );
    }

    heading(
        "Allocations per admitted request, beyond an empty layer",
        &["Global limit", "Attribute", "tower_governor"],
    );
    let allocations = |mut app: Router| {
        [0; 2].map(|_| measure(|| assert_eq!(send(&mut app, request(1)), 200)).count_total)[1]
    };
    let empty = allocations(under_empty_layer());
    let global = allocations(under_global(builder(), bucket(PLENTY).per_ip())) - empty;
    let attribute = allocations(under_attribute(builder(), bucket(PLENTY).per_ip())) - empty;
    println!("| {global} | {attribute} | {} |", allocations(under_tower_governor(PLENTY)) - empty);
}
