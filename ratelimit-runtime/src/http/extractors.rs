//! What a handler can ask of the limiter.

use std::net::IpAddr;

use axum::{extract::FromRequestParts, http::request::Parts};

use super::context::RequestContext;
use crate::{
    limiter::Reservation,
    observe::{Throttle, complain},
    rejection::Rejection,
    store::Reason,
};

/// Extracts the address that the limiter takes for the client's, before IPv6 grouping.
///
/// The request must have passed [`RateLimiter::layer`](crate::RateLimiter::layer), and have an
/// address; otherwise it gets a 500, and the cause is logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientIp(pub IpAddr);

impl<S: Sync> FromRequestParts<S> for ClientIp {
    type Rejection = Rejection;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Rejection> {
        static COMPLAINTS: Throttle = Throttle::new();
        let client = RequestContext::of(&head.extensions)
            .and_then(|context| context.client(&head.headers, &head.extensions));
        client.map(|client| Self(client.ip())).ok_or_else(|| {
            let fix = "add `.layer(limiter.layer())` after the route, and serve the app with \
                       `.into_make_service_with_connect_info::<SocketAddr>()`";
            complain(&COMPLAINTS, format_args!("`ClientIp` has no address to extract: {fix}"));
            Rejection::without_limit("", Reason::Misconfigured)
        })
    }
}

/// The request must have passed [`RateLimiter::layer`](crate::RateLimiter::layer); otherwise it gets a 500.
impl<S: Sync> FromRequestParts<S> for Reservation {
    type Rejection = Rejection;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Rejection> {
        static COMPLAINTS: Throttle = Throttle::new();
        head.extensions.get_mut().and_then(RequestContext::reservation).ok_or_else(|| {
            let fix = "add `.layer(limiter.layer())` after the route";
            complain(&COMPLAINTS, format_args!("there is no `Reservation` to extract: {fix}"));
            Rejection::without_limit("", Reason::Misconfigured)
        })
    }
}
