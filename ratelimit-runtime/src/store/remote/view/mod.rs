//! All that this process knows of one shared key. Methods take the time by our clock.

mod granting;
mod syncing;

use std::{sync::Arc, task::Waker};

pub(super) use self::granting::LocalGrant;
#[cfg(feature = "redis")]
pub(crate) use self::syncing::{Reading, Timing};
use super::{
    ahead::Ahead,
    changes::{Changes, LateJob},
    lineup::Shared,
    record::Record,
};
use crate::{
    algorithm::{Concurrency, CounterId, Meter, Micros, Summary, Usage},
    lock::Lock,
    store::{decision::Partition, forecast::Standing, queue::Queue},
};

/// So also how long another process's refund or reset can go unnoticed.
const FRESH_FOR: Micros = 100_000;
/// Other processes' requests end without a word, so in an outage their leases count only this long.
const LEASES_KNOWN_FOR: Micros = 2_000_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub lineup: Arc<str>,
    /// Of a concurrency limit. Time-based ones are all in one record.
    pub rank: Option<u8>,
    pub key: Partition,
}

pub(crate) struct View {
    pub name: Name,
    state: Lock<State>,
}

/// Tells apart the queues of one key's limits.
pub(super) type QueueId = usize;

#[derive(Default)]
struct State {
    /// The backend's, and the changes since.
    record: Record,
    changes: Changes,
    leases: Leases,
    queues: Vec<(QueueId, Queue)>,
    ahead: Vec<Ahead>,
    /// Jobs whose callers have gone on without them, and that may yet spend.
    late: Vec<(LateJob, CounterId)>,
    /// The backend's time, as of the last visit.
    now: Micros,
    /// From our time to the backend's.
    skew: Micros,
    /// By our clock.
    heard_at: Option<Micros>,
    fresh_until: Micros,
}

#[derive(Default)]
struct Leases {
    held: u64,
    /// Of ours, in the backend.
    confirmed: u64,
    others: u64,
}

impl Name {
    pub fn new(Shared { lineup, index }: &Shared, key: Partition) -> Self {
        let rank = (!lineup.rules[*index].is_timed()).then(|| lineup.ranks[*index]);
        Self { lineup: lineup.name.clone(), rank, key }
    }
}

impl State {
    fn advance_to(&mut self, ours: Micros) -> Micros {
        self.now = self.now.max(ours + self.skew);
        if self.heard_at.is_some_and(|at| ours >= at + LEASES_KNOWN_FOR) {
            self.leases.others = 0;
            self.record.tallies.iter_mut().for_each(|tally| tally.ahead_elsewhere = 0);
        }
        self.now
    }

    fn leases(&self) -> u64 {
        self.leases.held + self.leases.others
    }

    fn ahead(&mut self, limit: &Shared) -> Option<&mut Ahead> {
        self.ahead.iter_mut().find(|ahead| ahead.limit.rule().counter() == limit.rule().counter())
    }
}

impl View {
    pub(super) fn new(name: Name, skew: Micros) -> Self {
        Self { name, state: Lock::new(State { skew, ..State::default() }) }
    }

    /// Whether a reply has just come, and only time can have changed the key for the better.
    pub(super) fn is_fresh(&self, limit: &Shared, ours: Micros) -> bool {
        let state = self.state.lock();
        ours < state.fresh_until && state.leases() == 0 && state.record.is_under(&limit.lineup.rules)
    }

    /// Lends where the key stands with a limit, and its queue there.
    pub(super) fn visit<R>(
        &self,
        (limit, pends): (&Shared, bool),
        id: QueueId,
        ours: Micros,
        visit: impl FnOnce(Standing<'_>, &mut Queue) -> R,
    ) -> R {
        let mut guard = self.state.lock();
        let (state, rule) = (&mut *guard, limit.rule());
        let (now, leases) = (state.advance_to(ours), state.leases());
        if !state.record.is_under(&limit.lineup.rules) {
            // The backend has yet to start the key on these limits, and must hear of them.
            state.fresh_until = 0;
        }
        let (usage, ahead_elsewhere) = if rule.is_timed() {
            state.record.usage(&limit.lineup.rules, limit.index, now);
            let tally = &state.record.tallies[limit.index];
            (&tally.usage, tally.ahead_elsewhere)
        } else {
            (&Usage::Concurrency(Concurrency(leases)), 0)
        };
        // Leases say that some permits are pending, and not which.
        let pending = if pends && leases > 0 { usage.used(rule, now) } else { ahead_elsewhere };
        let known = state.queues.iter().position(|(known, _)| *known == id);
        let mut queue = known.map(|index| state.queues.swap_remove(index).1).unwrap_or_default();
        let (result, wakers) =
            (visit(Standing { rule, usage, pending, now }, &mut queue), queue.take_wakers());
        if queue.is_unused() {
            state.queues.shrink_to_fit();
        } else {
            state.queues.push((id, queue));
        }
        drop(guard);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// The key's usage under a time-based limit, if the view has that counter.
    pub(super) fn summary(&self, limit: &Shared, ours: Micros) -> Option<Summary> {
        let mut state = self.state.lock();
        let now = state.advance_to(ours);
        let tally = state.record.tallies.iter_mut().find(|it| it.rule.counter() == limit.rule().counter())?;
        tally.usage.expire(&tally.rule, now);
        Some(tally.usage.summary(&tally.rule, now))
    }

    pub(super) fn ahead_elsewhere(&self, limit: &Shared) -> u64 {
        self.state
            .lock()
            .record
            .tallies
            .iter()
            .find(|it| it.rule == *limit.rule())
            .map_or(0, |it| it.ahead_elsewhere)
    }

    pub(super) fn has_queues(&self) -> bool {
        !self.state.lock().queues.is_empty()
    }

    /// The lower, the less is lost by forgetting the view. Nothing is at zero.
    pub(super) fn worth(&self, ours: Micros) -> u64 {
        let mut state = self.state.lock();
        let now = state.advance_to(ours);
        match state.record.share_used(now) {
            _ if state.changes.give_back() => u64::MAX,
            share => share.max(u64::from(!state.changes.is_empty())),
        }
    }
}
