//! The Redis backend.
//!
//! One [`worker`] task takes the requests' jobs, and sends all that are waiting in one [`call`] of
//! the script. Its [`supervisor`] keeps a [`connection`], and keeps requests away from a server
//! that is failing.

mod call;
mod connection;
#[cfg(test)]
mod differential;
mod error;
mod holdings;
mod keys;
mod receipts;
mod servers;
mod store;
mod supervisor;
mod wire;
mod worker;

pub use error::RedisError;
pub use servers::RedisServers;
pub use store::RedisStore;
