//! Layers that give a group of routes a policy, or exempt it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use axum::{
    http::{Request, StatusCode},
    response::{IntoResponse, Response},
};
use tower_layer::Layer;
use tower_service::Service;

use super::{
    gate::{Gated, admit_plainly, gate},
    prepaid,
    probe::{self, Declared},
};
use crate::policy::{BuildError, Lifts, Order, Purpose, RateLimiter, Target, Trail};

/// The layer from [`RateLimiter::policy_layer`] or [`RateLimiter::exempt_layer`].
#[derive(Clone, Debug)]
pub struct GroupLayer {
    limiter: RateLimiter,
    declared: Declared,
}

impl RateLimiter {
    /// Applies the policy `name` to a group of routes. Add it with `Router::route_layer`.
    ///
    /// A handler's own attribute, or a group further in, takes its place.
    ///
    /// # Errors
    /// If there is no such policy.
    pub fn policy_layer(&self, name: &str) -> Result<GroupLayer, BuildError> {
        Ok(self.group(Some(Target::Named(self.hold_name(name)?))))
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
        let declared = Declared { id: NEXT_ID.fetch_add(2, Relaxed), target };
        GroupLayer { limiter: self.clone(), declared }
    }
}

impl<S: Clone> Layer<S> for GroupLayer {
    type Service = Group<S>;

    fn layer(&self, inner: S) -> Group<S> {
        let route = Route { layer: self.clone(), nearer: probe::nearest(&inner) };
        Group { route: Arc::new(route), inner }
    }
}

/// A route behind a [`GroupLayer`].
#[derive(Debug)]
pub struct Group<S> {
    route: Arc<Route>,
    inner: S,
}

#[derive(Debug)]
struct Route {
    layer: GroupLayer,
    nearer: Option<Declared>,
}

impl<S: Clone> Clone for Group<S> {
    fn clone(&self) -> Self {
        probe::announce(|| self.route.nearer.as_ref().unwrap_or(&self.route.layer.declared).clone());
        Self { route: self.route.clone(), inner: self.inner.clone() }
    }
}

impl<S, B> Service<Request<B>> for Group<S>
where
    S: Service<Request<B>, Response: IntoResponse, Future: Send + 'static> + Clone + Send + 'static,
    B: Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = Gated<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let Route { layer: GroupLayer { limiter, declared }, nearer } = &*self.route;
        let Some(target) = &declared.target else {
            lift(&request, nearer.as_ref());
            return Gated::open(self.inner.call(request));
        };
        let trail = Trail::of_mut(request.extensions_mut());
        trail.deposits.refund(Lifts::Groups);
        trail.group_applied |= nearer.is_none();
        let current = limiter.settings();
        let covering = trail.settings().filter(|covering| covering.is_of_same_limiter(&current));
        let settings = covering.unwrap_or(&current).share();
        if settings.has_global() && !trail.has_passed(&settings) {
            settings.layer_warning.warn(format_args!(
                "a request reached a `policy_layer` without passing the global limit. Add \
                 `.layer(limiter.layer())` to the router after every route and group"
            ));
        }
        let purpose = match nearer {
            Some(nearer) => prepaid::purpose(nearer, &request),
            None if admit_plainly(&settings, target, &request).is_some() => {
                return Gated::open(self.inner.call(request));
            }
            None => Purpose::Enforce,
        };
        gate(settings, Order { target: target.clone(), purpose, ahead: None }, request, &mut self.inner)
    }
}

/// Refunds what a request that reaches an exempt group has prepaid.
fn lift<B>(request: &Request<B>, nearer: Option<&Declared>) {
    let Some(Trail { deposits, .. }) = Trail::of(request.extensions()) else { return };
    match nearer {
        Some(_) => deposits.refund(Lifts::Groups),
        None if prepaid::is_routed(request) => deposits.refund(Lifts::Everything),
        // A nested service, or a fallback that `Router::layer` wrapped by mistake. They look alike
        // until the response, and the second must not exempt every 404.
        None => (deposits.lifted(Lifts::Everything))
            .for_each(|deposit| deposit.with(|admission| admission.refund_unless(is_not_found))),
    }
}

fn is_not_found(response: &Response) -> bool {
    response.status() == StatusCode::NOT_FOUND
}
