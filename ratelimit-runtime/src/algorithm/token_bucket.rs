use super::{Meter, Micros, PACKED_BITS, Receipt, Rule, rule::divide_up};

/// The moment at which a key's bucket will be full again.
///
/// It is counted in ticks, chosen so that nothing is ever rounded: a microsecond is `rule.pace`
/// ticks, and a token is `rule.window` ticks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TokenBucket {
    full_at: u128,
    /// Tokens that a change of rule let off. Changing back brings them back, less what was spent since.
    forgiven: u64,
}

impl TokenBucket {
    #[inline]
    pub fn unpack(bits: u64) -> Self {
        Self { full_at: bits.into(), forgiven: 0 }
    }

    /// A bucket that at `now` lacks `tokens`, and `fraction` ticks of one more.
    pub fn lacking(rule: &Rule, now: Micros, tokens: u64, fraction: u64) -> Self {
        Self {
            full_at: time_ticks(rule, now) + token_ticks(rule, tokens) + u128::from(fraction),
            forgiven: 0,
        }
    }

    /// The tokens that it lacks, the ticks of one more, and those that were forgiven.
    #[cfg(feature = "file")]
    pub fn parts(&self, rule: &Rule, now: Micros) -> [u64; 3] {
        let (debt, token) = (self.debt(rule, now), token_ticks(rule, 1));
        [debt / token, debt % token, self.forgiven.into()].map(|it| it.try_into().unwrap_or(u64::MAX))
    }

    #[cfg(any(feature = "file", feature = "redis"))]
    pub fn with_forgiven(self, forgiven: u64) -> Self {
        Self { forgiven, ..self }
    }

    /// To the nearest, since a refund can leave a sliver that another algorithm would keep for a window.
    pub fn whole_tokens_owed(&self, rule: &Rule, now: Micros) -> u64 {
        divide_up(self.debt(rule, now).saturating_sub((rule.window / 2).into()), rule.window) + self.forgiven
    }

    #[inline]
    fn debt(&self, rule: &Rule, now: Micros) -> u128 {
        self.full_at.saturating_sub(time_ticks(rule, now))
    }

    /// Keeps the same debt in tokens, in the ticks of another rule.
    pub fn rescale(&mut self, old: &Rule, new: &Rule, now: Micros) {
        let (debt, [old_token, new_token]) = (self.debt(old, now), [old, new].map(|it| token_ticks(it, 1)));
        let debt = debt / old_token * new_token + (debt % old_token * new_token).div_ceil(old_token);
        self.full_at = time_ticks(new, now) + debt + token_ticks(new, self.forgiven);
    }

    /// So that nobody waits longer than the bucket takes to refill, other than for what they had `overspent`.
    pub fn forgive_excess(&mut self, rule: &Rule, now: Micros, overspent: u64) {
        self.forgiven = self.used(rule, now).saturating_sub(rule.capacity + overspent);
        self.full_at = self.full_at.saturating_sub(token_ticks(rule, self.forgiven));
        self.bound_debt(rule, now);
    }

    /// Forgives what would take longer than [`Rule::LONGEST_REFILL`] to restore.
    pub fn bound_debt(&mut self, rule: &Rule, now: Micros) {
        let longest = time_ticks(rule, Rule::LONGEST_REFILL);
        let whole_tokens = longest - longest % u128::from(rule.window);
        self.full_at = self.full_at.min(time_ticks(rule, now) + whole_tokens);
    }
}

impl Meter for TokenBucket {
    /// Forgets tokens that flowed into a full bucket.
    #[inline]
    fn expire(&mut self, rule: &Rule, now: Micros) {
        if self.full_at <= time_ticks(rule, now) {
            *self = Self::lacking(rule, now, 0, 0);
        }
    }

    /// A token that is partly back is still in use.
    #[inline]
    fn used(&self, rule: &Rule, now: Micros) -> u64 {
        divide_up(self.debt(rule, now), rule.window)
    }

    /// Spares the division in `used`.
    #[inline]
    fn uses_at_most(&self, rule: &Rule, now: Micros, permits: u64) -> bool {
        self.full_at <= time_ticks(rule, now) + token_ticks(rule, permits)
    }

    #[inline]
    fn falls_to_at(&self, rule: &Rule, permits: u64) -> Option<Micros> {
        Some(divide_up(self.full_at.saturating_sub(token_ticks(rule, permits)), rule.pace))
    }

    #[inline]
    fn spend(&mut self, rule: &Rule, _: Micros, permits: u64) {
        *self = Self {
            full_at: self.full_at + token_ticks(rule, permits),
            forgiven: self.forgiven.saturating_sub(permits),
        };
    }

    /// Gives back no more than the bucket would still lack had nothing else been spent, since a
    /// bucket that filled in the meantime has had these tokens back once already.
    fn refund(&mut self, rule: &Rule, now: Micros, receipt: Receipt, permits: u64) {
        let still_lacks = Self::lacking(rule, receipt.at, receipt.used, 0).debt(rule, now);
        self.full_at = self.full_at.saturating_sub(token_ticks(rule, permits).min(still_lacks));
        self.expire(rule, now);
    }

    #[inline]
    fn pack(&self) -> Option<u64> {
        u64::try_from(self.full_at).ok().filter(|bits| bits >> PACKED_BITS == 0 && self.forgiven == 0)
    }
}

#[inline]
fn time_ticks(rule: &Rule, time: Micros) -> u128 {
    u128::from(time) * u128::from(rule.pace)
}

#[inline]
fn token_ticks(rule: &Rule, tokens: u64) -> u128 {
    u128::from(tokens) * u128::from(rule.window)
}
