//! The way down: a request passes a checkpoint, at once or after a wait, or is answered there.

use std::mem;

use axum::{
    http::{Request, request::Parts},
    response::IntoResponse,
};
use tower_service::Service;

use super::{
    context::RequestContext,
    future::{InnerOutput, ResponseFuture},
    probe::Route,
    response::respond,
};
use crate::{
    client::Address,
    limiter::{Admission, Checkpoint, Reservation, Stop, Subject, Surroundings},
};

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
#[inline]
pub(super) fn pass<B: Send + 'static, N: Next<B>>(
    checkpoint: Checkpoint<'_>,
    route: Option<&Route>,
    client: Option<Address>,
    request: Request<B>,
    next: N,
) -> ResponseFuture<N::Future> {
    let (mut head, body) = request.into_parts();
    let mut taken = Reservation::empty();
    if let Err(stop) = checkpoint.admit(&mut Subject::new(&mut head, client), &mut taken) {
        return go_on(checkpoint, route, client, (head, body), next, (taken, stop));
    }
    let has_quota_headers = checkpoint.config.quota_headers.is_some();
    // Past a handler, only the response can need a record.
    let is_needed = route.is_some() || has_quota_headers || taken.awaits_response();
    let settlement =
        is_needed.then(|| RequestContext::of_mut(&mut head.extensions).record(taken, has_quota_headers));
    ResponseFuture::new(next.call(Request::from_parts(head, body)), settlement.flatten())
}

#[cold]
fn go_on<B: Send + 'static, N: Next<B>>(
    checkpoint: Checkpoint<'_>,
    route: Option<&Route>,
    client: Option<Address>,
    (mut head, body): (Parts, B),
    next: N,
    (taken, stop): (Reservation, Stop),
) -> ResponseFuture<N::Future> {
    let context = RequestContext::of_mut(&mut head.extensions);
    let (behind, innermost) = (Some(context.share()), context.config.clone());
    let ahead = route.map(|route| route.checkpoints_ahead(innermost, &head)).unwrap_or_default();
    let has_quota_headers = checkpoint.config.quota_headers.is_some();
    let admission = Admission::new(checkpoint, taken, Surroundings { behind, ahead });
    let next = next.detach();
    ResponseFuture::boxed(async move {
        let outcome = admission.finish(stop, &mut Subject::new(&mut head, client)).await;
        match outcome {
            Ok(taken) => {
                let settlement =
                    RequestContext::of_mut(&mut head.extensions).record(taken, has_quota_headers);
                ResponseFuture::new(next(Request::from_parts(head, body)), settlement).await
            }
            Err(rejection) => <N::Future as Future>::Output::answer(respond(rejection, head).await),
        }
    })
}
