use super::{Algorithm, Micros, Rule};

/// How many bits [`Meter::pack`] may fill. The store keeps flags in the rest of the word.
pub(crate) const PACKED_BITS: u32 = 62;

/// What a refund needs to know of the grant that it undoes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receipt {
    pub at: Micros,
    /// Permits in use after the grant.
    pub used: u64,
    /// The rule's at that time, which set how far a sliding window's segment reached.
    pub pace: u64,
    pub algorithm: Algorithm,
}

impl Receipt {
    /// For permits that were moved here from another counter, or were dated anew in some other way.
    pub fn carried_over(self) -> Self {
        Self { algorithm: Algorithm::Concurrency, ..self }
    }

    /// Whether the grant was carried over to another algorithm, which dated it anew.
    pub fn is_carried_over(&self, rule: &Rule, now: Micros) -> bool {
        self.algorithm != rule.algorithm && now < self.at + rule.window
    }
}

/// What one key has spent, in one algorithm's terms.
///
/// Every method takes the rule that the key was last brought up to date with, and expects
/// [`expire`](Self::expire) to have been called for the same `now`. Time never goes back.
pub(crate) trait Meter {
    /// Lets go of the permits that have come back by `now`.
    fn expire(&mut self, rule: &Rule, now: Micros);

    /// Permits in use. After a change of rule they may outnumber the capacity.
    fn used(&self, rule: &Rule, now: Micros) -> u64;

    #[inline]
    fn uses_at_most(&self, rule: &Rule, now: Micros, permits: u64) -> bool {
        self.used(rule, now) <= permits
    }

    /// When no more than `permits` will be in use, if that is up to time. It may be in the past.
    fn falls_to_at(&self, rule: &Rule, permits: u64) -> Option<Micros>;

    /// Takes `permits`, at least one, without asking whether they fit.
    fn spend(&mut self, rule: &Rule, now: Micros, permits: u64);

    /// Undoes a grant, as far as time has not done so.
    fn refund(&mut self, rule: &Rule, now: Micros, receipt: Receipt, permits: u64);

    /// The usage in [`PACKED_BITS`] bits, where that loses nothing. Most keys' usage packs.
    fn pack(&self) -> Option<u64>;

    #[inline]
    fn fits(&self, rule: &Rule, now: Micros, permits: u64) -> bool {
        permits <= rule.capacity && self.uses_at_most(rule, now, rule.capacity - permits)
    }

    /// How long until `permits`, at most the capacity, fit.
    #[inline]
    fn wait(&self, rule: &Rule, now: Micros, permits: u64) -> Option<Micros> {
        Some(self.falls_to_at(rule, rule.capacity.saturating_sub(permits))?.saturating_sub(now))
    }

    /// For the grant that was just made.
    #[inline(always)]
    fn receipt(&self, rule: &Rule, now: Micros) -> Receipt {
        Receipt { at: now, used: self.used(rule, now), pace: rule.pace, algorithm: rule.algorithm }
    }

    /// Brings the usage up to `now`, and says whether `permits` fit. If so it `spends` them, or not.
    #[inline(always)]
    fn admit(&mut self, rule: &Rule, now: Micros, permits: u64, spends: bool) -> bool {
        self.expire(rule, now);
        let fits = self.fits(rule, now, permits);
        if fits && spends {
            self.spend(rule, now, permits);
        }
        fits
    }
}
