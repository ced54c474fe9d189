use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{
    Clock,
    decision::{Ask, Decision, Grant, Mode, Refusal},
    memory::{CensusReport, Table},
    queue::QueueRule,
};
use crate::algorithm::{Quota, Receipt, Rule};

/// Whose usage a request is: an address group, or a digest of any other key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Partition {
    pub high: u64,
    pub low: u64,
}

impl From<u128> for Partition {
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "both halves are kept")]
    fn from(bits: u128) -> Self {
        Self { high: (bits >> 64) as u64, low: bits as u64 }
    }
}

/// The in-memory usage of one limit of a policy. It outlives changes to the limit's numbers.
pub(crate) struct Counter {
    /// The same in every process that declares this limit.
    pub name: Box<str>,
    clock: Clock,
    max_keys: AtomicUsize,
    report: Option<CensusReport>,
    /// Address groups, whose low half is zero and takes no room.
    narrow: OnceLock<Arc<Table<u64>>>,
    wide: OnceLock<Arc<Table<Partition>>>,
}

/// Evaluates `$body` with the table that holds `$key`, and the key in that table's form.
macro_rules! in_table {
    ($counter:ident, $key:ident, |$table:ident| $body:expr) => {
        if $key.low == 0 {
            let ($table, $key) = ($counter.table(&$counter.narrow), &$key.high);
            $body
        } else {
            let ($table, $key) = ($counter.table(&$counter.wide), &$key);
            $body
        }
    };
}

impl Counter {
    pub fn new(name: String, max_keys: usize, clock: Clock, report: Option<CensusReport>) -> Self {
        Self {
            name: name.into(),
            clock,
            max_keys: max_keys.into(),
            report,
            narrow: OnceLock::new(),
            wide: OnceLock::new(),
        }
    }

    #[inline]
    fn table<'a, K>(&self, table: &'a OnceLock<Arc<Table<K>>>) -> &'a Arc<Table<K>>
    where
        K: std::hash::Hash + Eq + Send + 'static,
    {
        table.get_or_init(|| Table::new(self.max_keys.load(Relaxed), self.clock, self.report.clone()))
    }

    #[inline]
    pub fn spend(&self, key: Partition, rule: &Rule, permits: u64) -> Result<Grant, Refusal> {
        in_table!(self, key, |table| table.spend(key, rule, permits))
    }

    pub fn decide(&self, key: Partition, ask: &Ask, mode: Mode) -> Decision {
        if mode == Mode::Spend && !ask.report {
            return Decision { outcome: self.spend(key, &ask.rule, ask.permits), quota: None };
        }
        in_table!(self, key, |table| table.decide(key, ask, mode))
    }

    pub async fn wait(
        &self,
        key: Partition,
        ask: &Ask,
        queue: &QueueRule,
        on_queued: impl FnOnce(),
    ) -> Decision {
        in_table!(self, key, |table| table.wait(key, ask, queue, on_queued).await)
    }

    pub fn refund(&self, key: Partition, ask: &Ask, receipt: Receipt) {
        in_table!(self, key, |table| table.refund(key, ask, receipt));
    }

    pub fn peek(&self, key: Partition, rule: &Rule) -> Quota {
        in_table!(self, key, |table| table.peek(key, rule))
    }

    pub fn reset(&self, key: Partition, rule: &Rule) {
        in_table!(self, key, |table| table.reset(key, rule));
    }

    /// Sets the cap on keys.
    pub fn cap(&self, max_keys: usize) {
        if self.max_keys.load(Relaxed) != max_keys {
            self.max_keys.store(max_keys, Relaxed);
            self.narrow.get().inspect(|table| table.cap(max_keys));
            self.wide.get().inspect(|table| table.cap(max_keys));
        }
    }

    /// Carries every key over to new numbers now, rather than at its next request.
    pub fn change_rule(&self, rule: &Rule) {
        self.narrow.get().inspect(|table| table.change_rule(rule));
        self.wide.get().inspect(|table| table.change_rule(rule));
    }
}
