//! The one record of what a request took at a checkpoint.

use std::{fmt, mem, sync::Arc};

use axum::{http::StatusCode, response::Response};
use smallvec::SmallVec;

use super::{
    claim::{Claims, give_up_common},
    snapshot::Snapshot,
};
use crate::{algorithm::Quota, lock::Lock, rejection::QuotaHeaders, store::Lease};

/// Permits that were taken from a policy's limits.
///
/// Dropping it releases those of concurrency limits, and leaves the others spent.
#[must_use = "a concurrency permit is released as soon as it is dropped"]
pub struct Reservation {
    pub(super) config: Snapshot,
    pub(super) claims: Claims,
}

/// One request's, from its outermost checkpoint on.
pub(crate) type Reservations = Arc<Lock<SmallVec<[Reservation; 2]>>>;

/// Which limits a declaration lifts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lifts {
    Groups,
    Everything,
    /// An exempt group with no matched route is a nested service, or a fallback that `Router::layer`
    /// wrapped by mistake. They look alike until the response, and the second must not exempt every
    /// 404. So those are charged afterwards.
    EverythingUnlessNotFound,
}

impl Reservation {
    /// Changes what was taken from the time-based limits to what was `used`, up to 1,000,000,000.
    ///
    /// Less is given back. More is charged in full, even past the limit.
    pub fn settle(mut self, used: u64) {
        self.claims.iter_mut().for_each(|claim| claim.settle(&self.config, used));
    }

    /// Settles at 0, as if the permits had not been taken: for a login that succeeded, say.
    pub fn refund(self) {
        self.settle(0);
    }

    #[inline]
    pub(crate) fn new(config: Snapshot, claims: Claims) -> Self {
        Self { config, claims }
    }

    /// A copy that holds nothing.
    pub(super) fn copy(&self) -> Self {
        Self::new(self.config.clone(), self.claims.clone())
    }

    pub(super) fn give_back(&mut self) {
        self.claims.iter_mut().rev().for_each(|claim| claim.give_back(&self.config));
    }

    /// Gives back what it holds of limits that all clients share, until it is [`reopen`](Self::reopen)ed.
    pub(super) fn give_up_common(&mut self) {
        give_up_common(&self.config, &mut self.claims);
    }

    pub(crate) fn has_given_up(&self) -> bool {
        self.claims.iter().any(|claim| claim.grant.is_none() && claim.limit(&self.config).is_common)
    }

    /// Moves the claims out, if some must be taken again.
    pub(super) fn reopen(&mut self) -> Option<Self> {
        self.has_given_up().then(|| Self::new(self.config.clone(), mem::take(&mut self.claims)))
    }

    /// Gives back the permits of shadow limits, since the request was no miss.
    pub(crate) fn lift(&mut self, lifts: Lifts) {
        let limit =
            self.claims.first().filter(|claim| claim.is_leased()).map(|claim| claim.limit(&self.config));
        match (lifts, limit.filter(|limit| limit.is_shadow)) {
            (_, None) => {}
            (Lifts::Groups, Some(limit)) if self.config.global == Some(limit.policy) => {}
            (Lifts::EverythingUnlessNotFound, _) => {
                for claim in &mut self.claims {
                    claim.settle(&self.config, 0);
                    claim.permits = 0;
                }
            }
            _ => self.give_back(),
        }
    }

    /// Settles by the response, or for want of one, and returns the concurrency permits.
    pub(crate) fn conclude(&mut self, response: Option<&Response>) -> SmallVec<[Lease; 1]> {
        let is_not_found = response.is_some_and(|response| response.status() == StatusCode::NOT_FOUND);
        let mut permits = SmallVec::new();
        for claim in &mut self.claims {
            let limit = claim.limit(&self.config);
            if claim.grant.is_none() {
                // It was given up for a wait that ended in a refusal.
                if limit.is_common && limit.terms.pends && response.is_some_and(|it| limit.counts(it)) {
                    claim.demand(&self.config).charge();
                }
            } else if !limit.terms.rule.is_timed() {
                permits.extend(claim.grant.as_mut().and_then(|grant| grant.lease.take()));
            } else if response.is_some_and(|response| !limit.counts(response)) {
                claim.settle(&self.config, 0);
            } else if limit.is_shadow && is_not_found {
                claim.settle(&self.config, 1);
            } else if limit.terms.pends {
                claim.settle(&self.config, claim.permits);
            }
        }
        permits
    }

    /// What the quota headers should say now: of the limit with the fewest permits left.
    pub(crate) fn tightest(reservations: &[Self]) -> Option<(QuotaHeaders, &str, Quota)> {
        let mut tightest: Option<(_, _, Quota)> = None;
        for Self { config, claims, .. } in reservations {
            for claim in claims {
                let limit = claim.limit(config);
                if let (Some(format), Some(grant)) = (config.quota_headers, &claim.grant)
                    && !(limit.is_shadow || limit.options.report_only)
                    && let Some(quota) = claim.demand(config).next_quota(grant)
                    && tightest.is_none_or(|(.., least)| quota.slack() < least.slack())
                {
                    tightest = Some((format, &**limit.name(config), quota));
                }
            }
        }
        tightest
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").finish_non_exhaustive()
    }
}
