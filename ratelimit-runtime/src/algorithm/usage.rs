use std::{cmp::Reverse, time::Duration};

use super::{
    Algorithm, Micros, Rule, fixed_window::FixedWindow, sliding_window::SlidingWindow, stamp::Stamp,
    token_bucket::TokenBucket,
};

/// How many bits [`Usage::pack`] may fill. The store keeps flags in the rest of the word.
pub(crate) const PACKED_BITS: u32 = 62;

/// What one key has spent.
///
/// Every method takes the rule that the usage was last brought up to date with, and expects
/// [`expire`](Self::expire) to have been called for the same `now`. Time never goes back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    TokenBucket(TokenBucket),
    Concurrency { held: u64 },
}

/// What a refund needs to know of the grant that it undoes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receipt {
    pub at: Micros,
    /// Permits left after the grant, or zero where nobody counted them.
    pub remaining: u64,
}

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
}

impl Quota {
    /// The less, the tighter: fewer permits left, and then a longer wait for more.
    pub(crate) fn slack(&self) -> impl Ord + use<> {
        (self.remaining, Reverse(self.more_in))
    }
}

impl Usage {
    /// The usage of a key that has spent nothing.
    #[inline]
    pub fn fresh(rule: &Rule) -> Self {
        Self::unpack(rule, 0)
    }

    /// Lets go of the permits that have come back by `now`.
    #[inline]
    pub fn expire(&mut self, rule: &Rule, now: Micros) {
        match self {
            Self::FixedWindow(window) => window.expire(rule, now),
            Self::SlidingWindow(window) => window.expire(rule, now),
            Self::TokenBucket(bucket) => bucket.expire(rule, now),
            Self::Concurrency { .. } => {}
        }
    }

    /// Permits in use. After a change of rule they may outnumber the capacity.
    #[inline]
    pub fn used(&self, rule: &Rule, now: Micros) -> u64 {
        match self {
            Self::FixedWindow(window) => window.0.count,
            Self::SlidingWindow(window) => window.used(),
            Self::TokenBucket(bucket) => bucket.used(rule, now),
            Self::Concurrency { held } => *held,
        }
    }

    #[inline]
    pub fn fits(&self, rule: &Rule, now: Micros, permits: u64) -> bool {
        rule.capacity.checked_sub(permits).is_some_and(|room| match self {
            // Spares the division in `used`.
            Self::TokenBucket(bucket) => bucket.has_at_most_in_use(rule, now, room),
            _ => self.used(rule, now) <= room,
        })
    }

    /// How long until `permits`, at most the capacity, fit. Time alone frees no concurrency slot.
    #[inline]
    pub fn wait(&self, rule: &Rule, now: Micros, permits: u64) -> Option<Micros> {
        let room = rule.capacity.saturating_sub(permits);
        let due = match self {
            Self::Concurrency { .. } => return None,
            Self::TokenBucket(bucket) => bucket.falls_to_at(rule, room),
            _ if self.used(rule, now) <= room => now,
            Self::FixedWindow(window) => window.ends_at(rule),
            Self::SlidingWindow(window) => window.returns_at(rule, window.used() - room),
        };
        Some(due.saturating_sub(now))
    }

    /// Takes `permits`, at least one, without asking whether they fit.
    #[inline]
    pub fn spend(&mut self, rule: &Rule, now: Micros, permits: u64) {
        match self {
            Self::FixedWindow(window) => window.spend(now, permits),
            Self::SlidingWindow(window) => window.spend(rule, now, permits),
            Self::TokenBucket(bucket) => bucket.spend(rule, permits),
            Self::Concurrency { held } => *held += permits,
        }
    }

    /// Undoes a grant, as far as time has not done so. For concurrency this is the release.
    #[inline]
    pub fn refund(&mut self, rule: &Rule, now: Micros, receipt: Receipt, permits: u64) {
        match self {
            Self::FixedWindow(window) => window.refund(receipt.at, permits),
            Self::SlidingWindow(window) => window.refund(rule, receipt.at, permits),
            Self::TokenBucket(bucket) => bucket.refund(rule, now, receipt, permits),
            Self::Concurrency { held } => *held = held.saturating_sub(permits),
        }
    }

    /// Carries what is in use over to another rule. Another algorithm takes it as spent just now.
    pub fn adapt(&mut self, old: &Rule, new: &Rule, now: Micros) {
        if old.algorithm != new.algorithm {
            let used = self.used(old, now);
            *self = Self::fresh(new);
            self.expire(new, now);
            if used > 0 {
                self.spend(new, now, used);
            }
        } else if let Self::TokenBucket(bucket) = self {
            *bucket = bucket.rescaled(old, new, now);
        }
        if let Self::TokenBucket(bucket) = self {
            bucket.bound_debt(new, now);
        }
        self.expire(new, now);
    }

    pub fn quota(&self, rule: &Rule, now: Micros) -> Quota {
        let remaining = rule.capacity.saturating_sub(self.used(rule, now));
        let more_in = self.wait(rule, now, (remaining + 1).min(rule.capacity));
        Quota { limit: rule.capacity, remaining, more_in: more_in.map(Duration::from_micros) }
    }

    /// The usage in [`PACKED_BITS`] bits, where that loses nothing. Most keys' usage packs.
    #[inline]
    pub fn pack(&self) -> Option<u64> {
        match self {
            Self::FixedWindow(window) => window.0.pack(),
            Self::SlidingWindow(window) => window.pack(),
            Self::TokenBucket(bucket) => bucket.pack(),
            Self::Concurrency { held } => (*held == 0).then_some(0),
        }
    }

    #[inline]
    pub fn unpack(rule: &Rule, bits: u64) -> Self {
        match rule.algorithm {
            Algorithm::FixedWindow => Self::FixedWindow(FixedWindow(Stamp::unpack(bits))),
            Algorithm::SlidingWindow => Self::SlidingWindow(SlidingWindow::unpack(bits)),
            Algorithm::TokenBucket => Self::TokenBucket(TokenBucket::unpack(bits)),
            Algorithm::Concurrency => Self::Concurrency { held: 0 },
        }
    }
}
