//! Layers that give a group of routes a policy, or exempt it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tower_layer::Layer;

use super::{probe::Route, service::RateLimitService};
use crate::{
    error::BuildError,
    limiter::{Holder, RateLimiter, Target},
};

/// The layer from [`RateLimiter::policy_layer`] or [`RateLimiter::exempt_layer`].
#[derive(Clone, Debug)]
pub struct GroupLayer {
    limiter: RateLimiter,
    target: Option<Target>,
    id: u64,
}

impl RateLimiter {
    /// Applies the policy `name` to a group of routes. Add it with `Router::route_layer`.
    ///
    /// A handler's own attribute, or a group further in, takes its place.
    ///
    /// # Errors
    /// If there is no such policy.
    pub fn policy_layer(&self, name: &str) -> Result<GroupLayer, BuildError> {
        Ok(self.group(Some(Target::Named(self.hold_name(name, Holder::Group)?))))
    }

    /// Lifts the global limit and any outer group's from a group of routes. Add it with
    /// `Router::route_layer`.
    ///
    /// A handler's own attribute, or a group further in, takes its place.
    #[must_use]
    pub fn exempt_layer(&self) -> GroupLayer {
        self.group(None)
    }

    fn group(&self, target: Option<Target>) -> GroupLayer {
        // Odd, so as not to be the address that identifies a handler's declaration.
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        GroupLayer { limiter: self.clone(), target, id: NEXT_ID.fetch_add(2, Relaxed) }
    }
}

impl<S: Clone> Layer<S> for GroupLayer {
    type Service = RateLimitService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimitService {
            route: Route::probe(&self.limiter, self.target.clone(), Some(self.id), &inner),
            inner,
        }
    }
}
