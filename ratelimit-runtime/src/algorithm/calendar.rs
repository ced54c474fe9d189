//! Where the hours, days, weeks, months and years of a time zone begin.

use std::{ops::Range, time::Duration};

use jiff::{
    SignedDuration, Span, Timestamp,
    civil::{Date, DateTime, Time, date},
};

use super::{Algorithm, Micros, Rule, micros, zone::Zone};

/// What a [calendar quota](crate::Limit::calendar) is counted in. Feature `calendar`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Period {
    /// From the top of the zone's hour.
    Hour,
    /// From midnight, so 23 or 25 hours where the clocks change.
    Day,
    /// From Monday.
    Week,
    /// From the 1st.
    Month,
    /// From the 1st of January.
    Year,
}

/// In a [`Rule`], the period is the window and the rest is packed into the pace. Those are stored.
#[derive(Clone, Copy)]
pub(crate) struct Calendar {
    period: Period,
    zone: u32,
    /// Where in a year, a month or a week each period begins. A week's day is 1 for Monday.
    month: i8,
    day: i8,
    time: Time,
}

impl Period {
    const ALL: [Self; 5] = [Self::Hour, Self::Day, Self::Week, Self::Month, Self::Year];

    /// Its usual length, which names it.
    pub(crate) const fn length(self) -> Duration {
        let hours = match self {
            Self::Hour => 1,
            Self::Day => 24,
            Self::Week => 7 * 24,
            Self::Month => 30 * 24,
            Self::Year => 365 * 24,
        };
        Duration::from_secs(hours * 3600)
    }

    pub(crate) fn of_length(length: Duration) -> Option<Self> {
        Self::ALL.into_iter().find(|period| period.length() == length)
    }
}

impl Calendar {
    /// One of its periods begins at `start`, in the zone's own time.
    pub fn new(period: Period, zone: &Zone, start: Option<DateTime>) -> Self {
        // A Monday.
        let start = start.unwrap_or(date(2001, 1, 1).into());
        let (month, day) = match period {
            Period::Hour | Period::Day => (1, 1),
            Period::Week => (1, start.weekday().to_monday_one_offset()),
            Period::Month => (1, start.day()),
            Period::Year => (start.month(), start.day()),
        };
        Self { period, zone: zone.id, month, day, time: start.time() }
    }

    pub fn rule(self, capacity: u64) -> Rule {
        let seconds = self.time.duration_since(Time::midnight()).as_secs().unsigned_abs();
        let [month, day] = [self.month, self.day].map(|it| u64::from(it.unsigned_abs()));
        let pace = u64::from(self.zone) << 26 | month << 22 | day << 17 | seconds;
        Rule {
            algorithm: Algorithm::Calendar,
            pace,
            ..Rule::fixed_window(capacity, micros(self.period.length()))
        }
    }

    pub(super) fn of(rule: &Rule) -> Option<Self> {
        let bits = |shift: u32, width: u32| rule.pace >> shift & ((1 << width) - 1);
        Some(Self {
            period: Period::of_length(Duration::from_micros(rule.window))?,
            zone: bits(26, Zone::ID_BITS).try_into().ok()?,
            month: bits(22, 4).try_into().ok()?,
            day: bits(17, 5).try_into().ok()?,
            time: Time::midnight().wrapping_add(Duration::from_secs(bits(0, 17))),
        })
    }

    /// `None` beyond the year 9999, or for a zone that only another process has named.
    pub(super) fn period_at(self, time: Micros) -> Option<Range<Micros>> {
        let (zone, now) =
            (&Zone::with_id(self.zone)?.rules, Timestamp::from_microsecond(time.try_into().ok()?).ok()?);
        let local = zone.to_datetime(now);
        let start = |step: i32| {
            let start = if self.period == Period::Hour {
                // By the clock on the wall an hour can come twice, or not at all.
                let past = local.time().duration_since(self.time).as_micros().rem_euclid(3_600_000_000);
                now.checked_add(
                    SignedDuration::from_hours(step.into())
                        - SignedDuration::from_micros(past.try_into().ok()?),
                )
            } else {
                zone.to_timestamp(self.first_day(local.date(), step)?.to_datetime(self.time))
            };
            Micros::try_from(start.ok()?.as_microsecond().max(0)).ok()
        };
        let step = (-1..=1).rev().find(|step| start(*step).is_some_and(|start| start <= time))?;
        Some(start(step)?..start(step + 1)?)
    }

    /// Of the period that begins `step`s after the day, week, month or year of `today`.
    fn first_day(self, today: Date, step: i32) -> Option<Date> {
        let (from, span) = match self.period {
            Period::Hour | Period::Day => (today, Span::new().days(step)),
            Period::Week => (
                today,
                Span::new().days(7 * step + i32::from(self.day - today.weekday().to_monday_one_offset())),
            ),
            Period::Month => (today.first_of_month(), Span::new().months(step)),
            Period::Year => (Date::new(today.year(), self.month, 1).ok()?, Span::new().years(step)),
        };
        let first = from.checked_add(span).ok()?;
        match self.period {
            // A month that is too short for the day has its last.
            Period::Month | Period::Year => {
                Date::new(first.year(), first.month(), self.day.min(first.days_in_month())).ok()
            }
            _ => Some(first),
        }
    }
}
