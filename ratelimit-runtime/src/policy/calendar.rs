//! Calendar quotas as the user declares them.

use std::time::{Duration, SystemTime};

use jiff::{Timestamp, civil::DateTime};

use super::Limit;
use crate::{
    algorithm::{
        Algorithm, Calendar, Period, Rule,
        zone::{Found, UTC, Zone},
    },
    error::LimitError,
};

/// Where a calendar quota's periods begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dates {
    pub zone: Option<Found>,
    pub start: Option<Start>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    /// `None` if it is beyond the calendar.
    Instant(Option<Timestamp>),
    /// In the limit's zone.
    Local(DateTime),
}

impl Limit {
    /// `count` permits in each hour, day, week, month or year of the calendar, in UTC. Feature `calendar`.
    ///
    /// One of a day or more needs a [store](crate::Builder::store) that outlasts a deploy, unless it is
    /// [local](crate::Policy::local).
    pub const fn calendar(count: u64, period: Period) -> Self {
        Self::new(Algorithm::Calendar, count, period.length())
    }

    /// The IANA name of a calendar quota's zone, such as `"Asia/Tokyo"`. Feature `calendar`.
    pub fn time_zone(mut self, name: &str) -> Self {
        self.dates.zone = Some(Zone::named(name));
        self
    }

    /// Has a calendar quota's periods begin as they would from `start`, a billing date: on its day,
    /// and at its time of day in the quota's zone. Feature `calendar`.
    ///
    /// A month that is too short for that day has its last day instead.
    pub fn starting_at(mut self, start: SystemTime) -> Self {
        self.dates.start = Some(Start::Instant(start.try_into().ok()));
        self
    }
}

impl Dates {
    pub const NONE: Self = Self { zone: None, start: None };

    pub fn rule(self, count: u64, length: Duration) -> Result<Rule, LimitError> {
        let zone =
            self.zone.unwrap_or(Ok(&UTC)).map_err(|name| LimitError::UnknownZone { name: name.into() })?;
        let period = Period::of_length(length).ok_or(LimitError::NoPeriod)?;
        let start = self.start.map(|start| start.in_zone(zone).ok_or(LimitError::Date)).transpose()?;
        Ok(Calendar::new(period, zone, start).rule(count))
    }

    pub fn describe(self, length: Duration) -> String {
        let zone = self.zone.and_then(Result::ok).unwrap_or(&UTC);
        let period = Period::of_length(length).map(|period| format!("{period:?}").to_lowercase());
        let start = self.start.and_then(|start| start.in_zone(zone)).map(|start| format!(" from {start}"));
        format!("{} in {}{}", period.unwrap_or_default(), zone.name, start.unwrap_or_default())
    }

    pub fn or(self, other: Self) -> Self {
        Self { zone: self.zone.or(other.zone), start: self.start.or(other.start) }
    }
}

impl Start {
    fn in_zone(self, zone: &Zone) -> Option<DateTime> {
        match self {
            Self::Instant(time) => time.map(|time| zone.rules.to_datetime(time)),
            Self::Local(time) => Some(time),
        }
    }
}
