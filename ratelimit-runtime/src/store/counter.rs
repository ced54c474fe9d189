use std::{
    hash::Hash,
    sync::{Arc, OnceLock},
};

use super::{
    decision::{Mode, Outlook, Partition, Refusal},
    memory::{Granted, RuleChoice, Table, TableSettings},
    terms::Terms,
};
use crate::algorithm::{Quota, Receipt, Rule};

/// The in-memory usage of one limit of a policy. It outlives changes to the limit's numbers.
pub(crate) struct Counter {
    /// The same in every process that declares this limit.
    pub name: Arc<str>,
    pub settings: Arc<TableSettings>,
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
    pub fn new(name: &str, settings: Arc<TableSettings>) -> Self {
        Self { name: name.into(), settings, narrow: OnceLock::new(), wide: OnceLock::new() }
    }

    /// Makes these the only numbers, and carries every key over to them now.
    pub fn declare(&self, terms: &Terms) {
        self.settings.cap(terms.max_keys);
        self.settings.declare(terms.rule);
        self.narrow.get().inspect(|table| table.change_rule(&terms.rule));
        self.wide.get().inspect(|table| table.change_rule(&terms.rule));
    }

    #[inline]
    fn table<'a, K: Hash + Eq + Send + 'static>(
        &self,
        table: &'a OnceLock<Arc<Table<K>>>,
    ) -> &'a Arc<Table<K>> {
        table.get_or_init(|| Table::new(self.settings.clone()))
    }

    #[inline(always)]
    pub(super) fn take(
        &self,
        key: Partition,
        rule: &Rule,
        permits: u64,
        mode: Mode,
    ) -> Result<Granted, Refusal> {
        in_table!(self, key, |table| table.take(key, rule, permits, mode))
    }

    pub(super) async fn wait(
        &self,
        key: Partition,
        terms: &Terms,
        permits: u64,
        on_queued: impl FnMut(),
    ) -> Result<Granted, Refusal> {
        in_table!(self, key, |table| table.wait(key, terms, permits, on_queued).await)
    }

    pub(super) fn settle(&self, key: Partition, rule: &Rule, receipt: Receipt, taken: u64, used: u64) {
        in_table!(self, key, |table| table.settle(key, rule, receipt, taken, used));
    }

    pub(super) fn outlook(&self, key: Partition, rule: RuleChoice<'_>, permits: u64) -> Outlook {
        in_table!(self, key, |table| table.outlook(key, rule, permits))
    }

    pub(super) fn next_quota(&self, key: Partition, rule: &Rule) -> Quota {
        in_table!(self, key, |table| table.next_quota(key, rule))
    }

    pub(super) fn reset(&self, key: Partition, rule: &Rule) {
        in_table!(self, key, |table| table.reset(key, rule));
    }
}
