//! Sets of addresses.

use std::{
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use ipnet::IpNet;

/// The well-known prefix under which NAT64 presents IPv4 clients.
const NAT64: u128 = 0x0064_ff9b << 96;

/// Gives an IPv4 client its own address back, or all of them would share one IPv6 prefix.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "the low 32 bits are the address")]
pub(crate) fn unmap(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64 >> 32 => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// A range in CIDR notation, or a single address.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cidr(pub IpNet);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is neither an address nor a range such as \"10.0.0.0/8\"")]
pub(super) struct BadCidr(String);

impl FromStr for Cidr {
    type Err = BadCidr;

    fn from_str(text: &str) -> Result<Self, BadCidr> {
        let range = text.trim();
        let range = range.parse().or_else(|_| range.parse::<IpAddr>().map(IpNet::from));
        let range = range.map_err(|_| BadCidr(text.into()))?;
        // Clients are unmapped before they are looked up, so ranges must be too.
        let unmapped = match (unmap(range.addr()), range.prefix_len().checked_sub(96)) {
            (v4 @ IpAddr::V4(_), Some(prefix)) => IpNet::new(v4, prefix).ok(),
            _ => None,
        };
        Ok(Self(unmapped.unwrap_or(range)))
    }
}

/// Ranges that are sorted and do not overlap, for a binary search.
#[derive(Clone, Debug, Default)]
pub(crate) struct Networks(Box<[(IpAddr, IpAddr)]>);

impl Networks {
    pub(super) fn new(ranges: &[Cidr]) -> Self {
        let merged = IpNet::aggregate(&ranges.iter().map(|range| range.0).collect());
        let mut bounds: Box<[_]> = merged.iter().map(|range| (range.network(), range.broadcast())).collect();
        bounds.sort_unstable();
        Self(bounds)
    }

    #[inline]
    pub fn contains(&self, address: IpAddr) -> bool {
        let candidate = self.0.partition_point(|(_, last)| *last < address);
        self.0.get(candidate).is_some_and(|(first, _)| *first <= address)
    }
}
