use std::{fmt, time::Duration};

use humantime::format_duration;

use super::calendar::Dates;
use crate::{
    algorithm::{Algorithm, Rule, micros},
    error::LimitError,
    store::{QueueOrder, QueueRule, Terms},
};

const MAX_SEGMENTS: u64 = 1000;
const MAX_QUEUE: u64 = 1_000_000;
const MAX_KEYS: u64 = 1_000_000_000;
const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_secs(366 * 86_400);
/// Steady traffic at 99% of a limit is never refused.
const DEFAULT_SEGMENTS: u64 = 100;
const DEFAULT_WAIT_IN_QUEUE: Duration = Duration::from_secs(60);
const DEFAULT_WAIT_FOR_PENDING: Duration = Duration::from_secs(5);

/// An algorithm and its numbers.
///
/// It becomes a [`Policy`](crate::Policy) by saying whose it is: [`per_ip`](Self::per_ip),
/// [`per`](Self::per) or [`for_everyone`](Self::for_everyone).
///
/// Counts go up to 10^12, and times from 1 ms to 366 days. They are checked when the limiter is
/// built. A count of 0 refuses every request, which is how to suspend a customer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Limit {
    pub(crate) algorithm: Algorithm,
    pub(crate) count: u64,
    pub(crate) window: Duration,
    pub(crate) burst: Option<u64>,
    pub(crate) segments: Option<u64>,
    pub(crate) queue: u64,
    pub(crate) queue_order: QueueOrder,
    pub(crate) max_wait: Option<Duration>,
    pub(crate) max_keys: u64,
    pub(crate) name: Option<&'static str>,
    pub(crate) dates: Dates,
}

impl Limit {
    pub(crate) const DEFAULT_MAX_KEYS: usize = 1_000_000;

    pub(crate) const fn new(algorithm: Algorithm, count: u64, window: Duration) -> Self {
        Self {
            algorithm,
            count,
            window,
            burst: None,
            segments: None,
            queue: 0,
            queue_order: QueueOrder::OldestFirst,
            max_wait: None,
            max_keys: Self::DEFAULT_MAX_KEYS as u64,
            name: None,
            dates: Dates::NONE,
        }
    }

    /// `count` permits in each `window`, which starts at a key's first request.
    pub const fn fixed_window(count: u64, window: Duration) -> Self {
        Self::new(Algorithm::FixedWindow, count, window)
    }

    /// At most `count` permits in any span shorter than `window`.
    pub const fn sliding_window(count: u64, window: Duration) -> Self {
        Self::new(Algorithm::SlidingWindow, count, window)
    }

    /// A bucket that starts full and gains `count` tokens in each `period`, evenly.
    pub const fn token_bucket(count: u64, period: Duration) -> Self {
        Self::new(Algorithm::TokenBucket, count, period)
    }

    /// At most `count` requests at once. A permit lasts until the response body ends.
    pub const fn concurrency(count: u64) -> Self {
        Self::new(Algorithm::Concurrency, count, Duration::ZERO)
    }

    /// How many tokens a token bucket holds. The default is one period's.
    pub const fn burst(mut self, tokens: u64) -> Self {
        self.burst = Some(tokens);
        self
    }

    /// How finely a sliding window is divided, from 1 to 1,000. The default is 100.
    ///
    /// A permit comes back at most one segment late.
    pub const fn segments(mut self, segments: u64) -> Self {
        self.segments = Some(segments);
        self
    }

    /// Lets requests for up to `permits` permits in all, for each key, wait instead of being
    /// refused. The default is no queue, and the most is 1,000,000.
    pub const fn queue(mut self, permits: u64) -> Self {
        self.queue = permits;
        self
    }

    /// Which waiter is served first. The default is the oldest.
    pub const fn queue_order(mut self, order: QueueOrder) -> Self {
        self.queue_order = order;
        self
    }

    /// The longest wait in the queue, or for [pending](crate::Policy::count_if) permits. The
    /// default is 60 seconds with a queue, and 5 without.
    ///
    /// A request whose wait is known to be longer is refused at once.
    pub const fn max_wait(mut self, wait: Duration) -> Self {
        self.max_wait = Some(wait);
        self
    }

    /// How many keys are kept in memory. The default is 1,000,000.
    ///
    /// At the cap a new key displaces one that has used little and was never refused.
    pub const fn max_keys(mut self, keys: u64) -> Self {
        self.max_keys = keys;
        self
    }

    /// What quota headers call this limit, in place of its policy's name: 1 to 64 ASCII letters,
    /// digits or `-_.:/`.
    ///
    /// Names also keep apart the usage of limits with the same key and window, whatever else changes.
    pub const fn named(mut self, name: &'static str) -> Self {
        self.name = Some(name);
        self
    }

    /// Checks the numbers, and lists all that is wrong with them.
    pub(crate) fn terms(&self) -> Result<Terms, Vec<LimitError>> {
        let mut errors = Vec::new();
        let mut check_count = |setting, value: Option<u64>, max| {
            if let Some(value) = value.filter(|value| !(1..=max).contains(value)) {
                errors.push(LimitError::Count { setting, value, max });
            }
        };
        check_count("limit", Some(self.count).filter(|count| *count > 0), Rule::MAX_COUNT);
        check_count("burst", self.burst, Rule::MAX_COUNT);
        check_count("segments", self.segments, MAX_SEGMENTS);
        check_count("queue", Some(self.queue).filter(|size| *size > 0), MAX_QUEUE);
        check_count("max_keys", Some(self.max_keys), MAX_KEYS);
        let timed = self.algorithm != Algorithm::Concurrency;
        if timed && !(SHORTEST..=LONGEST).contains(&self.window) {
            errors.push(LimitError::Time { setting: "window", value: self.window });
        }
        let default_wait = if self.queue > 0 { DEFAULT_WAIT_IN_QUEUE } else { DEFAULT_WAIT_FOR_PENDING };
        let max_wait = self.max_wait.unwrap_or(default_wait);
        if !(SHORTEST..=LONGEST).contains(&max_wait) {
            errors.push(LimitError::Time { setting: "max_wait", value: max_wait });
        }
        let mut misplaced = |setting, applies_to| errors.push(LimitError::Misplaced { setting, applies_to });
        if self.burst.is_some() && self.algorithm != Algorithm::TokenBucket {
            misplaced("burst", "a token bucket");
        }
        if self.segments.is_some() && self.algorithm != Algorithm::SlidingWindow {
            misplaced("segments", "a sliding window");
        }
        if !timed && !self.window.is_zero() {
            misplaced("window", "windows and token buckets");
        }
        if self.dates != Dates::NONE && self.algorithm != Algorithm::Calendar {
            misplaced("time_zone` or `starting_at", "a calendar quota");
        }
        let rule = match errors.is_empty().then(|| self.rule()) {
            Some(rule) => rule.map_err(|error| vec![error])?,
            None => return Err(errors),
        };
        if rule.recovery() > Some(Rule::LONGEST_REFILL) {
            return Err(vec![LimitError::SlowRefill]);
        }
        let queue = QueueRule { size: self.queue, order: self.queue_order, max_wait: micros(max_wait) };
        let max_keys = self.max_keys.try_into().unwrap_or(usize::MAX);
        Ok(Terms { rule, queue, pends: false, max_keys, is_override: false })
    }

    fn rule(&self) -> Result<Rule, LimitError> {
        let (count, window) = (self.count, micros(self.window));
        let rule = match self.algorithm {
            Algorithm::FixedWindow => Rule::fixed_window(count, window),
            Algorithm::SlidingWindow => {
                Rule::sliding_window(count, window, self.segments.unwrap_or(DEFAULT_SEGMENTS))
            }
            Algorithm::TokenBucket => Rule::token_bucket(self.burst.unwrap_or(count), count, window),
            Algorithm::Concurrency => Rule::concurrency(count),
            Algorithm::Calendar => self.dates.rule(count, self.window)?,
        };
        Ok(if count == 0 && rule.is_timed() { Rule::closed() } else { rule })
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, window) = (self.count, format_duration(self.window));
        match self.algorithm {
            Algorithm::FixedWindow => write!(f, "fixed window {count}/{window}"),
            Algorithm::SlidingWindow => write!(f, "sliding window {count}/{window}"),
            Algorithm::TokenBucket => write!(f, "token bucket {count}/{window}"),
            Algorithm::Concurrency => write!(f, "{count} at once"),
            Algorithm::Calendar => write!(f, "calendar {count}/{}", self.dates.describe(self.window)),
        }?;
        if let Some(burst) = self.burst {
            write!(f, ", burst {burst}")?;
        }
        if self.queue > 0 {
            write!(f, ", queue {}", self.queue)?;
        }
        Ok(())
    }
}
