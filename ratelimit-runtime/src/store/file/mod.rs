//! Keeps the usage that is in memory in a file too.
//!
//! Requests only note in a counter's journal which keys changed. The [`writer`]'s thread appends those
//! to a log in the [`database`], in the [`format`], and now and then starts the log anew with all keys.

mod database;
mod error;
mod format;
mod store;
mod writer;

pub use error::FileError;
pub use store::FileStore;
pub(crate) use writer::{Kept, Role, Writer};
