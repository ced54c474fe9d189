use super::{
    Algorithm, CalendarWindow, Concurrency, FixedWindow, Meter, Micros, Receipt, Rule, SlidingWindow, Stamp,
    TokenBucket,
};

/// Before this, a bucket takes a charge in full, since it may have been full only for a moment.
const LATE: Micros = 2_000_000;

/// The [`Meter`] of whichever algorithm a rule has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    TokenBucket(TokenBucket),
    Concurrency(Concurrency),
    Calendar(CalendarWindow),
}

impl Usage {
    /// The usage of a key that has spent nothing.
    pub fn fresh(rule: &Rule, now: Micros) -> Self {
        let mut usage = Self::unpack(rule, 0);
        usage.expire(rule, now);
        usage
    }

    #[inline]
    pub fn unpack(rule: &Rule, bits: u64) -> Self {
        match rule.algorithm {
            Algorithm::FixedWindow => Self::FixedWindow(FixedWindow::unpack(bits)),
            Algorithm::SlidingWindow => Self::SlidingWindow(SlidingWindow::unpack(bits)),
            Algorithm::TokenBucket => Self::TokenBucket(TokenBucket::unpack(bits)),
            Algorithm::Concurrency => Self::Concurrency(Concurrency::default()),
            Algorithm::Calendar => Self::Calendar(CalendarWindow::default()),
        }
    }

    /// Carries what is in use over to another rule.
    ///
    /// Between the two kinds of window it comes back no later than it would have, so a key goes on
    /// draining while they take turns.
    pub fn adapt(&mut self, old: &Rule, new: &Rule, now: Micros) {
        let used = self.used(old, now);
        let all = match self {
            Self::TokenBucket(bucket) if new.algorithm == old.algorithm => {
                bucket.rescale(old, new, now);
                None
            }
            Self::Calendar(window) if new.algorithm == old.algorithm => {
                if (old.window, old.pace) != (new.window, new.pace) {
                    window.move_to(old, new, now);
                }
                None
            }
            _ if new.algorithm == old.algorithm => None,
            Self::Calendar(window) => Some(Stamp { at: window.period.start, count: used }),
            Self::FixedWindow(window) => Some(Stamp { at: window.0.at, count: used }),
            Self::SlidingWindow(window) => {
                // From before the segment's first grant, which could not be refunded otherwise.
                let at = window.oldest().at;
                Some(Stamp { at: at - (at % old.pace).min(old.window / 100), count: used })
            }
            Self::TokenBucket(bucket) => Some(Stamp { at: now, count: bucket.whole_tokens_owed(old, now) }),
            Self::Concurrency(_) => None,
        };
        if let Some(all) = all {
            *self = Self::fresh(new, now);
            let is_dated_anew = matches!(new.algorithm, Algorithm::TokenBucket | Algorithm::Calendar);
            self.charge(new, now, if is_dated_anew { Stamp { at: now, ..all } } else { all });
        }
        if let Self::TokenBucket(bucket) = self {
            bucket.forgive_excess(new, now, used.saturating_sub(old.capacity));
        }
        self.expire(new, now);
    }

    /// Starts from the usage of a counter that this one replaces, unless this one has more.
    pub fn inherit(&mut self, rule: &Rule, now: Micros, mut usage: Self, its_rule: &Rule) {
        usage.expire(its_rule, now);
        if usage.used(its_rule, now) > 0 {
            usage.adapt(its_rule, rule, now);
            if usage.used(rule, now) > self.used(rule, now) {
                *self = usage;
            }
        }
    }

    /// Adds permits that were granted earlier, whether or not they fit.
    pub fn charge(&mut self, rule: &Rule, now: Micros, permits: Stamp) {
        let (at, count) =
            (permits.at.min(now), permits.count.min(Rule::MOST_IN_USE.saturating_sub(self.used(rule, now))));
        match self {
            _ if count == 0 => {}
            Self::TokenBucket(bucket) => {
                // Only a bucket that is full can have had tokens to spare since.
                if now >= at + LATE && bucket.used(rule, now) == 0 {
                    *bucket = TokenBucket::lacking(rule, at, count, 0);
                    bucket.expire(rule, now);
                } else {
                    bucket.spend(rule, now, count);
                }
                bucket.bound_debt(rule, now);
            }
            Self::Calendar(window) if at < window.current(rule, now).start => {}
            Self::Calendar(window) => window.spend(rule, now, count),
            _ if now >= at + rule.window => {}
            Self::SlidingWindow(window) => window.backdate(rule, Stamp { at, count }),
            _ => self.spend(rule, at, count),
        }
    }

    /// Changes a grant of `taken` permits to those `used`. More is charged at their time, even past the limit.
    pub fn settle(&mut self, rule: &Rule, now: Micros, receipt: Receipt, taken: u64, used: Stamp) {
        if used.count < taken {
            self.refund(rule, now, receipt, taken - used.count);
        } else {
            self.charge(rule, now, Stamp { count: used.count - taken, ..used });
        }
    }

    /// When the whole allowance is back, if that is up to time. For a calendar, when the period ends.
    pub fn resets_at(&self, rule: &Rule, now: Micros) -> Option<Micros> {
        match self {
            Self::Calendar(window) => Some(window.current(rule, now).end),
            _ => Some(self.falls_to_at(rule, 0)?.max(now)),
        }
    }
}

/// Implements methods by passing them on to the meter inside.
macro_rules! delegate {
    ($(fn $name:ident($this:ident: $receiver:ty $(, $argument:ident: $ty:ty)*) $(-> $output:ty)?;)*) => {$(
        #[inline(always)]
        fn $name($this: $receiver $(, $argument: $ty)*) $(-> $output)? {
            match $this {
                Self::FixedWindow(meter) => meter.$name($($argument),*),
                Self::SlidingWindow(meter) => meter.$name($($argument),*),
                Self::TokenBucket(meter) => meter.$name($($argument),*),
                Self::Concurrency(meter) => meter.$name($($argument),*),
                Self::Calendar(meter) => meter.$name($($argument),*),
            }
        }
    )*};
}

impl Meter for Usage {
    delegate! {
        fn expire(self: &mut Self, rule: &Rule, now: Micros);
        fn used(self: &Self, rule: &Rule, now: Micros) -> u64;
        fn uses_at_most(self: &Self, rule: &Rule, now: Micros, permits: u64) -> bool;
        fn falls_to_at(self: &Self, rule: &Rule, permits: u64) -> Option<Micros>;
        fn spend(self: &mut Self, rule: &Rule, now: Micros, permits: u64);
        fn refund(self: &mut Self, rule: &Rule, now: Micros, receipt: Receipt, permits: u64);
        fn pack(self: &Self) -> Option<u64>;
        fn admit(self: &mut Self, rule: &Rule, now: Micros, permits: u64, spends: bool) -> bool;
    }
}
