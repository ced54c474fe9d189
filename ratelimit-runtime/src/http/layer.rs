//! The layer that applies the global limit, and brings the limiter to the handlers.

use tower_layer::Layer;

use super::{probe::Route, service::RateLimitService};
use crate::limiter::{RateLimiter, Target};

/// The layer from [`RateLimiter::layer`].
#[derive(Clone, Debug)]
pub struct RateLimitLayer {
    limiter: RateLimiter,
}

impl RateLimiter {
    /// The layer that applies the global limit, and that annotated handlers need around them.
    ///
    /// Add it with `Router::layer` after every route and fallback.
    #[must_use]
    pub fn layer(&self) -> RateLimitLayer {
        RateLimitLayer { limiter: self.clone() }
    }
}

impl<S: Clone> Layer<S> for RateLimitLayer {
    type Service = RateLimitService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        RateLimitService { route: Route::probe(&self.limiter, Some(Target::Global), None, &inner), inner }
    }
}
