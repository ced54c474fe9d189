//! One request against the settings.
//!
//! An [`order`] says which policies apply. A [`plain`] one is spent at once. Otherwise a [`check`]
//! gets the plans' [`choices`], draws up a [`bill`], and ends in an [`admission`] or a rejection.
//! Checks further in learn of it from the request's [`trail`]. A [`handle`] runs the same check by hand.

mod admission;
mod bill;
mod check;
mod choices;
mod deposit;
mod handle;
mod order;
mod plain;
mod trail;
mod waiting;

pub(crate) use admission::Admission;
pub(crate) use check::Check;
pub(crate) use choices::Choices;
pub(crate) use deposit::{Deposit, Lifts};
pub use handle::{ManualKey, PolicyHandle, Reservation};
pub(crate) use order::{Order, Purpose, Target};
pub(crate) use trail::{Paid, Trail};
