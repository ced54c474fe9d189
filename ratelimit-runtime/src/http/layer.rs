//! The layer that applies the global limit, and brings the limiter to the handlers.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use axum::{http::Request, response::IntoResponse};
use tower_layer::Layer;
use tower_service::Service;

use super::{
    gate::{Gated, admit_plainly, gate},
    prepaid,
    probe::{self, Declared},
};
use crate::policy::{Order, Paid, Purpose, RateLimiter, Settings, Target, Trail};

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

    // Inlined, or with more to drop, it would copy the inner future about.
    #[inline(never)]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        match self.enter(&mut request) {
            None => Gated::open(self.inner.call(request)),
            Some(settings) => gate(settings, self.order(&request), request, &mut self.inner),
        }
    }
}

impl<S> RateLimit<S> {
    /// Leaves the settings in the request, and returns them if it must still meet the gate.
    #[inline]
    fn enter<B>(&self, request: &mut Request<B>) -> Option<Arc<Settings>> {
        let settings = self.limiter.settings();
        let is_repeat = Trail::of(request.extensions()).is_some_and(|trail| trail.has_passed(&settings));
        let applies = settings.has_global() && !is_repeat;
        let paid = match self.exemption() {
            _ if !applies => Some(Paid::Nothing),
            None => admit_plainly(&settings, &Target::Global, request),
            Some(_) => None,
        };
        let for_gate = paid.is_none().then(|| settings.share());
        let trail = Trail::of_mut(request.extensions_mut());
        trail.global_applied |= applies && self.nearest.is_none();
        trail.enter(settings, paid.unwrap_or(Paid::Nothing));
        for_gate
    }

    fn exemption(&self) -> Option<&Declared> {
        self.nearest.as_ref().filter(|nearest| nearest.target.is_none())
    }

    fn order<B>(&self, request: &Request<B>) -> Order {
        Order {
            target: Target::Global,
            purpose: self
                .exemption()
                .map_or(Purpose::Enforce, |exemption| prepaid::purpose(exemption, request)),
            ahead: self.nearest.as_ref().and_then(|nearest| nearest.target.clone()),
        }
    }
}
