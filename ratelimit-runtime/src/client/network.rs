//! Sets of addresses.

use std::{net::IpAddr, str::FromStr};

use ipnet::IpNet;

use super::address::Address;

/// A range in CIDR notation, or a single address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cidr(pub IpNet);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is neither an address nor a range such as \"10.0.0.0/8\"")]
pub(crate) struct BadCidr(String);

impl FromStr for Cidr {
    type Err = BadCidr;

    fn from_str(text: &str) -> Result<Self, BadCidr> {
        let range = text.trim();
        let range = range.parse().or_else(|_| range.parse::<IpAddr>().map(IpNet::from));
        let range = range.map_err(|_| BadCidr(text.into()))?;
        // Clients are unmapped before they are looked up, so ranges must be too.
        let unmapped = match (Address::from(range.addr()).ip(), range.prefix_len().checked_sub(96)) {
            (v4 @ IpAddr::V4(_), Some(prefix)) => IpNet::new(v4, prefix).ok(),
            _ => None,
        };
        Ok(Self(unmapped.unwrap_or(range)))
    }
}

/// Ranges that are sorted and do not overlap, for a binary search.
#[derive(Clone, Debug, Default)]
pub(crate) struct Networks {
    ipv4: Box<[(Address, Address)]>,
    /// Apart, so that a wide IPv6 range does not take in IPv4 clients.
    ipv6: Box<[(Address, Address)]>,
}

impl Networks {
    pub(crate) fn new(ranges: &[Cidr]) -> Self {
        let (mut ipv4, mut ipv6) = (Vec::new(), Vec::new());
        for range in IpNet::aggregate(&ranges.iter().map(|range| range.0).collect()) {
            match range {
                IpNet::V4(_) => ipv4.push((range.network().into(), range.broadcast().into())),
                IpNet::V6(v6) => {
                    ipv6.push((Address(v6.network().to_bits()), Address(v6.broadcast().to_bits())));
                }
            }
        }
        Self { ipv4: ipv4.into(), ipv6: ipv6.into() }
    }

    pub fn is_empty(&self) -> bool {
        self.ipv4.is_empty() && self.ipv6.is_empty()
    }

    #[inline]
    pub fn contains(&self, address: Address) -> bool {
        let ranges = if address.ipv4().is_some() { &self.ipv4 } else { &self.ipv6 };
        let candidate = ranges.partition_point(|(_, last)| *last < address);
        ranges.get(candidate).is_some_and(|(first, _)| *first <= address)
    }
}
