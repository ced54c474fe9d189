use std::sync::{Arc, OnceLock, Weak, atomic::AtomicU64};

use super::{
    decision::Partition,
    journal::Journal,
    memory::{Access, Cell, Legacy, Table, TableSettings},
    remote::{Remote, Shared},
    terms::Terms,
};
use crate::{
    algorithm::{Micros, Rule},
    lock::Lock,
};

type Copies = Lock<Vec<(Weak<Counter>, Micros)>>;

/// What this process keeps for one limit of a policy. It outlives changes to the limit.
pub(crate) struct Counter {
    /// Of the policy and the kind of key, and the same in every process.
    pub family: Arc<str>,
    pub settings: Arc<TableSettings>,
    /// How the limit is shared since the last reload, for requests that waited through one.
    pub(super) shared: Lock<Option<Shared>>,
    /// For a plan's slots: see [`slots_vary`](super::slots_vary).
    pub(super) first_choice: AtomicU64,
    pub(super) journal: Journal,
    /// Those that reloads have left behind, and when.
    copies: OnceLock<Copies>,
    /// Address groups, whose low half is zero and takes no room.
    pub(super) narrow: OnceLock<Arc<Table<u64>>>,
    pub(super) wide: OnceLock<Arc<Table<Partition>>>,
}

/// Evaluates `$body` with access to a key of a counter under a rule, in whichever table holds it.
macro_rules! in_memory {
    ($counter:expr, $key:expr, $rule:expr, |$access:ident| $body:expr) => {{
        let (counter, key, rule) = ($counter, $key, $rule);
        let settings = || counter.settings.clone();
        if key.low == 0 {
            let $access = Access::new(counter.narrow.get_or_init(|| Table::new(settings())), &key.high, rule);
            $body
        } else {
            let $access = Access::new(counter.wide.get_or_init(|| Table::new(settings())), &key, rule);
            $body
        }
    }};
}
pub(super) use in_memory;

/// Likewise, for a `$body` that changes the key's usage.
macro_rules! changing {
    ($counter:expr, $key:expr, $rule:expr, |$access:ident| $body:expr) => {{
        let _change = $crate::store::journal::Change(&$counter.journal, $key);
        in_memory!($counter, $key, $rule, |$access| $body)
    }};
}
pub(super) use changing;

impl Counter {
    pub fn new(family: Arc<str>, settings: Arc<TableSettings>) -> Self {
        Self {
            family,
            settings,
            shared: Lock::new(None),
            first_choice: 0.into(),
            journal: Journal::default(),
            copies: OnceLock::new(),
            narrow: OnceLock::new(),
            wide: OnceLock::new(),
        }
    }

    /// Makes these the only numbers, and carries every key over to them now.
    pub fn declare(&self, terms: &Terms, shared: Option<Shared>) {
        *self.shared.lock() = shared;
        self.settings.cap(terms.max_keys);
        self.settings.declare(terms.rule);
        self.narrow.get().inspect(|table| table.change_rule(&terms.rule));
        self.wide.get().inspect(|table| table.change_rule(&terms.rule));
    }

    pub fn is_empty(&self) -> bool {
        self.narrow.get().is_none_or(|table| table.len() == 0)
            && self.wide.get().is_none_or(|table| table.len() == 0)
    }

    pub fn reset(&self, key: Partition, rule: &Rule) {
        if !self.is_empty() {
            changing!(self, key, rule, |key| key.reset());
        }
    }

    /// Gives each key under `rule` the usage that it has with `other`, where that is more.
    pub fn inherit(&self, rule: &Rule, other: &Self) {
        other.for_each_legacy(|key, legacy| in_memory!(self, key, rule, |key| key.inherit(legacy)));
    }

    /// Has `copy` start from this counter's usage, and hear how the grants in that are settled.
    pub fn leave_copy(&self, copy: &Arc<Self>, terms: &Terms) {
        copy.declare(terms, None);
        copy.inherit(&terms.rule, self);
        let mut copies = self.copies.get_or_init(Lock::default).lock();
        copies.retain(|(earlier, _)| earlier.strong_count() > 0);
        copies.push((Arc::downgrade(copy), self.settings.clock.now()));
    }

    pub(super) fn copies_since(&self, time: Micros) -> Vec<Arc<Self>> {
        let since = |copies: &Copies| {
            copies
                .lock()
                .iter()
                .filter(|(_, made)| *made >= time)
                .filter_map(|(copy, _)| copy.upgrade())
                .collect()
        };
        self.copies.get().map(since).unwrap_or_default()
    }

    /// Moves usage out of memory or into it, if a time-based limit is to be `shared` and was not, or the reverse.
    pub fn relocate(&self, rule: &Rule, remote: &Remote, shared: Option<&Shared>) {
        let (former, now) = (self.shared.lock().clone(), self.settings.clock.now());
        match (former, shared) {
            (None, Some(limit)) => {
                let mut usages = Vec::new();
                self.for_each_legacy(|key, Legacy { rule, usage }| {
                    usages.push((key, usage.summary(&rule, now)));
                });
                remote.adopt(limit, usages);
            }
            (Some(limit), None) => {
                for (key, summary) in remote.known_usage(&limit) {
                    let legacy = Legacy { rule: *limit.rule(), usage: summary.usage(limit.rule(), now) };
                    in_memory!(self, key, rule, |key| key.inherit(legacy));
                }
            }
            _ => {}
        }
    }

    fn for_each_legacy(&self, visit: impl FnMut(Partition, Legacy)) {
        self.for_each(|cell, now| cell.legacy(now), visit);
    }

    /// Visits what `copy` makes of each key's cell.
    pub(super) fn for_each<R>(
        &self,
        copy: impl Fn(&mut Cell, Micros) -> R,
        mut visit: impl FnMut(Partition, R),
    ) {
        if let Some(table) = self.narrow.get() {
            table.for_each(&copy, |high, copy| visit(Partition { high, low: 0 }, copy));
        }
        self.wide.get().inspect(|table| table.for_each(&copy, visit));
    }
}
