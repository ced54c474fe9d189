use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::sweep::CensusReport;
use crate::{algorithm::Rule, lock::Lock, store::Clock};

/// What the tables of one limit have in common, and a reload can change.
pub(crate) struct TableSettings {
    pub(super) clock: Clock,
    pub(super) report: Option<CensusReport>,
    max_keys: AtomicUsize,
    /// Unset where a plan gives each key its own.
    declared: OnceLock<Lock<Rule>>,
}

impl TableSettings {
    pub fn new(max_keys: usize, clock: Clock, report: Option<CensusReport>) -> Arc<Self> {
        Arc::new(Self { clock, report, max_keys: max_keys.into(), declared: OnceLock::new() })
    }

    pub(super) fn max_keys(&self) -> usize {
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
        *self.declared.get_or_init(|| Lock::new(rule)).lock() = rule;
    }

    /// A request from before a reload must not bring the old rule back, which could drop usage.
    pub(in crate::store) fn declared_or(&self, asked: &Rule) -> Rule {
        self.declared.get().map_or(*asked, |declared| *declared.lock())
    }
}
