//! Limits that a nearer declaration lifts, paid in advance until the request gets there.
//!
//! A route may hide other handlers beside the one that was found, and middleware may answer
//! first. Such requests never collect their refund, so they are limited after all.

use axum::{
    extract::MatchedPath,
    http::{Method, Request},
};

use super::probe::Declared;
use crate::policy::Purpose;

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
