//! Ten million distinct keys against the default cap.

use std::time::{Duration, Instant};

use ratelimit_benches::*;
use ratelimit_runtime::{KeyedLimiter, Limit};

const MILLION: usize = 1_000_000;

fn resident_megabytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kilobytes = status.split("VmRSS:").nth(1).and_then(|rest| rest.split_whitespace().next());
    kilobytes.unwrap().parse::<usize>().unwrap() / 1024
}

/// The longest that the machine keeps a thread waiting which does nothing else for `span`.
fn longest_stall(span: Duration) -> Duration {
    let start = Instant::now();
    let (mut last, mut longest) = (start, Duration::ZERO);
    while last - start < span {
        let now = Instant::now();
        longest = longest.max(now - std::mem::replace(&mut last, now));
    }
    longest
}

pub fn run() {
    let columns = ["Million", "ns a decision, timer included", "Slowest (µs)", "Keys", "Resident (MiB)"];
    heading("Ten million distinct IP keys against the default cap", &columns);
    let limiter = KeyedLimiter::new(Limit::token_bucket(1, HOUR)).unwrap();
    let refused = address(10 * MILLION);
    assert!(limiter.try_acquire(&refused).is_ok() && limiter.try_acquire(&refused).is_err());
    let (start, mut slowest) = (Instant::now(), Duration::ZERO);
    for million in 1..=10 {
        let mut last = Instant::now();
        let each = nanos_each(MILLION, |key| {
            assert!(limiter.try_acquire(&address((million - 1) * MILLION + key)).is_ok());
            let now = Instant::now();
            slowest = slowest.max(now - std::mem::replace(&mut last, now));
        });
        if [1, 2, 5, 10].contains(&million) {
            let slowest = std::mem::take(&mut slowest).as_micros();
            println!(
                "| {million} | {each:.0} | {slowest} | {} | {} |",
                limiter.tracked_keys(),
                resident_megabytes()
            );
        }
    }
    assert!(limiter.try_acquire(&refused).is_err());
    let stall = longest_stall(start.elapsed()).as_micros();
    println!("\nAn empty loop that ran as long stalled for up to {stall} µs.");
}
