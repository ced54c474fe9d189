//! The layer that applies the global limit, and brings the limiter to the handlers.

use std::task::{Context, Poll};

use axum::{extract::MatchedPath, http::Request, response::IntoResponse};
use tower_layer::Layer;
use tower_service::Service;

use super::{
    client,
    coverage::{self, GlobalApplied},
    gate::{Gated, gate},
    prepaid,
    probe::{self, Declared},
};
use crate::policy::{Order, Purpose, RateLimiter, Target};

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
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { limiter: self.limiter.clone(), nearest: probe::nearest(&inner), inner }
    }
}

/// A route behind a [`RateLimitLayer`].
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    limiter: RateLimiter,
    nearest: Option<Declared>,
    inner: S,
}

impl<S, B> Service<Request<B>> for RateLimit<S>
where
    S: Service<Request<B>, Response: IntoResponse, Future: Send + 'static> + Clone + Send + 'static,
    B: Send + 'static,
{
    type Response = axum::response::Response;
    type Error = S::Error;
    type Future = Gated<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let settings = self.limiter.settings();
        client::watch_for_proxy(&self.limiter, &settings, request.headers(), request.extensions());
        let already_counted = coverage::cover(request.extensions_mut(), &self.limiter);
        if already_counted || !settings.has_global() {
            return Gated::open(self.inner.call(request));
        }
        let (purpose, also) = match &self.nearest {
            Some(exempt @ Declared { target: None, .. }) => {
                let is_routed = request.extensions().get::<MatchedPath>().is_some();
                (prepaid::purpose(exempt, request.method(), is_routed), None)
            }
            Some(Declared { target, .. }) => (Purpose::Enforce, target.clone()),
            None => {
                request.extensions_mut().insert(GlobalApplied);
                (Purpose::Enforce, None)
            }
        };
        gate(&settings, Order { target: Target::Global, purpose, also }, request, &mut self.inner)
    }
}
