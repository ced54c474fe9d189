//! Checks a request, and then answers it or sends it on.

use std::{
    mem,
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

use super::{body::hold_until_end, client, quota_headers, response};
use crate::policy::{
    Admission, Check, Choices, Deposit, Order, Paid, Purpose, Settings, Subject, Target, Trail,
};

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
        let mut ready = mem::replace(self, self.clone());
        move |request| Service::call(&mut ready, request)
    }
}

/// What a service or a handler ends with.
pub trait Reply {
    type Output;

    fn into_output(self) -> Self::Output;
    fn response(output: &mut Self::Output) -> Option<&mut Response>;
    fn answer(response: Response) -> Self::Output;
}

impl Reply for Response {
    type Output = Self;

    #[inline]
    fn into_output(self) -> Self {
        self
    }

    fn response(output: &mut Self) -> Option<&mut Self> {
        Some(output)
    }

    fn answer(response: Self) -> Self {
        response
    }
}

impl<R: IntoResponse, E> Reply for Result<R, E> {
    type Output = Result<Response, E>;

    #[inline]
    fn into_output(self) -> Self::Output {
        self.map(R::into_response)
    }

    fn response(output: &mut Self::Output) -> Option<&mut Response> {
        output.as_mut().ok()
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
        // A refusal, or a check that has to wait.
        Boxed { response: Pin<Box<dyn Future<Output = T> + Send>> },
    }
}

/// The part of an admission that has to wait for the response.
enum Unfinished {
    /// `is_inner` if a gate further out has quota headers too.
    Charged {
        admission: Admission,
        is_inner: bool,
    },
    Prepaid(Deposit),
}

/// Admits a request in the commonest case, without taking it apart. If not, nothing was spent, and
/// the request must meet the [`gate`].
#[inline]
pub(super) fn admit_plainly<B>(settings: &Settings, target: &Target, request: &Request<B>) -> Option<Paid> {
    let (headers, extensions) = (request.headers(), request.extensions());
    settings.plain_limit(target)?.admit(client::address(settings, headers, extensions), headers)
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
    let mut choices = Choices::default();
    match check(&settings, &order, &mut head).now(&mut choices) {
        Some(Ok(admission)) => {
            let unfinished = Unfinished::of(admission, &order, &mut head);
            Gated::admitted(next.call(Request::from_parts(head, body)), unfinished)
        }
        Some(Err(rejection)) => Gated::refused(rejection, head),
        None => {
            let next = next.detach();
            Gated::boxed(async move {
                match check(&settings, &order, &mut head).run(choices).await {
                    Ok(admission) => {
                        drop(settings);
                        let unfinished = Unfinished::of(admission, &order, &mut head);
                        Gated::admitted(next(Request::from_parts(head, body)), unfinished).await
                    }
                    Err(rejection) => Gated::<N::Future>::refused(rejection, head).await,
                }
            })
        }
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
            let response = rejection.into_response();
            return Self::boxed(async { F::Output::answer(response) });
        };
        let custom = responder(rejection.clone(), head);
        Self::boxed(async move { F::Output::answer(response::complete(custom.await, &rejection)) })
    }

    fn boxed(response: impl Future<Output = Output<F>> + Send + 'static) -> Self {
        Self { state: State::Boxed { response: Box::pin(response) } }
    }
}

impl<F: Future<Output: Reply>> Future for Gated<F> {
    type Output = Output<F>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            Projected::Admitted { response, unfinished: None } => response.poll(cx).map(Reply::into_output),
            Projected::Admitted { response, unfinished } => {
                let mut output = ready!(response.poll(cx)).into_output();
                if let (Some(unfinished), Some(response)) =
                    (unfinished.take(), F::Output::response(&mut output))
                {
                    unfinished.finish(response);
                }
                Poll::Ready(output)
            }
            Projected::Boxed { response } => response.as_mut().poll(cx),
        }
    }
}

impl Unfinished {
    #[inline]
    fn of(admission: Admission, order: &Order, head: &mut Parts) -> Option<Self> {
        if admission.is_empty() {
            return None;
        }
        if let Purpose::Prepay { .. } = order.purpose {
            let is_global = matches!(order.target, Target::Global);
            return Some(Self::Prepaid(
                Trail::of_mut(&mut head.extensions).deposits.add(admission, is_global),
            ));
        }
        let is_inner = admission.has_announcement()
            && mem::replace(&mut Trail::of_mut(&mut head.extensions).offers_quota, true);
        Some(Self::Charged { admission, is_inner })
    }

    fn finish(self, response: &mut Response) {
        let (mut admission, is_inner) = match self {
            Self::Charged { admission, is_inner } => (admission, is_inner),
            Self::Prepaid(deposit) => (deposit.take(), false),
        };
        if let Some(tightest) = admission.conclude(response) {
            quota_headers::offer(response, &tightest, is_inner);
        }
        if admission.holds_permits() {
            hold_until_end(response.body_mut(), admission);
        }
    }
}
