//! Random traffic against naive models, which keep every grant.

use std::time::Duration;

use fastrand::Rng;
use ratelimit_runtime::{Limit, Reason};

use crate::limiter;

const MAX_COUNT: u64 = 1_000_000_000_000;
const LONGEST: u64 = 366 * 86_400 * 1_000_000;

/// Times are in microseconds.
#[derive(Clone, Copy, Debug)]
enum Model {
    Fixed { count: u64, window: u64 },
    Sliding { count: u64, window: u64, segments: u64 },
    Bucket { count: u64, period: u64, burst: u64 },
}

type Grants = [(u64, u64)];

impl Model {
    fn random(random: &mut Rng) -> Self {
        let count = *random.choice(&[1, 2, 7, 100, 5000, 999_999_937, 999_999_999_989, MAX_COUNT]).unwrap();
        let window = *random.choice(&[1000, 1001, 999_983, 60_000_000, LONGEST - 1, LONGEST]).unwrap();
        match random.u8(..3) {
            0 => Self::Fixed { count, window },
            1 => Self::Sliding { count, window, segments: *random.choice(&[1, 2, 6, 7, 1000]).unwrap() },
            _ => Self::Bucket { count, period: window, burst: random.u64(1..=(count * 3).min(MAX_COUNT)) },
        }
    }

    /// The limit, its capacity and its window.
    fn limit(self) -> (Limit, u64, u64) {
        let span = Duration::from_micros;
        match self {
            Self::Fixed { count, window } => (Limit::fixed_window(count, span(window)), count, window),
            Self::Sliding { count, window, segments } => {
                (Limit::sliding_window(count, span(window)).segments(segments), count, window)
            }
            Self::Bucket { count, period, burst } => {
                (Limit::token_bucket(count, span(period)).burst(burst), burst, period)
            }
        }
    }

    /// The fewest permits that must be available, and the most that may be.
    fn available(self, grants: &Grants, now: u64) -> (u64, u64) {
        let since = |start: u64| {
            grants.iter().filter(|(at, _)| *at >= start).map(|(_, permits)| permits).sum::<u64>()
        };
        let exactly = match self {
            Self::Fixed { count, window } => {
                let start = grants
                    .iter()
                    .map(|(at, _)| *at)
                    .reduce(|start, at| if at >= start + window { at } else { start });
                count - start.filter(|start| now < start + window).map_or(0, since)
            }
            Self::Sliding { count, window, segments } => {
                let within = |span: u64| since((now + 1).saturating_sub(span));
                let late = if within(window) == 0 { 0 } else { within(window + window / segments) };
                return (count.saturating_sub(late), count - within(window));
            }
            Self::Bucket { count, period, burst } => {
                let [count, period, burst] = [count, period, burst].map(u128::from);
                let (mut level, mut last) = (burst * period, 0);
                for &(at, permits) in grants.iter().chain([&(now, 0)]) {
                    level = (level + u128::from(at - last) * count).min(burst * period)
                        - u128::from(permits) * period;
                    last = at;
                }
                (level / period).try_into().unwrap()
            }
        };
        (exactly, exactly)
    }
}

async fn pass(now: &mut u64, span: u64) {
    *now += span;
    tokio::time::advance(Duration::from_micros(span)).await;
}

#[test]
fn never_over_the_limit_never_refused_under_it_and_the_wait_is_true() {
    for seed in 0..400 {
        // Tokio's timers stop at about two years, so each run has a clock and a runtime of its own.
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(run(seed));
    }
}

async fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let model = Model::random(&mut random);
    let (limit, capacity, window) = model.limit();
    let limiter = limiter(limit);
    let (mut now, mut grants) = (0, Vec::new());
    for _ in 0..if window > 1 << 40 { 30 } else { 120 } {
        let longest_pause = *random.choice(&[0, 1, window / 50, window / 4, window]).unwrap();
        pass(&mut now, random.u64(0..=longest_pause)).await;
        let most = *random.choice(&[1, capacity.div_ceil(5), capacity, capacity + 1]).unwrap();
        let permits = random.u64(1..=most);
        let context = format!("seed {seed}: {model:?}, {permits} at {now} after {grants:?}");
        let (at_least, at_most) = model.available(&grants, now);
        let remaining = limiter.peek(&0).remaining;
        assert!((at_least..=at_most).contains(&remaining), "{remaining} left; {context}");

        let outcome = limiter.try_acquire_many(&0, permits);
        assert_eq!(outcome.is_ok(), permits <= remaining, "{context}");
        match outcome.map_err(|refusal| (refusal.reason(), refusal.retry_after())) {
            Ok(_) => grants.push((now, permits)),
            Err(refusal) if permits > capacity => {
                assert_eq!(refusal, (Reason::CostTooHigh, None), "{context}");
            }
            Err((_, wait)) if random.bool() => {
                pass(&mut now, u64::try_from(wait.unwrap().as_micros()).unwrap() - 1).await;
                assert!(limiter.try_acquire_many(&0, permits).is_err(), "the wait was too long; {context}");
                pass(&mut now, 1).await;
                assert!(limiter.try_acquire_many(&0, permits).is_ok(), "the wait was too short; {context}");
                assert!(model.available(&grants, now).1 >= permits, "{context}");
                grants.push((now, permits));
            }
            Err((reason, _)) => assert_eq!(reason, Reason::LimitReached, "{context}"),
        }
    }
}
