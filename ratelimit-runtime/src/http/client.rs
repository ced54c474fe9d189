//! Who the client is.

use std::net::{IpAddr, SocketAddr};

use axum::{
    extract::{ConnectInfo, FromRequestParts, connect_info::MockConnectInfo},
    http::{Extensions, HeaderMap, HeaderName, header::FORWARDED, request::Parts},
};

use super::{coverage::Coverage, forwarded};
use crate::{
    policy::{Address, RateLimiter, Rejection, Settings, Throttle, complain},
    store::Reason,
};

/// Extracts the address that the limiter takes for the client's, before IPv6 grouping.
///
/// The request must have passed [`RateLimiter::layer`], and have an address; otherwise it gets a
/// 500, and the cause is logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientIp(pub IpAddr);

impl<S: Sync> FromRequestParts<S> for ClientIp {
    type Rejection = Rejection;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Rejection> {
        static COMPLAINTS: Throttle = Throttle::new();
        let client = Coverage::of(&head.extensions)
            .and_then(|coverage| address(&coverage.settings, &head.headers, &head.extensions));
        client.map(|client| Self(client.ip())).ok_or_else(|| {
            let fix = "add `.layer(limiter.layer())` after the route, and serve the app with \
                       `.into_make_service_with_connect_info::<SocketAddr>()`";
            complain(&COMPLAINTS, format_args!("`ClientIp` has no address to extract: {fix}"));
            Rejection::without_limit("", Reason::Misconfigured)
        })
    }
}

#[cfg(feature = "aide")]
impl aide::OperationInput for ClientIp {}

#[inline]
pub(super) fn address(settings: &Settings, headers: &HeaderMap, extensions: &Extensions) -> Option<Address> {
    let peer = peer(extensions);
    match &settings.forwarding {
        Some(forwarding) => forwarded::client(forwarding, peer, headers),
        None => peer,
    }
}

#[inline]
fn peer(extensions: &Extensions) -> Option<Address> {
    match extensions.get::<ConnectInfo<SocketAddr>>() {
        Some(real) => Some(real.0.ip().into()),
        None => extensions.get::<MockConnectInfo<SocketAddr>>().map(|mock| mock.0.ip().into()),
    }
}

/// Warns once if requests seem to come through a proxy that the limiter was not told of.
#[inline]
pub(super) fn watch_for_proxy(
    limiter: &RateLimiter,
    settings: &Settings,
    headers: &HeaderMap,
    extensions: &Extensions,
) {
    static FORWARDING_HEADERS: [HeaderName; 3] =
        [HeaderName::from_static("x-forwarded-for"), FORWARDED, HeaderName::from_static("x-real-ip")];
    let warning = &limiter.0.proxy_warning;
    if settings.forwarding.is_none()
        && warning.is_to_come()
        && let Some(peer) = peer(extensions).map(Address::ip).filter(is_private)
        && let Some(header) = headers.keys().find(|name| FORWARDING_HEADERS.contains(name))
        && warning.take()
    {
        tracing::warn!(
            target: "ratelimit",
            "{peer} sent `{header}`, which is ignored, so all clients behind it share its limits. If it \
             is your proxy, set `.proxy(Proxy::trusted(\"{header}\", [\"{peer}\"]))`, or `[proxy]` in the config"
        );
    }
}

fn is_private(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let carrier_grade = v4.to_bits() >> 22 == 0x6440_0000 >> 22;
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || carrier_grade
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}
