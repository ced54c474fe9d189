use std::ops::Range;

use super::{Meter, Micros, Receipt, Rule};

/// What a key has spent in a period of the calendar.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CalendarWindow {
    /// It means nothing while the count is zero.
    pub period: Range<Micros>,
    pub count: u64,
    /// The time of the latest grant.
    pub latest: Micros,
}

impl CalendarWindow {
    /// The period that permits would count in now.
    pub fn current(&self, rule: &Rule, now: Micros) -> Range<Micros> {
        if self.count > 0 { self.period.clone() } else { rule.period_at(now) }
    }

    /// Has the usage last until the end of another calendar's period.
    pub fn move_to(&mut self, old: &Rule, new: &Rule, now: Micros) {
        let Range { start, end } = new.period_at(now);
        // If only one of two zones has begun the next period, its end is not the end of this usage.
        let is_another_period =
            old.window == new.window && end.abs_diff(self.period.end) > new.window / 5 * 4;
        let is_past = self.latest < start && self.period.end < end;
        self.period =
            start.min(self.period.start)..if is_another_period || is_past { self.period.end } else { end };
    }
}

impl Meter for CalendarWindow {
    #[inline]
    fn expire(&mut self, _: &Rule, now: Micros) {
        if now >= self.period.end {
            self.count = 0;
        }
    }

    #[inline]
    fn used(&self, _: &Rule, _: Micros) -> u64 {
        self.count
    }

    #[inline]
    fn falls_to_at(&self, _: &Rule, permits: u64) -> Option<Micros> {
        Some(if self.count > permits { self.period.end } else { 0 })
    }

    #[inline]
    fn spend(&mut self, rule: &Rule, now: Micros, permits: u64) {
        *self = Self { period: self.current(rule, now), count: self.count + permits, latest: now };
    }

    /// Permits from an earlier period are back already.
    fn refund(&mut self, _: &Rule, _: Micros, receipt: Receipt, permits: u64) {
        if receipt.at >= self.period.start {
            self.count = self.count.saturating_sub(permits);
        }
    }

    #[inline]
    fn pack(&self) -> Option<u64> {
        (self.count == 0).then_some(0)
    }
}
