use std::time::Duration;

use humantime::format_duration;

/// What is impossible about a [`Limit`](crate::Limit).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum LimitError {
    /// A number is out of its range.
    #[error("`{setting}` is {value}, and must be from {} to {max}", u8::from(*setting != "limit"))]
    #[non_exhaustive]
    Count { setting: &'static str, value: u64, max: u64 },
    /// A time is under 1 ms, or over 366 days.
    #[error("`{setting}` is {}, and must be from 1 ms to 366 days", format_duration(*value))]
    #[non_exhaustive]
    Time { setting: &'static str, value: Duration },
    /// A setting belongs to another algorithm.
    #[error("`{setting}` applies only to {applies_to}")]
    #[non_exhaustive]
    Misplaced { setting: &'static str, applies_to: &'static str },
    /// A token bucket's burst is out of all proportion to its rate.
    #[error("the bucket would take over ten years to refill; lower `burst` or raise the rate")]
    SlowRefill,
    /// No time zone has this name.
    #[error("the time zone {name:?} is unknown; give an IANA name such as \"Asia/Tokyo\"")]
    #[non_exhaustive]
    UnknownZone { name: String },
    /// A config gives a calendar quota some other `window` than a `period`.
    #[error("a calendar quota needs a `period`: hour, day, week, month or year")]
    NoPeriod,
    /// A billing date is not between the years -9999 and 9999.
    #[error("`starting_at` is beyond the calendar")]
    Date,
    /// A config has a calendar quota, and the crate was built without them.
    #[error("a calendar quota needs the feature `calendar`")]
    NoCalendar,
}
