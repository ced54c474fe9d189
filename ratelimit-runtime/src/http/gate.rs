//! Checks a request, and then answers it or sends it on.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum::{
    http::{Request, request::Parts},
    response::{IntoResponse, Response},
};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{body::hold_until_end, client, prepaid::Deposit, quota_headers, response};
use crate::policy::{Admission, Check, Order, Purpose, Settings, Subject, Target};

/// What lies behind a gate.
pub(super) trait Next<B> {
    type Future: Future<Output: Reply> + Send + 'static;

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
        let mut ready = std::mem::replace(self, self.clone());
        move |request| Service::call(&mut ready, request)
    }
}

/// What a service or a handler ends with.
pub trait Reply {
    type Output;

    fn finish(self, change: impl FnOnce(Response) -> Response) -> Self::Output;
    fn answer(response: Response) -> Self::Output;
}

impl Reply for Response {
    type Output = Self;

    #[inline]
    fn finish(self, change: impl FnOnce(Self) -> Self) -> Self {
        change(self)
    }

    fn answer(response: Self) -> Self {
        response
    }
}

impl<R: IntoResponse, E> Reply for Result<R, E> {
    type Output = Result<Response, E>;

    #[inline]
    fn finish(self, change: impl FnOnce(Response) -> Response) -> Self::Output {
        self.map(|response| change(response.into_response()))
    }

    fn answer(response: Response) -> Self::Output {
        Ok(response)
    }
}

type Output<F> = <<F as Future>::Output as Reply>::Output;

pin_project! {
    /// The response to a request that met a gate.
    pub struct Gated<F> where F: Future, F::Output: Reply {
        #[pin]
        state: State<F, Output<F>>,
    }
}

pin_project! {
    #[project = Projected]
    enum State<F, T> {
        Admitted { #[pin] response: F, unfinished: Option<Unfinished> },
        Answered { response: Option<Response> },
        Waiting { response: Pin<Box<dyn Future<Output = T> + Send>> },
    }
}

/// The part of an admission that has to wait for the response.
enum Unfinished {
    Charged(Admission),
    Prepaid(Deposit),
}

/// Admits a request in the commonest case, without taking it apart. If not, nothing was spent, and
/// the request must meet the [`gate`].
#[inline]
pub(super) fn passes_plainly<B>(settings: &Settings, target: &Target, request: &Request<B>) -> bool {
    let (headers, extensions) = (request.headers(), request.extensions());
    settings
        .plain_limit(target)
        .is_some_and(|limit| limit.admits(client::address(settings, headers, extensions), headers))
}

#[inline(never)]
pub(super) fn gate<B, N>(
    settings: Arc<Settings>,
    order: Order,
    request: Request<B>,
    next: N,
) -> Gated<N::Future>
where
    B: Send + 'static,
    N: Next<B>,
{
    let (mut head, body) = request.into_parts();
    if !Check::is_immediate(&settings, &order) {
        let next = next.detach();
        return Gated::waiting(async move {
            match check(&settings, &order, &mut head).run().await {
                Ok(admission) => {
                    drop(settings);
                    let unfinished = Unfinished::of(admission, &order, &mut head);
                    Gated::admitted(next(Request::from_parts(head, body)), unfinished).await
                }
                Err(rejection) => Gated::<N::Future>::refused(rejection, head).await,
            }
        });
    }
    match check(&settings, &order, &mut head).now() {
        Ok(admission) => {
            let unfinished = Unfinished::of(admission, &order, &mut head);
            Gated::admitted(next.call(Request::from_parts(head, body)), unfinished)
        }
        Err(rejection) => Gated::refused(rejection, head),
    }
}

#[inline]
fn check<'a>(settings: &'a Settings, order: &'a Order, head: &'a mut Parts) -> Check<'a> {
    let client = client::address(settings, &head.headers, &head.extensions);
    let subject = Subject { request: Some(head), client, text: None };
    Check { settings, order, subject }
}

impl<F: Future<Output: Reply> + Send + 'static> Gated<F> {
    /// For a request that had nothing to be checked against.
    #[inline]
    pub(super) fn open(response: F) -> Self {
        Self::admitted(response, None)
    }

    #[inline]
    fn admitted(response: F, unfinished: Option<Unfinished>) -> Self {
        Self { state: State::Admitted { response, unfinished } }
    }

    pub(super) fn refused(mut rejection: crate::Rejection, head: Parts) -> Self {
        let Some(responder) = rejection.responder.take() else {
            let response = Some(rejection.into_response());
            return Self { state: State::Answered { response } };
        };
        let custom = responder(rejection.clone(), head);
        Self::waiting(async move { F::Output::answer(response::complete(custom.await, &rejection)) })
    }

    fn waiting(response: impl Future<Output = Output<F>> + Send + 'static) -> Self {
        Self { state: State::Waiting { response: Box::pin(response) } }
    }
}

impl<F: Future<Output: Reply>> Future for Gated<F> {
    type Output = Output<F>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            Projected::Admitted { response, unfinished } => {
                Poll::Ready(ready!(response.poll(cx)).finish(|response| match unfinished.take() {
                    Some(unfinished) => unfinished.finish(response),
                    None => response,
                }))
            }
            Projected::Answered { response } => {
                response.take().map_or(Poll::Pending, |response| Poll::Ready(F::Output::answer(response)))
            }
            Projected::Waiting { response } => response.as_mut().poll(cx),
        }
    }
}

impl Unfinished {
    #[inline]
    fn of(admission: Admission, order: &Order, head: &mut Parts) -> Option<Self> {
        match order.purpose {
            _ if admission.is_empty() => None,
            Purpose::Prepay { .. } => {
                let is_global = matches!(order.target, Target::Global);
                Some(Self::Prepaid(Deposit::make(&mut head.extensions, admission, is_global)))
            }
            _ => Some(Self::Charged(admission)),
        }
    }

    fn finish(self, mut response: Response) -> Response {
        let mut admission = match self {
            Self::Charged(admission) => admission,
            Self::Prepaid(deposit) => deposit.take(),
        };
        if let Some(tightest) = admission.conclude(&response) {
            quota_headers::offer(&mut response, &tightest);
        }
        if admission.holds_permits() {
            return response.map(|body| hold_until_end(body, admission));
        }
        response
    }
}
