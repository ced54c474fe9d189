//! Who the client is: the connection's peer, or whom a trusted proxy names.

mod address;
mod forwarded;
mod network;
mod proxy;
mod resolver;

pub(crate) use address::Address;
pub(crate) use network::{BadCidr, Cidr, Networks};
pub use proxy::Proxy;
pub(crate) use proxy::{Forwarding, Peer, Trust};
pub(crate) use resolver::{PeerReader, Resolver};
