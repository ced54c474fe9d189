use std::{cmp::Reverse, time::Duration};

use super::{Meter, Micros, Rule, Usage, micros};

/// Where a key stands with one limit.
#[derive(Clone, Copy, Debug, Eq)]
#[non_exhaustive]
pub struct Quota {
    /// The most permits that the key can have in use: the count, or a token bucket's burst.
    pub limit: u64,
    /// The permits that it could take now.
    pub remaining: u64,
    /// How long until `remaining` grows: zero at the full allowance, `None` for concurrency and a limit of 0.
    pub more_in: Option<Duration>,
    /// The span in which the whole limit comes back.
    pub(crate) window: Option<Micros>,
    pub(crate) as_of: Micros,
}

impl Quota {
    #[inline(always)]
    pub(crate) fn of(usage: &Usage, rule: &Rule, now: Micros) -> Self {
        let remaining = rule.capacity.saturating_sub(usage.used(rule, now));
        let more_in =
            usage.wait(rule, now, remaining + 1).filter(|_| rule.capacity > 0).map(Duration::from_micros);
        let window = match usage {
            Usage::Calendar(window) => {
                Some(window.current(rule, now)).map(|period| period.end - period.start)
            }
            _ => rule.recovery(),
        };
        Self { limit: rule.capacity, remaining, more_in, window, as_of: now }
    }

    /// With a `wait` that was worked out just before, in place of its own.
    pub(crate) fn waiting(self, wait: Option<Duration>) -> Self {
        // If both end at one moment, such as midnight, the time between the two must not move that.
        let since = wait.zip(self.more_in).and_then(|(wait, own)| wait.checked_sub(own));
        let since = since.filter(|since| *since < Duration::from_millis(100)).map_or(0, micros);
        Self { more_in: wait, as_of: self.as_of - since, ..self }
    }

    /// The less, the tighter: fewer permits left, and then a longer wait for more.
    pub(crate) fn slack(&self) -> impl Ord + use<> {
        (self.remaining, Reverse(self.more_in))
    }
}

/// Two that differ only in when they were read are equal.
impl PartialEq for Quota {
    fn eq(&self, other: &Self) -> bool {
        let fields = |it: &Self| (it.limit, it.remaining, it.more_in, it.window);
        fields(self) == fields(other)
    }
}
