//! Bans, blocks and overrides: what has been decided about single keys, beside their usage.
//!
//! Requests read the [`table`] in memory. A file or Redis takes its unsaved changes, and tells it of others'.

mod ruling;
#[cfg_attr(not(feature = "redis"), allow(dead_code, reason = "only Redis hears from other processes"))]
mod table;

pub(crate) use ruling::{Change, Label, Numbers, Ruling, Whose};
pub(crate) use table::Rulings;
