//! Who the client is.

use std::net::{IpAddr, SocketAddr};

use axum::{
    extract::{ConnectInfo, FromRequestParts, connect_info::MockConnectInfo},
    http::{Extensions, HeaderMap, HeaderName, header::FORWARDED, request::Parts},
};

use super::forwarded;
use crate::{
    policy::{Address, Rejection, Settings, Throttle, Trail, complain},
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
        let client = Trail::of(&head.extensions)
            .and_then(|trail| address(trail.settings()?, &head.headers, &head.extensions));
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
    let client = match &settings.forwarding {
        Some(forwarding) => forwarded::client(forwarding, peer, headers),
        None => peer,
    };
    if let Some(peer) = peer.filter(|peer| client == Some(*peer) && settings.proxy_warning.is_to_come()) {
        watch_for_proxy(settings, peer.ip(), headers);
    }
    client
}

#[inline]
fn peer(extensions: &Extensions) -> Option<Address> {
    match extensions.get::<ConnectInfo<SocketAddr>>() {
        Some(real) => Some(real.0.ip().into()),
        None => extensions.get::<MockConnectInfo<SocketAddr>>().map(|mock| mock.0.ip().into()),
    }
}

/// Warns once if a peer that is taken for the client seems to be a proxy.
#[inline]
fn watch_for_proxy(settings: &Settings, peer: IpAddr, headers: &HeaderMap) {
    static FORWARDING_HEADERS: [HeaderName; 3] =
        [HeaderName::from_static("x-forwarded-for"), FORWARDED, HeaderName::from_static("x-real-ip")];
    if is_private(peer)
        && let Some(header) = headers.keys().find(|name| FORWARDING_HEADERS.contains(name))
        && !settings
            .forwarding
            .as_ref()
            .is_some_and(|forwarding| forwarding.accounts_for(peer.into(), headers))
    {
        settings.proxy_warning.warn(format_args!(
            "{peer} sent `{header}`, which is ignored, so all clients behind it share its limits. If it \
             is your proxy, set `.proxy(Proxy::trusted(\"{header}\", [\"{peer}\"]))`, or `[proxy]` in the config"
        ));
    }
}

#[inline]
fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let carrier_grade = v4.to_bits() >> 22 == 0x6440_0000 >> 22;
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || carrier_grade
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}
