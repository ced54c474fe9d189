//! Limits that a nearer declaration lifts, paid in advance until the request gets there.
//!
//! A route may hide other handlers beside the one that was found, and middleware may answer
//! first. Such requests never collect their refund, so they are limited after all.

use std::sync::{Arc, Mutex, PoisonError};

use axum::{
    extract::MatchedPath,
    http::{Method, Request},
};
use smallvec::SmallVec;

use super::probe::Declared;
use crate::policy::{Admission, Purpose};

/// Shared by the request, which refunds it, and the response, which concludes what is left.
#[derive(Clone)]
pub(super) struct Deposit(Arc<Mutex<Admission>>);

/// A request's deposits, each with whether it stands in for a global limit.
#[derive(Clone, Default)]
pub(super) struct Deposits(SmallVec<[(Deposit, bool); 1]>);

/// Which deposits a declaration lifts.
#[derive(Clone, Copy)]
pub(super) enum Lifts {
    Groups,
    Everything,
}

/// One twin for each declaration and method, so that no route drains another's.
pub(super) fn purpose<B>(declared: &Declared, request: &Request<B>) -> Purpose {
    use Method as M;
    static METHODS: [Method; 9] =
        [M::GET, M::HEAD, M::POST, M::PUT, M::PATCH, M::DELETE, M::OPTIONS, M::TRACE, M::CONNECT];
    // A client can invent methods without end, so those share one.
    let method = METHODS.iter().take_while(|known| *known != request.method()).count() as u64;
    Purpose::Prepay { salt: [declared.id, method << 1 | u64::from(is_routed(request))] }
}

/// Whether a route matched, rather than a fallback or a nested service.
pub(super) fn is_routed<B>(request: &Request<B>) -> bool {
    request.extensions().get::<MatchedPath>().is_some()
}

impl Deposit {
    pub fn take(&self) -> Admission {
        self.with(std::mem::take)
    }

    pub fn with<R>(&self, change: impl FnOnce(&mut Admission) -> R) -> R {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Deposits {
    pub fn add(&mut self, admission: Admission, is_global: bool) -> Deposit {
        let deposit = Deposit(Arc::new(Mutex::new(admission)));
        self.0.push((deposit.clone(), is_global));
        deposit
    }

    #[inline]
    pub fn lifted(&self, lifts: Lifts) -> impl Iterator<Item = &Deposit> {
        self.0.iter().filter_map(move |(deposit, is_global)| {
            (!is_global || matches!(lifts, Lifts::Everything)).then_some(deposit)
        })
    }

    #[inline]
    pub fn refund(&self, lifts: Lifts) {
        self.lifted(lifts).for_each(|deposit| deposit.take().refund());
    }
}
