//! Usage that is shared with other processes, whatever keeps it.
//!
//! This process has one [`view`] of each shared key: the backend's last [`record`] of it, and the
//! [`changes`] that have yet to get there. The [`store`] asks the backend over a [`link`], and
//! decides by the view when no answer comes, or when the key has permits that were taken [`ahead`].

mod action;
mod ahead;
mod ask;
mod changes;
mod exchange;
mod lineup;
mod link;
mod record;
mod store;
mod view;
mod views;

#[cfg(all(test, feature = "redis"))]
pub(super) use action::Item;
pub(super) use ask::Ask;
pub(crate) use lineup::{Lineup, Shared};
#[cfg(feature = "redis")]
pub use store::OnOutage;
pub(super) use store::Taken;
pub(crate) use store::{Freshness, Remote};
pub(super) use view::View;
#[cfg(feature = "redis")]
pub(super) use {
    action::Action,
    exchange::Exchange,
    link::{Entry, Job, Link, Mail, Outcome},
    record::{Record, Tally},
    view::{Name, Reading, Timing},
};
