//! The refusal of a gRPC call: a 200 with no body, and the status among its headers.

use axum::{
    http::{HeaderName, HeaderValue, Method, header::CONTENT_TYPE, request::Parts},
    response::Response,
};

use crate::{rejection::Rejection, store::Reason};

const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

const PERMISSION_DENIED: u16 = 7;
const RESOURCE_EXHAUSTED: u16 = 8;
const INTERNAL: u16 = 13;
const UNAVAILABLE: u16 = 14;

pub(super) struct Call {
    content_type: &'static str,
}

impl Call {
    /// Only a `POST` can be one. A proxy that asks with a `GET` whether to let a request in must never get a 200.
    pub fn of(request: &Parts) -> Option<Self> {
        let sent = request.headers.get(CONTENT_TYPE).filter(|_| request.method == Method::POST)?;
        let sent = sent.as_bytes().split(|byte| b"+; ".contains(byte)).next()?;
        let known = ["application/grpc", "application/grpc-web", "application/grpc-web-text"];
        known
            .into_iter()
            .find(|it| sent.eq_ignore_ascii_case(it.as_bytes()))
            .map(|content_type| Self { content_type })
    }

    /// The application's `own` response stands only if the client can read it.
    pub fn refusal(self, own: Option<Response>, rejection: &Rejection) -> Response {
        let mut response = own.filter(is_answer).unwrap_or_else(|| standard(rejection.reason()));
        let headers = response.headers_mut();
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(self.content_type));
        if let Some(millis) = rejection.retry_after().map(|wait| wait.as_micros().div_ceil(1000)) {
            headers.entry(PUSHBACK).or_insert(u64::try_from(millis).unwrap_or(u64::MAX).into());
        }
        response
    }
}

pub(super) fn is_answer(response: &Response) -> bool {
    response.headers().contains_key(STATUS)
}

fn standard(reason: Reason) -> Response {
    let code = match reason {
        Reason::Denied => PERMISSION_DENIED,
        Reason::Misconfigured => INTERNAL,
        Reason::StoreUnavailable => UNAVAILABLE,
        _ => RESOURCE_EXHAUSTED,
    };
    let mut response = Response::default();
    response.headers_mut().insert(STATUS, code.into());
    // No reason has a character that needs percent-encoding.
    response.headers_mut().extend(HeaderValue::try_from(reason.to_string()).ok().map(|text| (MESSAGE, text)));
    response
}
