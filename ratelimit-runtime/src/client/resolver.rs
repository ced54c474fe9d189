use std::net::{IpAddr, SocketAddr};

use axum::{
    extract::{ConnectInfo, connect_info::MockConnectInfo},
    http::{Extensions, HeaderMap, HeaderName, header::FORWARDED},
};

use super::{Address, Forwarding, forwarded};
use crate::warning::FirstTime;

/// Finds a request's client under one config.
pub(crate) struct Resolver {
    pub forwarding: Option<Forwarding>,
    warning: FirstTime,
}

impl Resolver {
    pub fn new(forwarding: Option<Forwarding>) -> Self {
        Self { forwarding, warning: FirstTime::new() }
    }

    #[inline]
    pub fn client(&self, headers: &HeaderMap, extensions: &Extensions) -> Option<Address> {
        let peer = peer(extensions);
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
            self.warning.warn(format_args!(
            "{peer} sent `{header}`, which is ignored, so all clients behind it share its limits. If it \
                 is your proxy, set `.proxy(Proxy::trusted(\"{header}\", [\"{peer}\"]))`, or `[proxy]` in the config"
        ));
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
