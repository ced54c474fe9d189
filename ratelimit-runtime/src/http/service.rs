use std::{
    sync::Arc,
    task::{Context, Poll},
};

use axum::{
    http::Request,
    response::{IntoResponse, Response},
};
use tower_service::Service;

use super::{
    context::RequestContext,
    future::ResponseFuture,
    pass::pass,
    probe::{self, Arrival, Found, Route},
};
use crate::limiter::{Lifts, Snapshot, Target};

/// A route behind a [`RateLimitLayer`](crate::RateLimitLayer) or a [`GroupLayer`](crate::GroupLayer).
#[derive(Debug)]
pub struct RateLimitService<S> {
    pub(super) route: Arc<Route>,
    pub(super) inner: S,
}

impl<S: Clone> Clone for RateLimitService<S> {
    #[inline]
    fn clone(&self) -> Self {
        probe::announce(|| Found::Layer(self.route.clone()));
        Self { route: self.route.clone(), inner: self.inner.clone() }
    }
}

impl<S, B> Service<Request<B>> for RateLimitService<S>
where
    S: Service<Request<B>, Response: IntoResponse, Future: Send + 'static> + Clone + Send + 'static,
    B: Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    // Inlined, it would copy the inner future about.
    #[inline(never)]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let route = &*self.route;
        let context = RequestContext::of(request.extensions());
        let gave_up = context.is_some_and(RequestContext::has_given_up);
        let entry = match route.target {
            Some(Target::Global) => {
                let config = route.limiter.config();
                let is_repeat = context.is_some_and(|context| context.has_passed(&config));
                enter_layer(config, is_repeat, &mut request)
            }
            Some(_) => Some(enter_group(route, &request)),
            None => enter_exempt_group(route, &request),
        };
        if let Some(checkpoint) =
            entry.and_then(|it| route.checkpoint(it, request.method(), request.extensions()))
        {
            return pass(checkpoint, Some(route), gave_up, request, &mut self.inner);
        }
        ResponseFuture::new(self.inner.call(request), None)
    }
}

/// `None` if there is nothing more to do than bring the limiter to the handlers.
#[inline]
fn enter_layer<B>(config: Snapshot, is_repeat: bool, request: &mut Request<B>) -> Option<Arrival> {
    if is_repeat || !config.checks_at_layer() {
        RequestContext::of_mut(request.extensions_mut()).enter(config, None);
        return None;
    }
    let client = config.resolver.client(request.headers(), request.extensions());
    Some((config, client))
}

fn enter_group<B>(route: &Route, request: &Request<B>) -> Arrival {
    let (headers, extensions, config) = (request.headers(), request.extensions(), route.limiter.config());
    let context = RequestContext::of(extensions).inspect(|context| context.lift(Lifts::Groups));
    if let Some(context @ RequestContext { config: Some(covering), .. }) = context
        && covering.is_of_same_limiter(&config)
    {
        return (covering.clone(), context.client(headers, extensions));
    }
    if config.has_global() && !context.is_some_and(|context| context.has_passed(&config)) {
        config.layer_warning.warn(format_args!(
            "a request reached a `policy_layer` without passing the global limit. Add \
             `.layer(limiter.layer())` to the router after every route and group"
        ));
    }
    let client = config.resolver.client(headers, extensions);
    (config, client)
}

fn enter_exempt_group<B>(route: &Route, request: &Request<B>) -> Option<Arrival> {
    RequestContext::of(request.extensions())?.lift(match route.nearest {
        Some(_) => Lifts::Groups,
        None if probe::is_routed(request.extensions()) => Lifts::Everything,
        None => Lifts::EverythingUnlessNotFound,
    });
    None
}
