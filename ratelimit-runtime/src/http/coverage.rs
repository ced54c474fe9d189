//! What the layer leaves in a request for the handler.

use axum::http::Extensions;

use crate::policy::RateLimiter;

#[derive(Clone)]
struct Coverage {
    /// The innermost limiter, in which the handler's names resolve.
    limiter: RateLimiter,
    /// The others that the request has passed.
    outer: Vec<RateLimiter>,
}

/// Marks a request as covered by `limiter`, and says whether it had passed this limiter before.
#[inline]
pub(super) fn cover(extensions: &mut Extensions, limiter: &RateLimiter) -> bool {
    let Some(coverage) = extensions.get_mut::<Coverage>() else {
        extensions.insert(Coverage { limiter: limiter.clone(), outer: Vec::new() });
        return false;
    };
    coverage.outer.push(std::mem::replace(&mut coverage.limiter, limiter.clone()));
    coverage.outer.iter().any(|passed| passed.is(limiter))
}

#[inline]
pub(super) fn limiter(extensions: &Extensions) -> Option<RateLimiter> {
    extensions.get::<Coverage>().map(|coverage| coverage.limiter.clone())
}

/// Left by a layer that applied its limit without knowing of any nearer declaration.
#[derive(Clone, Copy)]
pub(super) struct GlobalApplied;

/// The same, by a group.
#[derive(Clone, Copy)]
pub(super) struct GroupApplied;
