//! The way back: a checkpoint settles what it took by the response.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use axum::response::{IntoResponse, Response};
use pin_project_lite::pin_project;

use super::{body::hold_until_end, quota_headers, relay::Relay};
use crate::{
    limiter::{Booking, Bookings},
    rejection::Rejection,
};

/// The future of an [`Endpoint`](crate::Endpoint)'s function, whose own type has no name.
pub type HandlerFuture<R> = Pin<Box<dyn Future<Output = R> + Send>>;

/// What a service or a handler ends with.
pub trait InnerOutput {
    type Output;

    fn into_output(self) -> Self::Output;
    fn response(output: &mut Self::Output) -> Option<&mut Response>;
    fn answer(response: Response) -> Self::Output;
}

impl InnerOutput for Response {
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

impl<R: IntoResponse, E> InnerOutput for Result<R, E> {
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

type Output<F> = <<F as Future>::Output as InnerOutput>::Output;

pin_project! {
    /// The future of a [`RateLimitService`](crate::RateLimitService) or an [`Endpoint`](crate::Endpoint).
    pub struct ResponseFuture<F> where F: Future, F::Output: InnerOutput {
        #[pin]
        state: State<F, Output<F>>,
    }
}

pin_project! {
    #[project = Projected]
    enum State<F, T> {
        Admitted { #[pin] response: F, settlement: Option<Settlement> },
        // A refusal, or an admission that has to wait.
        Boxed { response: Pin<Box<dyn Future<Output = T> + Send>> },
        Restated { response: HandlerFuture<Response> },
    }
}

impl<F: Future<Output: InnerOutput>> ResponseFuture<F> {
    #[inline]
    pub(super) fn new(response: F, settlement: Option<Settlement>) -> Self {
        Self { state: State::Admitted { response, settlement } }
    }

    pub(super) fn boxed(response: impl Future<Output = Output<F>> + Send + 'static) -> Self {
        Self { state: State::Boxed { response: Box::pin(response) } }
    }
}

impl<F: Future<Output: InnerOutput>> Future for ResponseFuture<F> {
    type Output = Output<F>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.as_mut().project().state.project() {
            Projected::Admitted { response, settlement: None } => {
                response.poll(cx).map(InnerOutput::into_output)
            }
            Projected::Admitted { response, settlement } => {
                let mut output = ready!(response.poll(cx)).into_output();
                if let (Some(settlement), Some(response)) =
                    (settlement.take(), F::Output::response(&mut output))
                    && let Some(restated) = settlement.finish(response)
                {
                    self.set(Self { state: State::Restated { response: restated } });
                    return self.poll(cx);
                }
                Poll::Ready(output)
            }
            Projected::Boxed { response } => response.as_mut().poll(cx),
            Projected::Restated { response } => response.as_mut().poll(cx).map(F::Output::answer),
        }
    }
}

impl<F: Future<Output: InnerOutput>> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

/// One checkpoint's booking, among a request's. If dropped, it concludes with no response.
pub(super) struct Settlement {
    bookings: Bookings,
    /// `None` once it has concluded.
    index: Option<usize>,
    writes_quota: bool,
    relay: Option<Relay>,
}

impl Settlement {
    pub fn new(bookings: Bookings, index: usize, writes_quota: bool, relay: Option<Relay>) -> Self {
        Self { bookings, index: Some(index), writes_quota, relay }
    }

    /// Returns what is to take the place of a refusal by hand.
    fn finish(mut self, response: &mut Response) -> Option<HandlerFuture<Response>> {
        let mut bookings = self.bookings.lock();
        let permits = self.index.take().map(|index| bookings[index].conclude(Some(response)));
        if self.writes_quota
            && quota_headers::suit(response)
            && let Some((format, policy, quota)) = Booking::tightest(&bookings)
        {
            quota_headers::write(response.headers_mut(), format, policy, &quota);
        }
        hold_until_end(response.body_mut(), permits.unwrap_or_default());
        let (relay, rejection) = (self.relay.take()?, response.extensions_mut().remove::<Rejection>()?);
        Some(Box::pin(relay.restate(rejection, std::mem::take(response), self.bookings.clone())))
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        if let Some(index) = self.index {
            self.bookings.lock()[index].conclude(None);
        }
    }
}
