use super::{Algorithm, Concurrency, FixedWindow, Meter, Micros, Receipt, Rule, SlidingWindow, TokenBucket};

/// The [`Meter`] of whichever algorithm a rule has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    FixedWindow(FixedWindow),
    SlidingWindow(SlidingWindow),
    TokenBucket(TokenBucket),
    Concurrency(Concurrency),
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
        }
    }

    /// Carries what is in use over to another rule. Another algorithm takes it as spent just now.
    pub fn adapt(&mut self, old: &Rule, new: &Rule, now: Micros) {
        if old.algorithm != new.algorithm {
            let used = self.used(old, now);
            *self = Self::fresh(new, now);
            if used > 0 {
                self.spend(new, now, used);
            }
        } else if let Self::TokenBucket(bucket) = self {
            bucket.rescale(old, new, now);
        }
        self.bound_debt(new, now);
        self.expire(new, now);
    }

    /// Changes a grant of `taken` permits to `used`. More is charged now, even past the limit.
    pub fn settle(&mut self, rule: &Rule, now: Micros, receipt: Receipt, taken: u64, used: u64) {
        if used < taken {
            self.refund(rule, now, receipt, taken - used);
        } else if used > taken {
            self.spend(rule, now, used - taken);
            self.bound_debt(rule, now);
        }
    }

    fn bound_debt(&mut self, rule: &Rule, now: Micros) {
        if let Self::TokenBucket(bucket) = self {
            bucket.bound_debt(rule, now);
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
