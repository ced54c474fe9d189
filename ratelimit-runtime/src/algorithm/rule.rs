use std::time::Duration;

use super::{CounterId, Variant};

/// An instant or a span in microseconds, the finest unit that Redis can also count in.
pub(crate) type Micros = u64;

/// Converts a span, rounding up so that no window is shorter than asked for.
pub(crate) fn micros(span: Duration) -> Micros {
    divide_up(span.as_nanos(), 1000)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Algorithm {
    FixedWindow,
    SlidingWindow,
    TokenBucket,
    Concurrency,
}

/// A limit's numbers. None is zero, and counts fit in 30 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub algorithm: Algorithm,
    /// The most permits that a key can have in use.
    pub capacity: u64,
    /// The window, or the span in which a bucket gains `pace` tokens.
    pub window: Micros,
    /// A bucket's tokens in each `window`, or the length of a sliding window's segment.
    pub pace: u64,
    /// How many `window`s make the period that was declared.
    pub scale: u32,
    pub variant: Variant,
}

impl Rule {
    /// The largest count, and so the most that one request can be charged.
    pub const MAX_COUNT: u64 = 1_000_000_000;
    /// The longest that a bucket may take to refill. It keeps every instant below 2^53.
    pub const LONGEST_REFILL: Micros = 3660 * 86_400 * 1_000_000;

    pub fn fixed_window(capacity: u64, window: Micros) -> Self {
        Self { algorithm: Algorithm::FixedWindow, window, ..Self::concurrency(capacity) }
    }

    pub fn sliding_window(capacity: u64, window: Micros, segments: u64) -> Self {
        Self {
            algorithm: Algorithm::SlidingWindow,
            window,
            pace: window.div_ceil(segments),
            ..Self::concurrency(capacity)
        }
    }

    pub fn token_bucket(capacity: u64, refill: u64, period: Micros) -> Self {
        // In lowest terms, the state of a bucket with any ordinary rate packs into one word.
        let common = greatest_common_divisor(period, refill);
        Self {
            algorithm: Algorithm::TokenBucket,
            window: period / common,
            pace: refill / common,
            scale: common.try_into().unwrap_or(u32::MAX),
            ..Self::concurrency(capacity)
        }
    }

    pub fn concurrency(capacity: u64) -> Self {
        Self {
            algorithm: Algorithm::Concurrency,
            capacity,
            window: 1,
            pace: 1,
            scale: 1,
            variant: Variant::default(),
        }
    }

    #[inline]
    pub fn counter(&self) -> CounterId {
        CounterId::new(self.window * u64::from(self.scale), self.algorithm, self.variant)
    }

    /// Whether permits come back with time, rather than by being released.
    #[inline]
    pub fn is_timed(&self) -> bool {
        self.algorithm != Algorithm::Concurrency
    }

    /// The span in which the whole capacity comes back.
    pub fn recovery(&self) -> Option<Micros> {
        match self.algorithm {
            Algorithm::FixedWindow | Algorithm::SlidingWindow => Some(self.window),
            Algorithm::TokenBucket => {
                Some(divide_up(u128::from(self.capacity) * u128::from(self.window), self.pace))
            }
            Algorithm::Concurrency => None,
        }
    }
}

#[inline]
pub(super) fn divide_up(ticks: u128, unit: u64) -> u64 {
    // Dividing 128 bits is a library call, and ticks nearly always fit in 64.
    match u64::try_from(ticks) {
        Ok(ticks) => ticks.div_ceil(unit),
        Err(_) => ticks.div_ceil(unit.into()).try_into().unwrap_or(u64::MAX),
    }
}

fn greatest_common_divisor(mut a: u64, mut b: u64) -> u64 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
