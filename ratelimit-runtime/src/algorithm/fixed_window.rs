use super::{Meter, Micros, Receipt, Rule, Stamp};

/// When a key's window began, and what it has spent since. The first grant begins a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FixedWindow(pub Stamp);

impl FixedWindow {
    #[inline]
    pub fn unpack(bits: u64) -> Self {
        Self(Stamp::unpack(bits))
    }
}

impl Meter for FixedWindow {
    #[inline]
    fn expire(&mut self, rule: &Rule, now: Micros) {
        if now >= self.0.at + rule.window {
            self.0.count = 0;
        }
    }

    #[inline]
    fn used(&self, _: &Rule, _: Micros) -> u64 {
        self.0.count
    }

    #[inline]
    fn falls_to_at(&self, rule: &Rule, permits: u64) -> Option<Micros> {
        Some(if self.0.count > permits { self.0.at + rule.window } else { 0 })
    }

    #[inline]
    fn spend(&mut self, _: &Rule, now: Micros, permits: u64) {
        if self.0.count == 0 {
            self.0.at = now;
        }
        self.0.count += permits;
    }

    /// Permits from an earlier window are back already.
    fn refund(&mut self, rule: &Rule, now: Micros, receipt: Receipt, permits: u64) {
        if receipt.at >= self.0.at || receipt.is_carried_over(rule, now) {
            self.0.count = self.0.count.saturating_sub(permits);
        }
    }

    #[inline]
    fn pack(&self) -> Option<u64> {
        self.0.pack()
    }
}
