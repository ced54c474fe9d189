use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The prefix of IPv4-mapped addresses.
const MAPPED: u128 = 0xffff;
/// The well-known prefix under which NAT64 presents IPv4 clients.
const NAT64: u128 = 0x0064_ff9b << 64;

/// A client's address as one number, which unlike an `IpAddr` stays in registers.
///
/// An IPv4 client has one form however it arrived, or all that came through IPv6 would share a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address(pub u128);

impl Address {
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "the low 32 bits are the address")]
    pub fn ipv4(self) -> Option<Ipv4Addr> {
        (self.0 >> 32 == MAPPED).then(|| Ipv4Addr::from_bits(self.0 as u32))
    }

    pub fn ip(self) -> IpAddr {
        self.ipv4().map_or_else(|| Ipv6Addr::from_bits(self.0).into(), IpAddr::V4)
    }
}

impl From<IpAddr> for Address {
    #[inline]
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(v4) => MAPPED << 32 | u128::from(v4.to_bits()),
            IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64 => MAPPED << 32 | v6.to_bits() & 0xffff_ffff,
            IpAddr::V6(v6) => v6.to_bits(),
        })
    }
}
