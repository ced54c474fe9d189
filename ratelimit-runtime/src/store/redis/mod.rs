//! The Redis backend.
//!
//! Requests hand [`job`]s to one [`worker`] task, which sends all that are waiting in one call of
//! `script.lua` over a [`connection`], and keeps them away from a server that is failing.

mod backend;
mod connection;
#[cfg(test)]
mod differential;
mod error;
mod job;
mod store;
mod wire;
mod worker;

pub use error::RedisError;
pub use store::RedisStore;
