use std::{ops::Range, time::Duration};

use super::{CounterId, Variant};

/// A Unix time or a span in microseconds, the finest unit that Redis can also count in.
pub(crate) type Micros = u64;

/// Converts a span, rounding up so that no window is shorter than asked for.
pub(crate) fn micros(span: Duration) -> Micros {
    divide_up(span.as_nanos(), 1000)
}

/// Rounds up, so that a client who waits this long has waited enough.
pub(crate) fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs() + u64::from(wait.subsec_nanos() > 0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Algorithm {
    FixedWindow,
    SlidingWindow,
    TokenBucket,
    Concurrency,
    Calendar,
}

#[cfg(any(feature = "file", feature = "redis"))]
impl Algorithm {
    /// In the order of their codes, which are stored.
    const ALL: [Self; 5] =
        [Self::FixedWindow, Self::SlidingWindow, Self::TokenBucket, Self::Concurrency, Self::Calendar];

    pub fn code(self) -> u8 {
        (0..).zip(Self::ALL).find(|(_, known)| *known == self).map_or(0, |(code, _)| code)
    }
}

/// A limit's numbers. Only the capacity can be zero, and counts fit in 40 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub algorithm: Algorithm,
    /// The most permits that a key can have in use.
    pub capacity: u64,
    /// The window, or the span in which a bucket gains `pace` tokens.
    pub window: Micros,
    /// A bucket's tokens in each `window`, the length of a sliding window's segment, or a packed calendar.
    pub pace: u64,
    /// How many `window`s make the period that was declared.
    pub scale: u32,
    pub variant: Variant,
}

impl Rule {
    /// The largest count, and so the most that one request can be charged.
    pub const MAX_COUNT: u64 = 1_000_000_000_000;
    /// What is charged beyond this is let off, so that Redis can count exactly.
    pub const MOST_IN_USE: u64 = 1 << 52;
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
        let scale = greatest_common_divisor(period, refill).try_into().unwrap_or(1);
        Self {
            algorithm: Algorithm::TokenBucket,
            window: period / u64::from(scale),
            pace: refill / u64::from(scale),
            scale,
            ..Self::concurrency(capacity)
        }
    }

    /// Any time-based limit of 0. It has a counter of its own, so the one that it suspends keeps its usage.
    pub fn closed() -> Self {
        Self::fixed_window(0, CounterId::CLOSED_PERIOD)
    }

    /// The same counter with other numbers. A bucket holds one period's tokens, unless it has a `burst`.
    pub fn with_count(self, count: u64, burst: Option<u64>) -> Self {
        let rule = match self.algorithm {
            _ if count == 0 && self.is_timed() => Self::closed(),
            Algorithm::TokenBucket => {
                Self::token_bucket(burst.unwrap_or(count), count, self.counter().period())
            }
            _ => Self { capacity: count, ..self },
        };
        Self { variant: self.variant, ..rule }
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

    /// From what a store has kept of one, if that makes sense.
    #[cfg(any(feature = "file", feature = "redis"))]
    pub fn stored(code: u8, id: CounterId, [capacity, window, pace]: [u64; 3]) -> Option<Self> {
        let (algorithm, scale) = (*Algorithm::ALL.get(usize::from(code))?, id.period().checked_div(window)?);
        let rule =
            Self { algorithm, capacity, window, pace, scale: scale.try_into().ok()?, variant: id.variant() };
        (capacity <= Self::MAX_COUNT && scale > 0 && (1..1 << 53).contains(&pace)).then_some(rule)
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

    /// The period of a calendar that `time` is in. If the calendar is not known here, one starts then.
    #[inline(never)]
    pub fn period_at(&self, time: Micros) -> Range<Micros> {
        #[cfg(feature = "calendar")]
        if let Some(period) = super::Calendar::of(self).and_then(|calendar| calendar.period_at(time)) {
            return period;
        }
        time..time + self.window
    }

    /// The span in which the whole capacity comes back.
    pub fn recovery(&self) -> Option<Micros> {
        match self.algorithm {
            Algorithm::FixedWindow | Algorithm::SlidingWindow | Algorithm::Calendar => Some(self.window),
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
