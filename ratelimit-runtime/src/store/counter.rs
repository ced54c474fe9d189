use std::sync::{Arc, OnceLock};

use super::{
    decision::Partition,
    memory::{Table, TableSettings},
    terms::Terms,
};

/// The in-memory usage of one limit of a policy. It outlives changes to the limit's numbers.
pub(crate) struct Counter {
    /// The same in every process that declares this limit.
    pub name: Arc<str>,
    pub settings: Arc<TableSettings>,
    /// Address groups, whose low half is zero and takes no room.
    pub(super) narrow: OnceLock<Arc<Table<u64>>>,
    pub(super) wide: OnceLock<Arc<Table<Partition>>>,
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
}
