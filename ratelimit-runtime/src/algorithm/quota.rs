use std::{cmp::Reverse, time::Duration};

use super::{Meter, Micros, Rule};

/// Where a key stands with one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quota {
    /// The most permits that the key can have in use: the count, or a token bucket's burst.
    pub limit: u64,
    /// The permits that it could take now.
    pub remaining: u64,
    /// How long until `remaining` grows: zero at the full allowance, `None` for concurrency.
    pub more_in: Option<Duration>,
    /// The span in which the whole limit comes back.
    pub(crate) window: Option<Micros>,
}

impl Quota {
    #[inline(always)]
    pub(crate) fn of(usage: &impl Meter, rule: &Rule, now: Micros) -> Self {
        let remaining = rule.capacity.saturating_sub(usage.used(rule, now));
        let more_in = usage.wait(rule, now, remaining + 1).map(Duration::from_micros);
        Self { limit: rule.capacity, remaining, more_in, window: rule.recovery() }
    }

    /// The less, the tighter: fewer permits left, and then a longer wait for more.
    pub(crate) fn slack(&self) -> impl Ord + use<> {
        (self.remaining, Reverse(self.more_in))
    }
}
