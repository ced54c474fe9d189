use super::{
    decision::{Mode, Reason, Refusal},
    queue::QueueRule,
};
use crate::algorithm::Rule;

/// A limit as a store enforces it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub rule: Rule,
    pub queue: QueueRule,
    /// Whether permits are pending until they are settled. Never with concurrency.
    pub pends: bool,
    pub max_keys: usize,
    /// Whether the rule is one key's own, and so not the one that was declared.
    pub is_override: bool,
}

impl Terms {
    /// With no queue.
    #[cfg(feature = "file")]
    pub fn plain(rule: Rule, max_keys: usize) -> Self {
        let queue = QueueRule { size: 0, order: super::QueueOrder::default(), max_wait: 0 };
        Self { rule, queue, pends: false, max_keys, is_override: false }
    }

    #[inline]
    pub fn has_queue(&self) -> bool {
        self.queue.size > 0
    }

    #[inline]
    pub fn can_wait(&self) -> bool {
        self.has_queue() || self.pends
    }

    /// Whether a request should try the queue rather than take this refusal.
    pub fn waits_out(&self, refusal: &Refusal) -> bool {
        refusal.reason == Reason::LimitReached && (self.has_queue() || self.pends && refusal.is_provisional)
    }

    #[inline]
    pub(in crate::store) fn mode(&self) -> Mode {
        if self.pends { Mode::Reserve } else { Mode::Spend }
    }
}
