//! The one record of what a request took at a checkpoint.

use std::{
    mem,
    sync::{Arc, Weak},
};

use axum::{http::StatusCode, response::Response};
use smallvec::{SmallVec, smallvec};

use super::{claim::Claims, snapshot::Snapshot};
use crate::{
    algorithm::Quota,
    lock::Lock,
    rejection::QuotaHeaders,
    store::{Lease, Lender},
};

/// Dropping it releases the permits of concurrency limits, and leaves the others spent.
pub(crate) struct Booking {
    pub(super) config: Snapshot,
    pub(super) claims: Claims,
    /// What the handler has settled at, for the claims that count only if the response does.
    used: Option<u64>,
    /// While the handler has a [`Reservation`](crate::Reservation).
    pub(super) keeper: Weak<Keeper>,
}

/// One request's, from its outermost checkpoint on.
pub(crate) type Bookings = Arc<Lock<SmallVec<[Booking; 2]>>>;

/// Holds concurrency permits for a response's body and a reservation, until both are gone.
#[derive(Default)]
pub(super) struct Keeper(Lock<SmallVec<[Lease; 1]>>);

impl Lender for Keeper {
    fn release(&self, _: usize, _: u64) {}
}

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

impl Booking {
    #[inline]
    pub(crate) fn new(config: Snapshot, claims: Claims) -> Self {
        Self { config, claims, used: None, keeper: Weak::new() }
    }

    /// Adds it to a request's, and returns its index there.
    #[inline]
    pub(crate) fn add_to(mut self, bookings: &Bookings) -> usize {
        let mut bookings = bookings.lock();
        self.keeper = bookings.last().map(|last| last.keeper.clone()).unwrap_or_default();
        bookings.push(self);
        bookings.len() - 1
    }

    /// Whether a reservation has had, or will have, anything to settle here.
    pub(super) fn is_metered(&self) -> bool {
        self.used.is_some() || self.claims.iter().any(|claim| claim.is_metered)
    }

    /// Settles the metered claims, each only once. A pending one is left to any response that is `to_come`.
    pub(super) fn settle(&mut self, used: u64, is_response_to_come: bool) {
        self.used.get_or_insert(used);
        for claim in self.claims.iter_mut().filter(|claim| claim.is_metered) {
            if !(is_response_to_come && claim.is_leased()) {
                claim.settle(&self.config, used);
                claim.is_metered = false;
            }
        }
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
        let config = &*self.config;
        let held = self.claims.iter_mut().filter(|claim| claim.is_leased() && claim.limit(config).is_common);
        held.for_each(|claim| claim.give_back(config));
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
        let (mut permits, was_metered) = (SmallVec::new(), self.is_metered());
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
                claim.is_metered = false;
            } else if limit.is_shadow && is_not_found {
                claim.settle(&self.config, 1);
            } else if limit.terms.pends {
                let used = self.used.filter(|_| claim.is_metered);
                claim.settle(&self.config, used.unwrap_or(claim.permits));
                claim.is_metered &= used.is_none();
            }
        }
        self.used = self.used.or(was_metered.then_some(0));
        match self.keeper.upgrade().filter(|_| !permits.is_empty()) {
            Some(keeper) => {
                keeper.0.lock().extend(permits);
                smallvec![Lease { lender: keeper, id: 0, permits: 0 }]
            }
            None => permits,
        }
    }

    /// What the quota headers should say now: of the limit with the fewest permits left.
    pub(crate) fn tightest(bookings: &[Self]) -> Option<(QuotaHeaders, &str, Quota)> {
        let mut tightest: Option<(_, _, Quota)> = None;
        for Self { config, claims, .. } in bookings {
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
