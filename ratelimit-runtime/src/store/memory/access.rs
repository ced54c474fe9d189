//! All that can be done with one key of a table.

use std::{borrow::Borrow, hash::Hash, sync::Arc, task::Waker};

use super::{
    cell::{Cell, Legacy, Past},
    shard::Shard,
    shortcut::Shortcut,
    table::Table,
    wait::Wait,
    word::Stored,
};
use crate::{
    algorithm::{CounterId, Meter, Micros, Quota, Receipt, Rule},
    store::{
        alarm::Alarm,
        decision::{Lease, Mode, Outlook, Reason, Refusal},
        queue::{self, QueueRule},
        terms::Terms,
    },
};

/// The key is borrowed, and cloned only when it is first seen.
pub(crate) struct Access<'a, K, Q: ?Sized> {
    table: &'a Arc<Table<K>>,
    key: &'a Q,
    hash: u64,
    rule: &'a Rule,
    keeps_rule: bool,
    is_override: bool,
}

pub(crate) type Granted = (Receipt, Option<Lease>);

/// Where a key's cell is, if it has one.
type Location<'a, K> = Option<(&'a Arc<Shard<K>>, usize)>;

impl<'a, K, Q> Access<'a, K, Q>
where
    K: Borrow<Q> + Hash + Eq + Send + 'static,
    Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
{
    /// Whatever is done puts the key under `rule`.
    #[inline(always)]
    pub fn new(table: &'a Arc<Table<K>>, key: &'a Q, rule: &'a Rule) -> Self {
        Self { table, key, hash: table.hasher.hash_one(key), rule, keeps_rule: false, is_override: false }
    }

    /// For a request that took its permits earlier. A plan may have given the key another rule since.
    pub fn keeping_rule(self, keeps_rule: bool) -> Self {
        Self { keeps_rule, ..self }
    }

    /// For a rule that is the key's own, which is to stand although another was declared.
    #[inline(always)]
    pub fn overriding(self, is_override: bool) -> Self {
        Self { is_override, ..self }
    }

    /// Grants permits if they are there now.
    #[inline(always)]
    pub fn take(self, permits: u64, mode: Mode) -> Result<Granted, Refusal> {
        let Self { table, key, hash, rule, .. } = self;
        let shard = table.directory.find(hash, rule, &table.clock).0;
        let shortcut = if self.is_override {
            Shortcut::Unsuitable
        } else {
            shard.keys.lock().try_shortcut(hash, key, rule, &table.clock, permits, mode)
        };
        let (receipt, location) = match shortcut {
            Shortcut::Granted(receipt, cell) => (receipt, cell.map(|cell| (shard, cell))),
            Shortcut::Refused(wait) => return Err(Refusal::new(Reason::LimitReached, wait)),
            Shortcut::Unsuitable => {
                let (outcome, location) = Self { ..self }.visit(|cell, now| cell.take(permits, mode, now));
                (outcome?, location)
            }
        };
        Ok((receipt, lease(location.filter(|_| mode.is_leased(rule)), permits)))
    }

    /// Grants permits, and waits for them in the key's queue if they are not there.
    pub async fn wait(
        self,
        terms: &Terms,
        permits: u64,
        mut on_queued: impl FnMut(),
    ) -> Result<Granted, Refusal> {
        let (is_leased, clock) = (terms.mode().is_leased(self.rule), self.table.clock);
        let deadline = clock.now() + terms.queue.max_wait;
        let mut rule = terms.queue;
        loop {
            let mut ticket = None;
            let (mut outcome, location) =
                self.visit(|cell, now| match cell.take(permits, terms.mode(), now) {
                    Err(refusal) if rule.max_wait > 0 && terms.waits_out(&refusal) => {
                        let (key, queue) = cell.standing(now);
                        ticket =
                            Some(queue.get_or_insert_default().join(&rule, key, permits, terms.pends)?);
                        Err(refusal)
                    }
                    outcome => outcome,
                });
            if let (Some(_), Some((shard, cell))) = (ticket, location) {
                let wait =
                    Wait { shard, cell, ticket, permits, is_leased, deadline, alarm: Alarm::default() };
                on_queued();
                let Some(verdict) = wait.await else {
                    rule = QueueRule { max_wait: deadline.saturating_sub(clock.now()), ..rule };
                    continue;
                };
                outcome = verdict;
            }
            return Ok((outcome?, lease(location.filter(|_| is_leased), permits)));
        }
    }

    pub fn settle(self, receipt: Receipt, taken: u64, used: u64) {
        if used > taken || self.table.settings.may_hold(receipt) {
            self.keeping_rule(true).visit(|cell, now| cell.settle(receipt, taken, used, now));
        }
    }

    pub fn charge(self, permits: u64) {
        let charge = |cell: &mut Cell, now| cell.settle(cell.usage.receipt(&cell.rule, now), 0, permits, now);
        self.visit(charge);
    }

    /// Which counter the key's usage is of, unless it has none.
    pub fn glance(self) -> Option<(CounterId, Past)> {
        let glance = |cell: &mut Cell, now| {
            if cell.idle_in(now) == Some(0) {
                cell.past = None;
                return None;
            }
            Some((cell.rule.counter(), cell.past.as_deref().copied().unwrap_or_default()))
        };
        self.keeping_rule(true).visit(glance).0
    }

    /// Notes what has become of the key's counter, and returns its usage.
    pub fn set_past(self, past: Past) -> Legacy {
        let set = |cell: &mut Cell, now| {
            cell.past = Some(Box::new(past));
            cell.legacy(now)
        };
        self.keeping_rule(true).visit(set).0
    }

    pub fn inherit(self, legacy: Legacy) {
        self.visit(|cell, now| cell.inherit(legacy, now));
    }

    /// Puts back what a store saved.
    #[cfg(feature = "file")]
    pub fn restore(self, usage: crate::algorithm::Usage, past: Option<Past>) {
        let rule = *self.rule;
        self.keeping_rule(true)
            .visit(|cell, _| (cell.rule, cell.usage, cell.past) = (rule, usage, past.map(Box::new)));
    }

    /// Lends the key's cell, with its usage up to date.
    #[cfg(feature = "file")]
    pub fn inspect<R>(self, inspect: impl FnOnce(&Cell, Micros) -> R) -> R {
        self.keeping_rule(true).visit(|cell, now| inspect(cell, now)).0
    }

    pub fn outlook(self, permits: u64) -> Outlook {
        let outlook = |cell: &mut Cell, now| {
            let (key, queue) = cell.standing(now);
            queue::outlook(key, queue.as_deref_mut(), permits)
        };
        self.visit(outlook).0
    }

    /// What the next request for one permit will find, under the rule that the key has.
    #[inline(always)]
    pub fn next_quota(self) -> Quota {
        let Self { table, key, hash, rule, .. } = self;
        let shard = table.directory.find(hash, rule, &table.clock).0;
        let quota = shard.keys.lock().try_quota(hash, key, rule, &table.clock);
        quota.unwrap_or_else(|| self.keeping_rule(true).outlook(1).next_quota())
    }

    pub fn reset(self) {
        self.visit(Cell::reset);
    }

    /// Lends the key's cell, up to date, and stores what becomes of it.
    #[inline(never)]
    fn visit<R>(&self, visit: impl FnOnce(&mut Cell, Micros) -> R) -> (R, Location<'a, K>) {
        let Self { table, key, hash, rule, keeps_rule, is_override } = *self;
        let (shard, mut guard) = table.directory.lock(hash, rule, &table.settings, &table.hasher);
        let keys = &mut *guard;
        let now = keys.time_for(rule, &table.clock);
        // A reload has put every shard that has keys under the declared rule.
        let is_current = *rule == keys.cells.rule && !keys.entries.is_empty();
        let rule = if is_current || is_override { *rule } else { table.settings.declared_or(rule) };
        let visit = |cell: &mut Cell| {
            cell.catch_up(&if keeps_rule { cell.rule } else { rule }, now);
            cell.has_own_rule = if keeps_rule { cell.has_own_rule } else { is_override };
            (visit(cell, now), cell.end_visit(now))
        };
        let word = keys.entries.find_mut(hash, |(stored, _)| stored.borrow() == key).map(|(_, word)| word);
        let mut cell = match word.as_deref().map(|word| word.get()) {
            Some(Stored::Cell(index)) => {
                let (result, wakers) = visit(&mut keys.cells.slab[index]);
                drop(guard);
                wakers.into_iter().for_each(Waker::wake);
                return (result, Some((shard, index)));
            }
            Some(Stored::Packed { bits, refused }) => Cell::unpack(&keys.cells.rule, bits, refused),
            None => Cell::unpack(&rule, 0, false),
        };
        // A cell that was not stored has no waiter but the visitor.
        let (result, _) = visit(&mut cell);
        let stored = if let Some(word) = word {
            *word = keys.cells.store(cell);
            *word
        } else if cell.idle_in(now) == Some(0) {
            return (result, None);
        } else {
            let word = table.insert(keys, hash, key.to_owned(), cell);
            drop(guard);
            table.sweeper.start(table, table.clock);
            word
        };
        (result, stored.cell().map(|index| (shard, index)))
    }
}

#[inline(always)]
fn lease<K: Hash + Send + 'static>(location: Location<'_, K>, permits: u64) -> Option<Lease> {
    location.map(|(shard, id)| Lease { lender: shard.clone(), id, permits })
}
