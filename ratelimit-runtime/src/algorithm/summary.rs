use super::{Algorithm, Meter, Micros, Rule, Stamp, Usage};

/// A key's usage in a form that depends on no clock, for moving it between stores.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Summary {
    pub permits: u64,
    /// How long ago a window's permits count from.
    pub age: Micros,
}

impl Usage {
    pub fn summary(&self, rule: &Rule, now: Micros) -> Summary {
        let idle_at = self
            .falls_to_at(rule, 0)
            .filter(|_| matches!(rule.algorithm, Algorithm::FixedWindow | Algorithm::SlidingWindow));
        let age = idle_at.map_or(0, |idle_at| (now + rule.window).saturating_sub(idle_at));
        Summary { permits: self.used(rule, now), age }
    }
}

impl Summary {
    pub fn usage(self, rule: &Rule, now: Micros) -> Usage {
        let mut usage = Usage::fresh(rule, now);
        usage.charge(rule, now, Stamp { at: now.saturating_sub(self.age), count: self.permits });
        usage
    }
}
