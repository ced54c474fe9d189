//! Lets in only operators, and their changes only from the router's own site.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{
        HeaderValue,
        header::{CACHE_CONTROL, HOST, ORIGIN, X_CONTENT_TYPE_OPTIONS},
        request::Parts,
        uri::Authority,
    },
    middleware::Next,
    response::Response,
};

use super::failure::Failure;

pub(super) type Identify = Arc<dyn Fn(&Parts) -> Option<String> + Send + Sync>;

#[derive(Clone)]
pub(super) struct Operator(pub String);

pub(super) async fn check(
    State(identify): State<Identify>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let (mut head, body) = request.into_parts();
    let operator = Operator(identify(&head).ok_or(Failure::NotAnOperator)?);
    if !head.method.is_safe() && is_cross_site(&head) {
        return Err(Failure::CrossSite);
    }
    head.extensions.insert(operator);
    let mut response = next.run(Request::from_parts(head, body)).await;
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}

/// Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback, but `Origin` with every POST.
fn is_cross_site(Parts { headers, uri, .. }: &Parts) -> bool {
    if let Some(site) = headers.get("sec-fetch-site") {
        return site != "same-origin";
    }
    let host =
        headers.get(HOST).and_then(|host| host.to_str().ok()).or(uri.authority().map(Authority::as_str));
    headers.get(ORIGIN).is_some_and(|origin| {
        let origin = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
        origin.zip(host).is_none_or(|((_, origin), host)| !origin.eq_ignore_ascii_case(host))
    })
}
