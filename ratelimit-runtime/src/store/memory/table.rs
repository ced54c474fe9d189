use std::{
    borrow::Borrow,
    hash::Hash,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
};

use ahash::RandomState;

use super::{
    cell::Cell,
    keys::{Evicted, Keys},
    shard::Shard,
    shortcut::Shortcut,
    sweep::{CensusReport, Sweep, Sweeper},
    waiter::Waiter,
    word::{Stored, Word},
};
use crate::{
    algorithm::{Micros, Quota, Receipt, Rule},
    store::{
        Clock,
        decision::{Ask, Decision, Grant, Lease, Mode, Reason, Refusal},
        queue::QueueRule,
    },
};

/// A full table's shards are about this large, which bounds the pause when one grows or is swept.
const KEYS_PER_SHARD: usize = 4096;
/// Smaller tables have this many shards too, so that threads seldom meet...
const USUAL_SHARDS: usize = 256;
/// ...unless that would leave an eviction too few keys to choose from.
const FEWEST_KEYS_PER_SHARD: usize = 128;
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
    /// A power of two of them, each made when its first key arrives.
    shards: Box<[OnceLock<Arc<Shard<K>>>]>,
    hasher: RandomState,
    clock: Clock,
    max_keys: AtomicUsize,
    sweeper: Sweeper,
}

/// Where a key's cell is, if it has one.
type Place<'a, K> = Option<(&'a Arc<Shard<K>>, usize)>;

impl<K: Hash + Eq + Send + 'static> Table<K> {
    pub fn new(max_keys: usize, clock: Clock, report: Option<CensusReport>) -> Arc<Self> {
        let shards = (max_keys / FEWEST_KEYS_PER_SHARD).min(USUAL_SHARDS).max(max_keys / KEYS_PER_SHARD);
        Arc::new(Self {
            shards: (0..shards.next_power_of_two()).map(|_| OnceLock::new()).collect(),
            hasher: RandomState::new(),
            clock,
            max_keys: max_keys.into(),
            sweeper: Sweeper::new(report),
        })
    }

    pub fn len(&self) -> usize {
        self.sweeper.keys()
    }

    /// Spends permits if they are there now.
    #[inline(always)]
    pub fn spend(
        self: &Arc<Self>,
        key: &(impl Lookup<K> + ?Sized),
        rule: &Rule,
        permits: u64,
    ) -> Result<Grant, Refusal> {
        let (shard, hash) = self.locate(key, rule);
        let shortcut =
            shard.keys.lock().try_shortcut(hash, |stored| key.matches(stored), rule, &self.clock, permits);
        match shortcut {
            Shortcut::SpentAt(at) => Ok(Grant::new(at, None)),
            Shortcut::Held(id) => {
                Ok(Grant { lease: Some(Lease { lender: shard.clone(), id, permits }), ..Grant::new(0, None) })
            }
            Shortcut::RefusedFor(wait) => Err(Refusal::new(Reason::LimitReached, Some(wait))),
            Shortcut::Full => Err(Refusal::new(Reason::LimitReached, None)),
            Shortcut::Unsuitable => {
                self.decide(key, &Ask { rule: *rule, permits, report: false }, Mode::Spend).outcome
            }
        }
    }

    /// Answers at once, whatever is asked.
    #[inline(never)]
    pub fn decide(self: &Arc<Self>, key: &(impl Lookup<K> + ?Sized), ask: &Ask, mode: Mode) -> Decision {
        let (mut decision, place) = self.visit(key, &ask.rule, |cell, now| cell.decide(ask, mode, now));
        if mode == Mode::Spend {
            lend(&mut decision, place, ask);
        }
        decision
    }

    /// Spends permits, and waits for them in the key's queue if they are not there.
    pub async fn wait(
        self: &Arc<Self>,
        key: &(impl Lookup<K> + ?Sized),
        ask: &Ask,
        queue: &QueueRule,
        on_queued: impl FnOnce(),
    ) -> Decision {
        let ((mut decision, ticket), place) = self.visit(key, &ask.rule, |cell, now| {
            let mut decision = cell.decide(ask, Mode::Spend, now);
            let mut ticket = None;
            if let Err(refusal) = &mut decision.outcome
                && refusal.reason() == Reason::LimitReached
            {
                match cell.join(queue, ask.permits, now) {
                    Ok(issued) => ticket = Some(issued),
                    Err(no_place) => *refusal = no_place,
                }
            }
            (decision, ticket)
        });
        if let (Some(ticket), Some((shard, index))) = (ticket, place) {
            let waiter = Waiter::new(shard, index, ticket, ask, queue.max_wait);
            on_queued();
            decision = waiter.await;
        }
        lend(&mut decision, place, ask);
        decision
    }

    pub fn refund(self: &Arc<Self>, key: &(impl Lookup<K> + ?Sized), ask: &Ask, receipt: Receipt) {
        self.visit(key, &ask.rule, |cell, now| cell.refund(receipt, ask.permits, now));
    }

    pub fn peek(self: &Arc<Self>, key: &(impl Lookup<K> + ?Sized), rule: &Rule) -> Quota {
        self.visit(key, rule, |cell, now| cell.standing(now).quota()).0
    }

    pub fn reset(self: &Arc<Self>, key: &(impl Lookup<K> + ?Sized), rule: &Rule) {
        self.visit(key, rule, Cell::reset);
    }

    pub fn cap(&self, max_keys: usize) {
        self.max_keys.store(max_keys, Relaxed);
    }

    /// Carries every key over to new numbers, a shard at a time.
    pub fn change_rule(&self, rule: &Rule) {
        for shard in self.shards.iter().filter_map(OnceLock::get) {
            let mut keys = shard.keys.lock();
            if keys.cells.rule != *rule {
                keys.advance_to(self.clock.now());
                let wakers = keys.change_rule(rule);
                drop(keys);
                wakers.into_iter().for_each(Waker::wake);
            }
        }
    }

    /// A key's shard and hash.
    #[inline]
    fn locate(&self, key: &(impl Lookup<K> + ?Sized), rule: &Rule) -> (&Arc<Shard<K>>, u64) {
        let hash = self.hasher.hash_one(key);
        // The hash table itself uses the lowest bits and the highest.
        let shard = &self.shards[(hash >> 32) as usize & (self.shards.len() - 1)];
        (shard.get_or_init(|| Arc::new(Shard::new(rule, self.clock))), hash)
    }

    /// Lends a key's cell, up to date under `rule`, and stores what becomes of it.
    fn visit<R>(
        self: &Arc<Self>,
        key: &(impl Lookup<K> + ?Sized),
        rule: &Rule,
        visit: impl FnOnce(&mut Cell, Micros) -> R,
    ) -> (R, Place<'_, K>) {
        let (shard, hash) = self.locate(key, rule);
        let mut guard = shard.keys.lock();
        let keys = &mut *guard;
        let now = keys.time_for(rule, &self.clock);
        let word = keys.entries.find_mut(hash, |(stored, _)| key.matches(stored)).map(|(_, word)| word);
        let mut cell = match word.as_deref().map(|word| word.get()) {
            Some(Stored::Cell(index)) => {
                let cell = &mut keys.cells.slab[index];
                cell.catch_up(rule, now);
                let result = visit(cell, now);
                let wakers = cell.settle(now);
                drop(guard);
                wakers.into_iter().for_each(Waker::wake);
                return (result, Some((shard, index)));
            }
            Some(Stored::Packed { bits, refused }) => Cell::unpack(&keys.cells.rule, bits, refused),
            None => Cell::unpack(rule, 0, false),
        };
        cell.catch_up(rule, now);
        let result = visit(&mut cell, now);
        // A cell that was not stored has no waiter but the visitor.
        drop(cell.settle(now));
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
        if !reuses_room && !self.sweeper.count_key_within(self.max_keys.load(Relaxed)) {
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
        let word = keys.cells.store(cell);
        keys.entries.insert_unique(hash, (key, word), |(key, _)| self.hasher.hash_one(key));
        word
    }
}

/// Makes granted concurrency permits come back when the grant is dropped.
#[inline]
fn lend<K: Hash + Send + 'static>(decision: &mut Decision, place: Place<'_, K>, ask: &Ask) {
    if let (false, Ok(grant), Some((shard, id))) = (ask.rule.is_timed(), &mut decision.outcome, place) {
        grant.lease = Some(Lease { lender: shard.clone(), id, permits: ask.permits });
    }
}

impl<K: Hash + Send + 'static> Sweep for Table<K> {
    fn sweeper(&self) -> &Sweeper {
        &self.sweeper
    }

    fn sweep(&self) -> Option<Micros> {
        let shards = self.shards.iter().filter_map(OnceLock::get);
        let idle_in = shards.filter_map(|shard| {
            let mut keys = shard.keys.lock();
            let before = keys.entries.len();
            keys.advance_to(self.clock.now());
            let idle_in = keys.sweep(&self.hasher);
            self.sweeper.uncount_keys(before - keys.entries.len());
            idle_in
        });
        idle_in.min()
    }
}
