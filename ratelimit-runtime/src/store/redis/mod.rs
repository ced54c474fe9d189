//! The Redis backend.
//!
//! One [`worker`] task takes the requests' jobs, and sends all that are waiting in one [`call`] of
//! the script. Its [`supervisor`] keeps a [`connection`], and keeps requests away from a server
//! that is failing.

#[cfg_attr(not(feature = "admin"), expect(dead_code, reason = "only the admin router has reports"))]
mod board;
mod call;
mod commands;
mod connection;
#[cfg(test)]
mod differential;
mod error;
mod holdings;
mod keys;
mod receipts;
mod rulings;
mod servers;
mod store;
mod supervisor;
mod wire;
mod worker;

pub(crate) use board::Board;
pub use error::RedisError;
pub use servers::RedisServers;
pub use store::RedisStore;
