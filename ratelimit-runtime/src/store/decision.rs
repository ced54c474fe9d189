//! What a store is asked, and what it answers.

use std::{fmt, sync::Arc, time::Duration};

use crate::algorithm::{Micros, Quota, Receipt, Rule};

/// A request for permits from one key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask {
    pub rule: Rule,
    /// At least one.
    pub permits: u64,
    /// Whether to work out the [`Quota`], which costs a few divisions.
    pub report: bool,
}

/// Whether an [`Ask`] that fits takes its permits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Mode {
    Check,
    Spend,
}

/// The answer to an [`Ask`].
#[derive(Debug)]
pub(crate) struct Decision {
    pub outcome: Result<Grant, Refusal>,
    pub quota: Option<Quota>,
}

#[derive(Debug)]
pub(crate) struct Grant {
    pub receipt: Receipt,
    /// Concurrency only.
    pub lease: Option<Lease>,
}

impl Grant {
    #[inline]
    pub fn new(at: Micros, quota: Option<Quota>) -> Self {
        Self { receipt: Receipt { at, remaining: quota.map_or(0, |quota| quota.remaining) }, lease: None }
    }
}

impl Decision {
    #[inline]
    pub fn granted(at: Micros, quota: Option<Quota>) -> Self {
        Self { outcome: Ok(Grant::new(at, quota)), quota }
    }

    #[inline]
    pub fn refused(refusal: Refusal, quota: Option<Quota>) -> Self {
        Self { outcome: Err(refusal), quota }
    }
}

/// Concurrency permits, released when dropped.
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
    /// The cost is above the whole limit, so no wait would help.
    #[error("the cost is above the whole limit")]
    CostTooHigh,
    /// Redis is out of reach, and the store is set to refuse meanwhile.
    #[error("the rate limit store is unavailable")]
    StoreUnavailable,
    /// The limiter is set up wrongly, and has logged how to mend it.
    #[error("the rate limiter is set up wrongly")]
    Misconfigured,
}

/// A [`KeyedLimiter`](crate::KeyedLimiter)'s answer when it grants nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    reason: Reason,
    wait: Option<Micros>,
}

impl Refusal {
    #[inline]
    pub(crate) const fn new(reason: Reason, wait: Option<Micros>) -> Self {
        Self { reason, wait }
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
        self.wait.map(Duration::from_micros)
    }

    /// Whether this would keep a client out for longer than `other`.
    pub(crate) fn outlasts(&self, other: &Self) -> bool {
        let length = |refusal: &Self| (refusal.reason == Reason::CostTooHigh, refusal.wait);
        length(self) > length(other)
    }

    /// What is left of this refusal after `span`, if anything.
    pub(crate) fn after(self, span: Micros) -> Option<Self> {
        let wait = self.wait?.checked_sub(span).filter(|wait| *wait > 0)?;
        Some(Self::new(self.reason, Some(wait)))
    }

    /// Extends the wait to cover another limit that a retry has to pass.
    pub(crate) fn cover(&mut self, other: &Self) {
        if self.wait.is_some() {
            self.wait = self.wait.max(other.wait);
        }
    }
}
