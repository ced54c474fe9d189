use super::{Micros, Rule, stamp::Stamp};

/// When a key's window began, and what it has spent since. The first grant begins a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FixedWindow(pub Stamp);

impl FixedWindow {
    #[inline]
    pub fn expire(&mut self, rule: &Rule, now: Micros) {
        if now >= self.ends_at(rule) {
            self.0.count = 0;
        }
    }

    #[inline]
    pub fn ends_at(&self, rule: &Rule) -> Micros {
        self.0.at + rule.window
    }

    #[inline]
    pub fn spend(&mut self, now: Micros, permits: u64) {
        if self.0.count == 0 {
            self.0.at = now;
        }
        self.0.count += permits;
    }

    /// Permits from an earlier window are back already.
    pub fn refund(&mut self, granted_at: Micros, permits: u64) {
        if granted_at >= self.0.at {
            self.0.count = self.0.count.saturating_sub(permits);
        }
    }
}
