//! What a store is asked, and what it answers.

use std::{fmt, sync::Arc, time::Duration};

use crate::algorithm::{Micros, Quota, Rule};

/// Whose usage a request is: an address group, or a digest of any other key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Partition {
    pub high: u64,
    pub low: u64,
}

impl Partition {
    /// Sixteen bits that differ between neighbouring addresses too.
    #[inline]
    pub fn spread(self) -> usize {
        let [high, low, ..] = (self.high ^ self.high >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes();
        u16::from_be_bytes([low, high]).into()
    }
}

impl From<u128> for Partition {
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "both halves are kept")]
    fn from(bits: u128) -> Self {
        Self { high: (bits >> 64) as u64, low: bits as u64 }
    }
}

/// What becomes of permits that fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// They stay where they are.
    Check,
    Spend,
    /// They are spent, and pending for as long as the grant's lease lasts.
    Reserve,
}

impl Mode {
    #[inline]
    pub fn is_leased(self, rule: &Rule) -> bool {
        self == Self::Reserve || self == Self::Spend && !rule.is_timed()
    }
}

/// Where a key stands, and what it would be told if it asked for some permits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outlook {
    pub quota: Quota,
    pub used: u64,
    pub resets_in: Option<Micros>,
    pub refusal: Option<Refusal>,
}

impl Outlook {
    /// With the outlook for one permit: whatever is left, or comes first, may be for those who wait.
    pub fn next_quota(self) -> Quota {
        self.refusal
            .map_or(self.quota, |refusal| Quota { remaining: 0, ..self.quota.waiting(refusal.retry_after()) })
    }
}

/// What a caller hears while it waits. Either may be called again for the same wait.
pub(crate) trait Progress {
    fn queued(&mut self);
    fn store_failed(&mut self);
}

/// Permits that a request in flight holds. When dropped, it releases those of a concurrency
/// limit, and makes pending ones count.
pub(crate) struct Lease {
    pub lender: Arc<dyn Lender>,
    pub id: usize,
    pub permits: u64,
}

pub(crate) trait Lender: Send + Sync {
    fn release(&self, id: usize, permits: u64);
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        self.lender.release(self.id, self.permits);
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("permits", &self.permits).finish_non_exhaustive()
    }
}

/// Why permits were refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Reason {
    /// The key has used its allowance.
    #[error("the rate limit was reached")]
    LimitReached,
    /// The queue had no room, or a newer request took this one's place in it.
    #[error("the queue is full")]
    QueueFull,
    /// The wait in the queue was, or would have been, longer than the longest allowed.
    #[error("the wait in the queue is too long")]
    WaitTooLong,
    /// The cost is above the whole limit, which may be 0, so no wait would help.
    #[error("the cost is above the whole limit")]
    CostTooHigh,
    /// Redis is out of reach, and the store is set to refuse meanwhile.
    #[error("the rate limit store is unavailable")]
    StoreUnavailable,
    /// The key went over a limit that [bans](crate::Policy::ban).
    #[error("this client is banned for a time")]
    Banned,
    /// The key was [blocked](crate::PolicyHandle::block).
    #[error("this client is blocked for a time")]
    Blocked,
    /// The client's address is on the deny list.
    #[error("this address is denied")]
    Denied,
    /// The limiter is set up wrongly, and has logged how to mend it.
    #[error("the rate limiter is set up wrongly")]
    Misconfigured,
}

/// A [`KeyedLimiter`](crate::KeyedLimiter)'s answer when it grants nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    pub(crate) reason: Reason,
    /// As the usage stands, pending permits included.
    pub(crate) wait: Option<Micros>,
    /// Only pending permits are in the way, so the wait may yet come to nothing.
    pub(crate) is_provisional: bool,
}

impl Refusal {
    #[inline]
    pub(crate) const fn new(reason: Reason, wait: Option<Micros>) -> Self {
        Self { reason, wait, is_provisional: false }
    }

    /// Why the permits were refused.
    #[must_use]
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// How long until the same request would be granted, if the key spends nothing meanwhile.
    ///
    /// `None` for concurrency limits, and where no wait would help.
    #[must_use]
    pub fn retry_after(&self) -> Option<Duration> {
        self.wait.filter(|_| !self.is_provisional).map(Duration::from_micros)
    }

    /// Whether this would keep a client out for longer than `other`.
    pub(crate) fn outlasts(&self, other: &Self) -> bool {
        let length = |refusal: &Self| (refusal.reason == Reason::CostTooHigh, refusal.retry_after());
        length(self) > length(other)
    }
}
