use super::{Meter, Micros, Receipt, Rule};

/// The permits that a key holds. Time alone frees none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Concurrency(pub u64);

impl Meter for Concurrency {
    #[inline]
    fn expire(&mut self, _: &Rule, _: Micros) {}

    #[inline]
    fn used(&self, _: &Rule, _: Micros) -> u64 {
        self.0
    }

    #[inline]
    fn falls_to_at(&self, _: &Rule, _: u64) -> Option<Micros> {
        None
    }

    #[inline]
    fn spend(&mut self, _: &Rule, _: Micros, permits: u64) {
        self.0 += permits;
    }

    /// Permits come back when their lease ends.
    fn refund(&mut self, _: &Rule, _: Micros, _: Receipt, _: u64) {}

    #[inline]
    fn pack(&self) -> Option<u64> {
        (self.0 == 0).then_some(0)
    }
}
