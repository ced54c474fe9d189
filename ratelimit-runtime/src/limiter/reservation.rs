//! The one record of what a request took.

use std::{
    fmt,
    ops::{Deref, Range},
    sync::Arc,
};

use axum::{http::StatusCode, response::Response};
use smallvec::SmallVec;

use super::{
    compiled::{CompiledLimit, CompiledPolicy},
    snapshot::Snapshot,
};
use crate::{
    algorithm::Quota,
    lock::Lock,
    rejection::QuotaHeaders,
    store::{Claim, Counter, Lease, Outlook, Remote, StoredLimit, Terms},
};

/// Permits that were taken from a policy's limits.
///
/// Dropping it releases those of concurrency limits, and leaves the others spent.
#[must_use = "a concurrency permit is released as soon as it is dropped"]
pub struct Reservation {
    pub(super) claims: Claims,
    /// The request reached an exempt group, where it may have matched no route.
    is_lifted_unless_not_found: bool,
}

pub(super) type Claims = SmallVec<[Claim<LimitRef>; 1]>;

/// A request's reservation, once its checkpoints need it on the way back.
pub(crate) type SharedReservation = Arc<Lock<Reservation>>;

/// Which limits a declaration lifts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lifts {
    Groups,
    Everything,
    /// An exempt group with no matched route is a nested service, or a fallback that `Router::layer`
    /// wrapped by mistake. They look alike until the response, and the second must not exempt every 404.
    EverythingUnlessNotFound,
}

impl Reservation {
    /// Changes what was taken from the time-based limits to what was `used`, up to 1,000,000,000.
    ///
    /// Less is given back. More is charged in full, even past the limit.
    pub fn settle(mut self, used: u64) {
        self.claims.iter_mut().for_each(|claim| claim.settle(used));
    }

    /// Settles at 0, as if the permits had not been taken: for a login that succeeded, say.
    pub fn refund(self) {
        self.settle(0);
    }

    #[inline]
    pub(crate) fn empty() -> Self {
        Self { claims: Claims::new(), is_lifted_unless_not_found: false }
    }

    /// A copy that holds nothing.
    pub(crate) fn copy(&self) -> Self {
        Self { claims: self.claims.iter().cloned().collect(), ..*self }
    }

    /// Whether the response, or its end, has any bearing on the permits.
    #[inline]
    pub(crate) fn awaits_response(&self) -> bool {
        self.claims.iter().any(|claim| claim.lease.is_some() || claim.limit.options.count_if.is_some())
    }

    /// Takes over what a checkpoint further in took, and says where that now is.
    #[inline]
    pub(crate) fn append(&mut self, inner: Self) -> Range<usize> {
        let start = self.claims.len();
        if start == 0 {
            self.claims = inner.claims;
        } else {
            self.claims.extend(inner.claims);
        }
        start..self.claims.len()
    }

    /// Gives back the permits of shadow limits, since the request was no miss.
    pub(crate) fn lift(&mut self, lifts: Lifts) {
        if lifts == Lifts::EverythingUnlessNotFound {
            self.is_lifted_unless_not_found = true;
            return;
        }
        for claim in self.claims.iter_mut().filter(|claim| claim.limit.is_shadow) {
            if lifts == Lifts::Everything || claim.limit.config.global != Some(claim.limit.policy) {
                claim.give_back();
            }
        }
    }

    /// Settles one checkpoint's claims by the response, or for want of one, and returns the
    /// concurrency permits among them.
    pub(crate) fn conclude(
        &mut self,
        range: Range<usize>,
        response: Option<&Response>,
    ) -> SmallVec<[Lease; 1]> {
        let mut permits = SmallVec::new();
        for claim in self.claims.get_mut(range).into_iter().flatten().filter(|claim| claim.is_taken()) {
            if !claim.limit.terms.rule.is_timed() {
                permits.extend(claim.lease.take());
                continue;
            }
            let is_lifted = claim.limit.is_shadow
                && self.is_lifted_unless_not_found
                && response.is_none_or(|response| response.status() != StatusCode::NOT_FOUND);
            let counts = !is_lifted && response.is_none_or(|response| claim.limit.counts(response));
            claim.settle(if counts { claim.permits } else { 0 });
        }
        permits
    }

    /// What the quota headers should say now: of the limit with the fewest permits left.
    #[inline]
    pub(crate) fn tightest(&self) -> Option<(QuotaHeaders, &str, Quota)> {
        let enforced =
            self.claims.iter().filter(|claim| !claim.limit.is_shadow && !claim.limit.options.report_only);
        let quotas = enforced.filter_map(|claim| {
            let format = claim.limit.config.quota_headers?;
            let Outlook { mut quota, refusal } = claim.outlook_after()?;
            if let Some(refusal) = refusal {
                // Whatever is left, or comes first, belongs to those in the queue.
                (quota.remaining, quota.more_in) = (0, refusal.retry_after());
            }
            Some((format, &*claim.limit.policy().name, quota))
        });
        quotas.min_by_key(|(.., quota)| quota.slack())
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").finish_non_exhaustive()
    }
}

/// A limit, and the config that it is part of.
#[derive(Clone)]
pub(super) struct LimitRef {
    pub config: Snapshot,
    origin: Origin,
}

#[derive(Clone)]
enum Origin {
    Declared(usize),
    Chosen(Arc<CompiledLimit>),
}

impl LimitRef {
    #[inline]
    pub fn declared(config: &Snapshot, index: usize) -> Self {
        Self { config: config.clone(), origin: Origin::Declared(index) }
    }

    pub fn chosen(config: &Snapshot, limit: CompiledLimit) -> Self {
        Self { config: config.clone(), origin: Origin::Chosen(Arc::new(limit)) }
    }

    pub fn policy(&self) -> &CompiledPolicy {
        &self.config.policies[self.policy]
    }

    pub fn is_of_same_policy(&self, other: &Self) -> bool {
        std::ptr::eq(self.policy(), other.policy())
    }

    pub fn counts(&self, response: &Response) -> bool {
        self.options.count_if.as_ref().is_none_or(|counts| counts(response))
    }
}

impl Deref for LimitRef {
    type Target = CompiledLimit;

    #[inline]
    fn deref(&self) -> &CompiledLimit {
        match &self.origin {
            Origin::Declared(index) => &self.config.limits[*index],
            Origin::Chosen(limit) => limit,
        }
    }
}

impl StoredLimit for LimitRef {
    #[inline]
    fn terms(&self) -> &Terms {
        &self.terms
    }

    #[inline]
    fn counter(&self) -> &Counter {
        &self.config.counters[self.counter]
    }

    #[inline]
    fn remote(&self) -> Option<&Remote> {
        self.config.setup.remote.as_ref().filter(|_| !self.options.local)
    }
}
