//! The response to a refused request.

use axum::{
    body::Body,
    http::{
        HeaderValue, StatusCode,
        header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER},
        request::Parts,
    },
    response::{IntoResponse, Response},
};

use super::{grpc, quota_headers};
use crate::{
    algorithm::whole_seconds,
    rejection::{Announcement, Rejection},
    store::Reason,
};

/// What [`document`] would write for the refusal that a flood gets.
const LIMIT_REACHED: &str = r#"{"type":"about:blank","title":"Too Many Requests","status":429,"detail":"the rate limit was reached"}"#;

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let mut response = Response::new(document(self.status, self.reason()));
        *response.status_mut() = self.status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, const { HeaderValue::from_static("application/problem+json") });
        response = complete(response, &self);
        if self.by_hand.is_some() {
            // For the layer's relay.
            response.extensions_mut().insert(self);
        }
        response
    }
}

/// An RFC 9457 problem document. Nothing in it comes from the request, or needs escaping.
fn document(status: StatusCode, reason: Reason) -> Body {
    if (status, reason) == (StatusCode::TOO_MANY_REQUESTS, Reason::LimitReached) {
        return LIMIT_REACHED.into();
    }
    let (title, status) = (status.canonical_reason().unwrap_or("Refused"), status.as_u16());
    format!(r#"{{"type":"about:blank","title":"{title}","status":{status},"detail":"{reason}"}}"#).into()
}

/// The application's own response, if it writes one.
pub(super) async fn respond(mut rejection: Rejection, request: Parts) -> Response {
    let grpc = grpc::Call::of(&request);
    let own = match rejection.responder.take() {
        Some(responder) => Some(responder(rejection.clone(), request).await),
        None => None,
    };
    match (grpc, own) {
        (Some(call), own) => complete(call.refusal(own, &rejection), &rejection),
        (None, Some(own)) => complete(own, &rejection),
        (None, None) => rejection.into_response(),
    }
}

/// Adds what every refusal needs, whoever wrote the response.
pub(super) fn complete(mut response: Response, rejection: &Rejection) -> Response {
    if response.status() == StatusCode::OK && !grpc::is_answer(&response) {
        *response.status_mut() = rejection.status;
    }
    let headers = response.headers_mut();
    headers.entry(CACHE_CONTROL).or_insert(const { HeaderValue::from_static("no-store") });
    if let Some(wait) = rejection.retry_after() {
        // Some clients take zero to mean at once, and others to mean a wait of their own.
        headers.entry(RETRY_AFTER).or_insert_with(|| whole_seconds(wait).max(1).into());
    }
    if let Some(Announcement { format, policy, quota }) = rejection.announcement.as_deref()
        && quota_headers::suit(&response)
    {
        quota_headers::write(response.headers_mut(), *format, policy, quota);
    }
    response.extensions_mut().insert(quota_headers::Final);
    response
}
