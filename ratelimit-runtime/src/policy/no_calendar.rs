//! Stands in for `calendar.rs` without that feature, so that a config which needs it is told so.

use std::time::Duration;

use crate::{algorithm::Rule, error::LimitError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dates;

#[expect(clippy::unused_self, reason = "the real ones have fields")]
impl Dates {
    pub const NONE: Self = Self;

    pub fn rule(self, _: u64, _: Duration) -> Result<Rule, LimitError> {
        Err(LimitError::NoCalendar)
    }

    pub fn describe(self, _: Duration) -> String {
        String::new()
    }

    pub fn or(self, _: Self) -> Self {
        self
    }
}
