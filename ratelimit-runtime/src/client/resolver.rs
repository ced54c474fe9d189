use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use axum::{
    extract::{ConnectInfo, connect_info::MockConnectInfo},
    http::{Extensions, HeaderMap, HeaderName, header::FORWARDED},
};

use super::{Address, Forwarding, Trust, forwarded};
use crate::warning::FirstTime;

/// Finds the peer where a server other than axum's has put it.
pub(crate) type PeerReader = Arc<dyn Fn(&Extensions) -> Option<IpAddr> + Send + Sync>;

/// Finds a request's client under one config.
pub(crate) struct Resolver {
    pub forwarding: Option<Forwarding>,
    peer: Option<PeerReader>,
    warning: FirstTime,
}

impl Resolver {
    pub fn new(forwarding: Option<Forwarding>, peer: Option<PeerReader>) -> Self {
        Self { forwarding, peer, warning: FirstTime::new() }
    }

    #[inline]
    pub fn client(&self, headers: &HeaderMap, extensions: &Extensions) -> Option<Address> {
        let own = self.peer.as_ref().and_then(|read| read(extensions));
        let peer = own.map(Address::from).or_else(|| peer(extensions));
        let client = match &self.forwarding {
            Some(forwarding) => forwarded::client(forwarding, peer, headers),
            None => peer,
        };
        if let Some(peer) = peer.filter(|peer| client == Some(*peer) && self.warning.is_to_come()) {
            self.watch_for_proxy(peer.ip(), headers);
        }
        client
    }

    /// Warns once if a peer that is taken for the client seems to be a proxy.
    #[inline]
    fn watch_for_proxy(&self, peer: IpAddr, headers: &HeaderMap) {
        static FORWARDING_HEADERS: [HeaderName; 3] =
            [HeaderName::from_static("x-forwarded-for"), FORWARDED, HeaderName::from_static("x-real-ip")];
        if is_private(peer)
            && let Some(header) = headers.keys().find(|name| FORWARDING_HEADERS.contains(name))
            && !self
                .forwarding
                .as_ref()
                .is_some_and(|forwarding| forwarding.accounts_for(peer.into(), headers))
        {
            // On Fly.io the last entry of `x-forwarded-for` is the app's own address.
            let (header, proxy) = if headers.contains_key("fly-client-ip") {
                ("fly-client-ip", "Proxy::hops(\"fly-client-ip\", 1)".into())
            } else {
                (header.as_str(), format!("Proxy::trusted(\"{header}\", [\"{peer}\"])"))
            };
            self.warning.warn(format_args!(
                "{peer} sent `{header}`, which is ignored, so all clients behind it share its limits. If it \
                 is your proxy, set `.proxy({proxy})`, or `[proxy]` in the config"
            ));
        }
    }

    /// What to do about a request that has no client.
    pub fn advice(&self) -> String {
        match &self.forwarding {
            Some(Forwarding { header, trust: Trust::Hops(_) | Trust::Peers { unix: true, .. } }) => format!(
                "It has no peer, and no address in `{header}`. Have the proxy set that header on every request; \
                 exempt any route that is called without the proxy, or send the header there too"
            ),
            _ => "Serve the app with `.into_make_service_with_connect_info::<SocketAddr>()`; in a test, add \
                  `MockConnectInfo` after the limiter's layer; on another server, such as tonic's, set \
                  `.peer_address(…)`; on a Unix socket, set `.proxy(Proxy::trusted(\"x-forwarded-for\", \
                  [\"unix\"]))` and have the proxy send that header"
                .into(),
        }
    }
}

#[inline]
fn peer(extensions: &Extensions) -> Option<Address> {
    match extensions.get::<ConnectInfo<SocketAddr>>() {
        Some(real) => Some(real.0.ip().into()),
        None => extensions.get::<MockConnectInfo<SocketAddr>>().map(|mock| mock.0.ip().into()),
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
