//! `KeyedLimiter::try_acquire` beside governor and rate-net.

use std::{hash::Hash, hint::black_box, net::IpAddr, thread, time::Duration};

use ratelimit_benches::*;
use ratelimit_runtime::{KeyedLimiter, Limit};

const CALLS: usize = 1 << 20;
const OURS: [&str; 4] = ["Fixed", "Bucket", "Sliding", "Concurrency"];

/// Nanoseconds per call on each thread. Every call must be answered as `admits` says.
fn runner<'a, K: Sync>(
    keys: &'a [K],
    threads: usize,
    admits: bool,
    decide: impl Fn(&K) -> bool + Sync + 'a,
) -> Runner<'a> {
    // A key's first request always passes.
    assert!(keys.iter().all(&decide));
    Box::new(move || {
        let calls = |offset: usize| {
            nanos_each(CALLS, |call| {
                assert!(decide(black_box(&keys[(call + offset) & (keys.len() - 1)])) == admits)
            })
        };
        thread::scope(|scope| {
            let running: Vec<_> =
                (0..threads).map(|thread| scope.spawn(move || calls(thread * keys.len() / 2))).collect();
            running.into_iter().map(|thread| thread.join().unwrap()).fold(0.0, f64::max)
        })
    })
}

/// Prints a row, and returns how many times as fast as governor, plain and with ahash, each of ours is.
fn row<K>(
    name: &str,
    keys: &[K],
    threads: usize,
    admits: bool,
    rate_net: fn(&rate_net::RateLimiter, &K) -> bool,
) -> [[f64; 2]; 4]
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
{
    // The most that a key is sent, and a rate at which none goes idle during the run.
    let (count, per_hour): (u32, u32) = match keys.len() {
        _ if !admits => (1, 1),
        1 => (PLENTY, 3600),
        _ => (50_000, 1),
    };
    let quota =
        governor::Quota::per_hour(per_hour.try_into().unwrap()).allow_burst(count.try_into().unwrap());
    let plain = governor::RateLimiter::keyed(quota);
    let ahash = governor::RateLimiter::dashmap_with_hasher(quota, ahash::RandomState::new());
    let net = rate_net::RateLimiter::with_quota(rate_net::Quota::rate(count, HOUR).unwrap());
    let limits = [
        Limit::fixed_window(count.into(), HOUR),
        Limit::token_bucket(per_hour.into(), HOUR).burst(count.into()),
        // Segments of a second, so that keys are in several as they would be in service.
        Limit::sliding_window(count.into(), Duration::from_secs(120)).segments(120),
        Limit::concurrency(if admits { 9 } else { 1 }),
    ];
    let ours = limits.map(|limit| KeyedLimiter::<K>::new(limit.max_keys(1 << 21)).unwrap());
    let mut runners = vec![
        runner(keys, threads, admits, |key| plain.check_key(key).is_ok()),
        runner(keys, threads, admits, |key| ahash.check_key(key).is_ok()),
        runner(keys, threads, admits, |key| rate_net(&net, key)),
    ];
    runners.extend(ours.iter().map(|limiter| {
        // A concurrency limit refuses only while its permit is held.
        let settle = if admits { drop } else { std::mem::forget };
        runner(keys, threads, admits, move |key| limiter.try_acquire(key).map(settle).is_ok())
    }));
    let times = race(5, runners);
    assert!([0; 2].iter().any(|_| plain.check_key_n(&keys[0], count.try_into().unwrap()).unwrap().is_err()));
    assert!(
        ours.iter()
            .all(|limiter| [0; 2].map(|_| limiter.try_acquire_many(&keys[0], count.into()))[1].is_err())
    );

    let ratios = [3, 4, 5, 6].map(|ours| [times[0] / times[ours], times[1] / times[ours]]);
    let ours = (3..7).map(|ours| format!("{:.1} ({:.2}x)", times[ours], times[0] / times[ours]));
    println!(
        "| {name} | {} | {threads} | {:.1} | {:.1} | {:.1} | {} |",
        keys.len(),
        times[0],
        times[1],
        times[2],
        ours.collect::<Vec<_>>().join(" | ")
    );
    ratios
}

pub fn run() {
    let columns = [&["Key", "Keys", "Threads", "governor", "with ahash", "rate-net"][..], &OURS].concat();
    heading("`try_acquire` (ns a call, and speed against governor)", &columns);
    let by_address = |limiter: &rate_net::RateLimiter, key: &IpAddr| limiter.check(*key).is_allow();
    let by_text =
        |limiter: &rate_net::RateLimiter, key: &String| limiter.check_bytes(key.as_bytes()).is_allow();
    let mut rows = Vec::new();
    for keys in [1, 8192, 1 << 20] {
        let addresses: Vec<_> = (0..keys).map(address).collect();
        let texts: Vec<_> =
            addresses.iter().map(|address| format!("key_{:0>28}", address.to_string())).collect();
        for threads in [1, 2] {
            rows.push(row("IP", &addresses, threads, true, by_address));
            rows.push(row("32 bytes", &texts, threads, true, by_text));
        }
    }
    row("IP, refused", &(0..8192).map(address).collect::<Vec<_>>(), 1, false, by_address);

    heading(
        "The same, over the twelve admitted rows",
        &["Algorithm", "Geometric mean against governor", "Worst against governor", "Worst against ahash"],
    );
    for (algorithm, name) in OURS.iter().enumerate() {
        let against = |peer: usize| rows.iter().map(move |row| row[algorithm][peer]);
        let mean = (against(0).map(f64::ln).sum::<f64>() / rows.len() as f64).exp();
        println!(
            "| {name} | {mean:.2}x | {:.2}x | {:.2}x |",
            against(0).fold(f64::MAX, f64::min),
            against(1).fold(f64::MAX, f64::min)
        );
    }
}
