use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use super::sweep::CensusReport;
use crate::{
    algorithm::{Algorithm, Receipt, Rule},
    lock::Lock,
    store::Clock,
};

/// What the tables of one limit have in common, and a reload can change.
pub(crate) struct TableSettings {
    pub(in crate::store) clock: Clock,
    pub(super) report: Option<CensusReport>,
    max_keys: AtomicUsize,
    /// Unset where a plan gives each key its own.
    declared: OnceLock<Lock<Rule>>,
    /// Grants from before this had come back by the time that the rule last changed.
    horizon: AtomicU64,
}

impl TableSettings {
    pub fn new(max_keys: usize, clock: Clock, report: Option<CensusReport>) -> Arc<Self> {
        Arc::new(Self {
            clock,
            report,
            max_keys: max_keys.into(),
            declared: OnceLock::new(),
            horizon: 0.into(),
        })
    }

    pub fn max_keys(&self) -> usize {
        self.max_keys.load(Relaxed)
    }

    #[inline]
    pub fn cap(&self, max_keys: usize) {
        // A plan says it with every request, and reading shares the cache line.
        if self.max_keys() != max_keys {
            self.max_keys.store(max_keys, Relaxed);
        }
    }

    pub(in crate::store) fn declare(&self, rule: Rule) {
        let former = std::mem::replace(&mut *self.declared.get_or_init(|| Lock::new(rule)).lock(), rule);
        if former != rule && former.algorithm != Algorithm::TokenBucket {
            self.horizon.fetch_max((self.clock.now() + 1).saturating_sub(former.window), Relaxed);
        }
    }

    /// Whether a grant may still be among a key's usage. If not, a refund would free another's permits.
    pub(super) fn may_hold(&self, receipt: Receipt) -> bool {
        receipt.at >= self.horizon.load(Relaxed)
    }

    /// A request from before a reload must not bring the old rule back, which could drop usage.
    pub(super) fn declared_or(&self, asked: &Rule) -> Rule {
        self.declared.get().map_or(*asked, |declared| *declared.lock())
    }
}
