use std::{borrow::Borrow, hash::Hash, sync::Arc, task::Waker};

use ahash::RandomState;

use super::{
    cell::Cell,
    directory::Directory,
    keys::{Evicted, Keys},
    settings::TableSettings,
    shard::Shard,
    shortcut::Shortcut,
    sweep::{Sweep, Sweeper},
    wait::Wait,
    word::{Stored, Word},
};
use crate::{
    algorithm::{Micros, Quota, Receipt, Rule},
    store::{
        Clock,
        alarm::Alarm,
        decision::{Lease, Mode, Outlook, Reason, Refusal},
        queue::{self, QueueRule},
        terms::Terms,
    },
};

/// A concurrency key is idle once released. A shard this large reuses their room rather than grow.
const IDLE_KEYS_PER_SHARD: usize = 48;

/// A borrowed key, which is cloned only when it is first seen.
pub(crate) trait Lookup<K>: Hash + Eq + ToOwned<Owned = K> {
    fn matches(&self, key: &K) -> bool;
}

impl<K: Borrow<Q>, Q: Hash + Eq + ToOwned<Owned = K> + ?Sized> Lookup<K> for Q {
    #[inline]
    fn matches(&self, key: &K) -> bool {
        key.borrow() == self
    }
}

/// The usage of every key of one limit.
pub(crate) struct Table<K> {
    directory: Directory<K>,
    hasher: RandomState,
    clock: Clock,
    settings: Arc<TableSettings>,
    sweeper: Sweeper,
}

/// The rule to put a key under.
#[derive(Clone, Copy)]
pub(crate) enum RuleChoice<'a> {
    Given(&'a Rule),
    /// The one that it has, or this for a key that is not there.
    StoredOr(&'a Rule),
}

pub(crate) type Granted = (Receipt, Option<Lease>);

/// Where a key's cell is, if it has one.
type Location<'a, K> = Option<(&'a Arc<Shard<K>>, usize)>;

impl<K: Hash + Eq + Send + 'static> Table<K> {
    pub fn new(settings: Arc<TableSettings>) -> Arc<Self> {
        Arc::new(Self {
            directory: Directory::new(settings.max_keys()),
            hasher: RandomState::new(),
            clock: settings.clock,
            sweeper: Sweeper::new(settings.report.clone()),
            settings,
        })
    }

    pub fn len(&self) -> usize {
        self.sweeper.keys()
    }

    /// Grants permits if they are there now.
    #[inline(always)]
    pub fn take(
        self: &Arc<Self>,
        key: &(impl Lookup<K> + ?Sized),
        rule: &Rule,
        permits: u64,
        mode: Mode,
    ) -> Result<Granted, Refusal> {
        let hash = self.hasher.hash_one(key);
        let shard = self.directory.find(hash, rule, &self.clock).0;
        let is_key = |stored: &K| key.matches(stored);
        let shortcut = shard.keys.lock().try_shortcut(hash, is_key, rule, &self.clock, permits, mode);
        let (receipt, location) = match shortcut {
            Shortcut::Granted(receipt, cell) => (receipt, cell.map(|cell| (shard, cell))),
            Shortcut::Refused(wait) => return Err(Refusal::new(Reason::LimitReached, wait)),
            Shortcut::Unsuitable => {
                let (outcome, location) =
                    self.visit(key, RuleChoice::Given(rule), |cell, now| cell.take(permits, mode, now));
                (outcome?, location)
            }
        };
        Ok(grant(receipt, location.filter(|_| is_leased(rule, mode)), permits))
    }

    /// Grants permits, and waits for them in the key's queue if they are not there.
    pub async fn wait(
        self: &Arc<Self>,
        key: &(impl Lookup<K> + ?Sized),
        terms: &Terms,
        permits: u64,
        mut on_queued: impl FnMut(),
    ) -> Result<Granted, Refusal> {
        let (is_leased, mut deadline) = (is_leased(&terms.rule, terms.mode()), None);
        loop {
            let mut ticket = None;
            let (mut outcome, location) = self.visit(key, RuleChoice::Given(&terms.rule), |cell, now| {
                cell.take(permits, terms.mode(), now).map_err(|refusal| {
                    let now = now.max(self.clock.now());
                    let max_wait = deadline.get_or_insert(now + terms.queue.max_wait).saturating_sub(now);
                    if max_wait == 0 || !terms.waits_out(&refusal) {
                        return refusal;
                    }
                    let (key, queue) = cell.standing(now);
                    let rule = QueueRule { max_wait, ..terms.queue };
                    let joined = queue.get_or_insert_default().join(&rule, key, permits, terms.pends);
                    ticket = joined.ok();
                    joined.err().unwrap_or(refusal)
                })
            });
            if let (Some(_), Some((shard, cell)), Some(deadline)) = (ticket, location, deadline) {
                let wait =
                    Wait { shard, cell, ticket, permits, is_leased, deadline, alarm: Alarm::default() };
                on_queued();
                let Some(verdict) = wait.await else { continue };
                outcome = verdict;
            }
            return Ok(grant(outcome?, location.filter(|_| is_leased), permits));
        }
    }

    pub fn settle(
        self: &Arc<Self>,
        key: &(impl Lookup<K> + ?Sized),
        rule: &Rule,
        receipt: Receipt,
        taken: u64,
        used: u64,
    ) {
        self.visit(key, RuleChoice::StoredOr(rule), |cell, now| cell.settle(receipt, taken, used, now));
    }

    pub fn outlook(
        self: &Arc<Self>,
        key: &(impl Lookup<K> + ?Sized),
        rule: RuleChoice<'_>,
        permits: u64,
    ) -> Outlook {
        let outlook = |cell: &mut Cell, now| {
            let (key, queue) = cell.standing(now);
            queue::outlook(key, queue.as_deref_mut(), permits)
        };
        self.visit(key, rule, outlook).0
    }

    /// What a key's next request for one permit will find, under the rule that the key has.
    #[inline(always)]
    pub fn next_quota(self: &Arc<Self>, key: &(impl Lookup<K> + ?Sized), rule: &Rule) -> Quota {
        let hash = self.hasher.hash_one(key);
        let shard = self.directory.find(hash, rule, &self.clock).0;
        let quota = shard.keys.lock().try_quota(hash, |stored| key.matches(stored), rule, &self.clock);
        quota.unwrap_or_else(|| self.outlook(key, RuleChoice::StoredOr(rule), 1).next_quota())
    }

    pub fn peek(self: &Arc<Self>, key: &(impl Lookup<K> + ?Sized), rule: &Rule) -> Quota {
        self.outlook(key, RuleChoice::Given(rule), 1).quota
    }

    pub fn reset(self: &Arc<Self>, key: &(impl Lookup<K> + ?Sized), rule: &Rule) {
        self.visit(key, RuleChoice::Given(rule), Cell::reset);
    }

    /// Carries every key over to new numbers, a shard at a time.
    pub fn change_rule(&self, rule: &Rule) {
        self.directory.for_each_shard(&mut |shard| {
            let mut keys = shard.keys.lock();
            if keys.cells.rule != *rule {
                keys.advance_to(self.clock.now());
                let wakers = keys.change_rule(rule);
                drop(keys);
                wakers.into_iter().for_each(Waker::wake);
            }
        });
    }

    /// Lends a key's cell, up to date, and stores what becomes of it.
    #[inline(never)]
    fn visit<R>(
        self: &Arc<Self>,
        key: &(impl Lookup<K> + ?Sized),
        choice: RuleChoice<'_>,
        visit: impl FnOnce(&mut Cell, Micros) -> R,
    ) -> (R, Location<'_, K>) {
        let (RuleChoice::Given(asked) | RuleChoice::StoredOr(asked)) = choice;
        let hash = self.hasher.hash_one(key);
        let (shard, mut guard) = self.directory.lock(hash, asked, &self.settings, &self.hasher);
        let keys = &mut *guard;
        let now = keys.time_for(asked, &self.clock);
        // A reload has put every shard that has keys under the declared rule.
        let is_current = *asked == keys.cells.rule && !keys.entries.is_empty();
        let given = if is_current { *asked } else { self.settings.declared_or(asked) };
        let visit = |cell: &mut Cell| {
            let rule = if matches!(choice, RuleChoice::Given(_)) { given } else { cell.rule };
            cell.catch_up(&rule, now);
            (visit(cell, now), cell.end_visit(now))
        };
        let word = keys.entries.find_mut(hash, |(stored, _)| key.matches(stored)).map(|(_, word)| word);
        let mut cell = match word.as_deref().map(|word| word.get()) {
            Some(Stored::Cell(index)) => {
                let (result, wakers) = visit(&mut keys.cells.slab[index]);
                drop(guard);
                wakers.into_iter().for_each(Waker::wake);
                return (result, Some((shard, index)));
            }
            Some(Stored::Packed { bits, refused }) => Cell::unpack(&keys.cells.rule, bits, refused),
            None => Cell::unpack(&given, 0, false),
        };
        // A cell that was not stored has no waiter but the visitor.
        let (result, _) = visit(&mut cell);
        let stored = if let Some(word) = word {
            *word = keys.cells.store(cell);
            *word
        } else if cell.idle_in(now) == Some(0) {
            return (result, None);
        } else {
            let word = self.insert(keys, hash, key.to_owned(), cell);
            drop(guard);
            self.sweeper.start(self, self.clock);
            word
        };
        match stored.get() {
            Stored::Cell(index) => (result, Some((shard, index))),
            Stored::Packed { .. } => (result, None),
        }
    }

    fn insert(&self, keys: &mut Keys<K>, hash: u64, key: K, cell: Cell) -> Word {
        let reuses_room =
            !cell.rule.is_timed() && keys.entries.len() >= IDLE_KEYS_PER_SHARD && keys.evict(hash).is_some();
        if !reuses_room && !self.sweeper.count_key_within(self.settings.max_keys()) {
            match keys.evict(hash) {
                Some(Evicted::Idle) => {}
                Some(Evicted::InUse) => self.sweeper.count_eviction(),
                // Requests in flight hold every key nearby, and their number bounds the excess.
                None => drop(self.sweeper.count_key_within(usize::MAX)),
            }
        }
        if keys.entries.is_empty() {
            keys.cells.rule = cell.rule;
        }
        keys.insert(hash, key, cell, &self.hasher)
    }
}

#[inline]
fn is_leased(rule: &Rule, mode: Mode) -> bool {
    mode == Mode::Reserve || mode == Mode::Spend && !rule.is_timed()
}

/// A grant that holds a lease on the cell at `leased`.
#[inline(always)]
fn grant<K: Hash + Send + 'static>(receipt: Receipt, leased: Location<'_, K>, permits: u64) -> Granted {
    (receipt, leased.map(|(shard, id)| Lease { lender: shard.clone(), id, permits }))
}

impl<K: Hash + Send + 'static> Sweep for Table<K> {
    fn sweeper(&self) -> &Sweeper {
        &self.sweeper
    }

    fn sweep(&self) -> Option<Micros> {
        let mut soonest = None;
        self.directory.for_each_shard(&mut |shard| {
            let mut keys = shard.keys.lock();
            let before = keys.entries.len();
            keys.advance_to(self.clock.now());
            soonest = soonest.into_iter().chain(keys.sweep(&self.hasher)).min();
            self.sweeper.uncount_keys(before - keys.entries.len());
        });
        soonest
    }
}
