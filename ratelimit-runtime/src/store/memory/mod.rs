//! The in-memory store: a sharded table from keys to their usage.
//!
//! Most keys are one [`word`] beside the key itself. A key that needs more (permits held, a
//! queue, a rule of its own, usage that does not pack) has a [`cell`].

mod access;
mod cell;
mod directory;
mod keys;
mod settings;
mod shard;
mod shortcut;
mod sweep;
mod table;
mod wait;
mod word;

pub(crate) use access::{Access, Granted};
pub(crate) use cell::{Cell, Legacy, Past};
pub(crate) use settings::TableSettings;
pub(crate) use sweep::{Census, CensusReport};
pub(crate) use table::Table;
