use std::str::FromStr;

use axum::http::{HeaderMap, HeaderName};

use super::{
    address::Address,
    network::{BadCidr, Cidr, Networks},
};

/// The proxies in front of the server, and the one header in which they name the client.
///
/// The header may be `x-forwarded-for`, `forwarded`, or one that holds a single address, such as
/// `x-real-ip`. It is read from the right, so what a client writes there itself gains it nothing.
#[derive(Clone, Debug)]
#[must_use]
pub struct Proxy(pub(crate) Result<Forwarding, Vec<String>>);

/// A [`Proxy`] that has been checked.
#[derive(Clone, Debug)]
pub(crate) struct Forwarding {
    pub header: HeaderName,
    pub trust: Trust,
}

#[derive(Clone, Debug)]
pub(crate) enum Trust {
    Peers { networks: Networks, unix: bool },
    Hops(usize),
}

/// An entry in the list of trusted proxies.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Peer {
    Range(Cidr),
    Unix,
}

impl FromStr for Peer {
    type Err = BadCidr;

    fn from_str(text: &str) -> Result<Self, BadCidr> {
        if text == "unix" { Ok(Self::Unix) } else { text.parse().map(Self::Range) }
    }
}

impl Proxy {
    /// Believes the header as far as it was written by these addresses or CIDR ranges.
    ///
    /// The entry `"unix"` trusts connections that have no address, as on a Unix socket.
    pub fn trusted(header: &str, proxies: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let mut faults = Vec::new();
        let mut parse =
            |text: &str| text.parse().map_err(|error: BadCidr| faults.push(error.to_string())).ok();
        let peers: Vec<_> = proxies.into_iter().filter_map(|proxy| parse(proxy.as_ref())).collect();
        Self::checked(header, Trust::peers(&peers), faults)
    }

    /// Takes the header's entry that is `hops` from the right, from 1 to 64.
    ///
    /// The peer is not checked, so the server must be out of reach except through the proxies.
    pub fn hops(header: &str, hops: usize) -> Self {
        Self::checked(header, Trust::hops(hops), Vec::new())
    }

    fn checked(header: &str, trust: Result<Trust, String>, mut faults: Vec<String>) -> Self {
        let name = header.parse().map_err(|_| faults.push(format!("{header:?} is not a header name")));
        match (name, trust.map_err(|fault| faults.push(fault))) {
            (Ok(header), Ok(trust)) if faults.is_empty() => Self(Ok(Forwarding { header, trust })),
            _ => Self(Err(faults)),
        }
    }
}

impl Forwarding {
    /// Whether it is no oversight that `peer` passes for the client: its header says so, or no
    /// proxy is trusted on purpose.
    pub fn accounts_for(&self, peer: Address, headers: &HeaderMap) -> bool {
        match &self.trust {
            Trust::Peers { networks, unix: false } if networks.is_empty() => true,
            Trust::Peers { networks, .. } => networks.contains(peer) && headers.contains_key(&self.header),
            Trust::Hops(hops) => *hops == 1 && headers.contains_key(&self.header),
        }
    }
}

impl Trust {
    /// No walk through a header reads more entries than this.
    pub const MAX_HOPS: usize = 64;

    pub(crate) fn peers(peers: &[Peer]) -> Result<Self, String> {
        let ranges = peers.iter().filter_map(|peer| match peer {
            Peer::Range(range) => Some(*range),
            Peer::Unix => None,
        });
        let ranges: Vec<_> = ranges.collect();
        if let Some(Cidr(all)) = ranges.iter().find(|range| range.0.prefix_len() == 0) {
            return Err(format!(
                "trusting {all} would let every client choose its own address; list the proxies, or count hops"
            ));
        }
        Ok(Self::Peers { networks: Networks::new(&ranges), unix: ranges.len() < peers.len() })
    }

    pub(crate) fn hops(hops: usize) -> Result<Self, String> {
        if (1..=Self::MAX_HOPS).contains(&hops) {
            Ok(Self::Hops(hops))
        } else {
            Err(format!("`hops` is {hops}, and must be from 1 to {}", Self::MAX_HOPS))
        }
    }
}
