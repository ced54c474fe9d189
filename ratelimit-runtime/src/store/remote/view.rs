//! All that this process knows of one shared key.

use std::{sync::Arc, task::Waker};

use super::{
    action::{Action, Item},
    changes::{Changes, Serial},
    lineup::Shared,
    record::Record,
};
use crate::{
    algorithm::{Algorithm, Concurrency, Meter, Micros, Receipt, Usage},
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

/// What the backend says of a key.
pub(crate) enum Reading {
    Record(Record),
    /// How many there are, in all processes.
    Leases(u64),
}

/// Permits that this process granted by itself.
#[derive(Clone, Copy)]
pub(super) struct LocalGrant {
    pub receipt: Receipt,
    pub charge: Serial,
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
    /// The backend's time, as of the last visit.
    now: Micros,
    /// From our time to the backend's, wrapping.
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
        self.now = self.now.max(ours.wrapping_add(self.skew));
        if self.heard_at.is_some_and(|at| ours >= at + LEASES_KNOWN_FOR) {
            self.leases.others = 0;
        }
        self.now
    }

    fn leases(&self) -> u64 {
        self.leases.held + self.leases.others
    }

    /// Notes permits that were just spent from `record`, for the backend.
    fn charge(&mut self, item: Item) -> LocalGrant {
        let Shared { lineup, index } = &item.limit;
        let usage = self.record.usage(&lineup.rules, *index, self.now);
        let mut receipt = usage.receipt(item.limit.rule(), self.now);
        if let Usage::FixedWindow(window) = usage {
            // The backend's window may have begun later.
            receipt = Receipt { at: window.0.at, ..receipt.carried_over() };
        }
        LocalGrant {
            receipt,
            charge: self.changes.charge(Item { lease: None, ..item }, receipt.at, receipt.used),
        }
    }
}

/// What requests do with a view. Times are by our clock.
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
        let usage = match rule.algorithm {
            Algorithm::Concurrency => &Usage::Concurrency(Concurrency(leases)),
            _ => &*state.record.usage(&limit.lineup.rules, limit.index, now),
        };
        // Leases say that some permits are pending, and not which.
        let pending = if pends && leases > 0 { usage.used(rule, now) } else { 0 };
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

    /// Grants permits without the backend, if they fit.
    pub(super) fn spend(&self, item: &Item, ours: Micros) -> Option<LocalGrant> {
        let (mut state, Shared { lineup, index }, rule) = (self.state.lock(), &item.limit, item.limit.rule());
        let now = state.advance_to(ours);
        let grant = if rule.is_timed() {
            let fits = state.record.usage(&lineup.rules, *index, now).admit(rule, now, item.permits, true);
            fits.then(|| state.charge(item.clone()))?
        } else {
            let leases = Concurrency(state.leases());
            leases.fits(rule, now, 1).then(|| LocalGrant { receipt: leases.receipt(rule, now), charge: 0 })?
        };
        if item.lease.is_some() {
            state.leases.held += 1;
            state.changes.push(Action::Hold, item.clone());
        }
        Some(grant)
    }

    /// Changes a grant to `used` permits. It has a `charge` unless the backend made it.
    pub(super) fn settle(
        &self,
        item: Item,
        receipt: Receipt,
        charge: Option<Serial>,
        used: u64,
        ours: Micros,
    ) {
        let (state, action) = (&mut *self.state.lock(), Action::Settle(receipt, used));
        let now = state.advance_to(ours);
        action.apply(&item, &mut state.record, now);
        match charge.filter(|charge| !state.changes.is_sent(*charge)) {
            Some(charge) if used < item.permits => state.changes.uncharge(charge, item.permits - used),
            Some(_) => drop(state.charge(Item { permits: used - item.permits, ..item })),
            None => state.changes.push_after(charge, action, item),
        }
    }

    pub(super) fn release(&self, item: Item) {
        let mut state = self.state.lock();
        state.leases.held = state.leases.held.saturating_sub(1);
        state.changes.release(item);
    }

    pub(super) fn reset(&self, item: &Item, ours: Micros) {
        let state = &mut *self.state.lock();
        let now = state.advance_to(ours);
        state.changes.drop_charges(item);
        Action::Reset.apply(item, &mut state.record, now);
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

/// What a backend does with a view.
impl View {
    pub fn is_unheard_of(&self) -> bool {
        self.state.lock().heard_at.is_none()
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.state.lock().changes.has_unsent()
    }

    pub(super) fn send_changes(&self, ours: Micros, send: impl FnMut(Serial, Action, Item)) {
        let state = &mut *self.state.lock();
        if state.changes.has_unsent() {
            let now = state.advance_to(ours);
            state.changes.send(&mut state.record, now, send);
        }
    }

    /// The backend is done with a change, or has granted a lease. Says whether there is more to send.
    pub(super) fn confirm(&self, action: Action, change: Option<Serial>) -> bool {
        let State { changes, leases, .. } = &mut *self.state.lock();
        match action {
            Action::Spend => (leases.held, leases.confirmed) = (leases.held + 1, leases.confirmed + 1),
            Action::Hold => leases.confirmed += 1,
            Action::Release => leases.confirmed = leases.confirmed.saturating_sub(1),
            _ => {}
        }
        change.inspect(|change| changes.confirm(*change));
        changes.has_unsent()
    }

    /// Takes in what the backend said at its time `now`, once all that it had done is confirmed.
    pub fn hear(&self, reading: Reading, now: Micros, ours: Micros) {
        let state = &mut *self.state.lock();
        (state.now, state.skew, state.heard_at) = (now, now.wrapping_sub(ours), Some(ours));
        match reading {
            Reading::Leases(all) => state.leases.others = all.saturating_sub(state.leases.confirmed),
            Reading::Record(record) => {
                (state.record, state.fresh_until) = (record, ours + FRESH_FOR);
                state.changes.replay(&mut state.record, now);
            }
        }
    }
}
