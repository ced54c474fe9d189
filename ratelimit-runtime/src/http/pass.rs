//! The way down: a request passes a checkpoint, at once or after a wait, or is answered there.

use std::mem;

use axum::{
    http::{Request, request::Parts},
    response::IntoResponse,
};
use tower_service::Service;

use super::{
    context::RequestContext,
    future::{InnerOutput, ResponseFuture, Settlement},
    probe::Route,
    relay::Relay,
    response::respond,
};
use crate::limiter::{Admission, Checkpoint, Claims, Stage, Stop, Subject, Surroundings, Target};

/// What lies behind a checkpoint.
pub(super) trait Next<B> {
    type Future: Future<Output: InnerOutput> + Send + 'static;

    fn call(self, request: Request<B>) -> Self::Future;

    /// The means to [`call`](Self::call) after a wait.
    fn detach(self) -> impl FnOnce(Request<B>) -> Self::Future + Send + 'static;
}

impl<S, B> Next<B> for &mut S
where
    S: Service<Request<B>, Response: IntoResponse, Future: Send + 'static> + Clone + Send + 'static,
{
    type Future = S::Future;

    #[inline]
    fn call(self, request: Request<B>) -> S::Future {
        Service::call(self, request)
    }

    fn detach(self) -> impl FnOnce(Request<B>) -> S::Future + Send + 'static {
        // This one was polled for readiness, and its clone was not.
        let mut ready = mem::replace(self, self.clone());
        move |request| Service::call(&mut ready, request)
    }
}

/// `route` is the checkpoint's own, unless that is a handler.
#[inline(always)]
pub(super) fn pass<B: Send + 'static, N: Next<B>>(
    checkpoint: Checkpoint<'_>,
    route: Option<&Route>,
    gave_up: bool,
    request: Request<B>,
    next: N,
) -> ResponseFuture<N::Future> {
    let (mut head, body) = request.into_parts();
    match admit(checkpoint, route, gave_up, &mut head) {
        // With nothing to drop should the call panic, its future is built in place.
        Ok(None) => ResponseFuture::new(next.call(Request::from_parts(head, body)), None),
        Ok(settlement) => ResponseFuture::new(next.call(Request::from_parts(head, body)), settlement),
        Err(unfinished) => go_on(unfinished, Request::from_parts(head, body), next),
    }
}

#[inline(never)]
fn admit(
    checkpoint: Checkpoint<'_>,
    route: Option<&Route>,
    gave_up: bool,
    head: &mut Parts,
) -> Result<Option<Settlement>, Box<(Admission, Stop)>> {
    let mut claims = Claims::new();
    if let Err(stop) = checkpoint.admit(&mut Subject::new(head, Stage::Only), &mut claims, gave_up) {
        let surroundings = surroundings(&checkpoint, route, head);
        return Err(Box::new((Admission::new(&checkpoint, claims, surroundings), stop)));
    }
    if route.is_none() && !checkpoint.needs_record(&claims) {
        return Ok(None);
    }
    Ok(record(checkpoint, claims, head))
}

/// Leaves what a checkpoint took in the request, and returns what is left to do on the way back.
#[inline(always)]
pub(super) fn record(checkpoint: Checkpoint<'_>, claims: Claims, head: &mut Parts) -> Option<Settlement> {
    let relay = Relay::at(&checkpoint, head);
    RequestContext::of_mut(&mut head.extensions).record(checkpoint, claims, relay)
}

#[cold]
#[inline(never)]
fn go_on<B: Send + 'static, N: Next<B>>(
    unfinished: Box<(Admission, Stop)>,
    request: Request<B>,
    next: N,
) -> ResponseFuture<N::Future> {
    let (next, (mut head, body)) = (next.detach(), request.into_parts());
    ResponseFuture::boxed(async move {
        let (mut admission, stop) = *unfinished;
        let outcome = admission.finish(stop, &mut Subject::new(&mut head, Stage::Only)).await;
        match outcome {
            Ok(claims) => {
                let settlement = record(admission.checkpoint.detached(), claims, &mut head);
                ResponseFuture::new(next(Request::from_parts(head, body)), settlement).await
            }
            Err(rejection) => <N::Future as Future>::Output::answer(respond(rejection, head).await),
        }
    })
}

#[cold]
pub(super) fn surroundings(
    checkpoint: &Checkpoint<'_>,
    route: Option<&Route>,
    head: &mut Parts,
) -> Surroundings {
    let context = head.extensions.get_mut::<RequestContext>();
    let (behind, innermost) =
        context.map(|context| (context.share().clone(), context.config.clone())).unzip();
    let is_layer = matches!(*checkpoint.target, Target::Global);
    let innermost = if is_layer { Some(checkpoint.config.clone()) } else { innermost.flatten() };
    let ahead = route.map(|route| route.checkpoints_ahead(innermost, head));
    Surroundings { behind, ahead: ahead.unwrap_or_default() }
}
