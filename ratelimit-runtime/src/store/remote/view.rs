//! All that this process knows of one shared key.

use std::{sync::Arc, task::Waker};

use super::{
    action::{Action, Item},
    ahead::Ahead,
    changes::{Changes, LateJob, Serial},
    lineup::Shared,
    record::Record,
};
use crate::{
    algorithm::{Concurrency, Meter, Micros, Receipt, Usage},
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

/// When a call was sent and answered by our clock, and when it ran by the backend's.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub sent: Micros,
    pub at: Micros,
    pub received: Micros,
}

impl Timing {
    /// Changes the difference between the clocks as little as agrees with this call, so a slow one misleads nobody.
    pub fn correct(self, skew: Micros) -> Micros {
        skew.min(self.at.saturating_sub(self.sent)).max(self.at.saturating_sub(self.received))
    }
}

/// Permits that this process granted by itself.
#[derive(Clone, Copy)]
pub(super) struct LocalGrant {
    charge: Serial,
    basis: Basis,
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
    late: Vec<LateJob>,
    /// The backend's time, as of the last visit.
    now: Micros,
    /// From our time to the backend's.
    skew: Micros,
    /// By our clock.
    heard_at: Option<Micros>,
    fresh_until: Micros,
}

/// Why this process grants permits by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Basis {
    Ahead,
    Outage,
    Late(LateJob),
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

    fn spend(&mut self, item: &Item, basis: Basis) -> Option<(Receipt, LocalGrant)> {
        let (Shared { lineup, index }, rule, now) = (&item.limit, item.limit.rule(), self.now);
        let (receipt, charge) = if rule.is_timed() {
            let fits = self.record.usage(&lineup.rules, *index, now).admit(rule, now, item.permits, true);
            fits.then(|| self.charge(item, item.permits, basis))?
        } else {
            let leases = Concurrency(self.leases());
            leases.fits(rule, now, 1).then(|| (leases.receipt(rule, now), 0))?
        };
        if item.lease.is_some() {
            self.leases.held += 1;
            self.changes.push(Action::Hold, item.clone());
            if let Basis::Late(job) = basis {
                self.changes.let_last_stand_in(job);
            }
        }
        Some((receipt, LocalGrant { charge, basis }))
    }

    /// Notes permits that were just spent from `record`, for the backend.
    fn charge(&mut self, Item { limit, .. }: &Item, permits: u64, basis: Basis) -> (Receipt, Serial) {
        let usage = self.record.usage(&limit.lineup.rules, limit.index, self.now);
        let mut receipt = usage.receipt(limit.rule(), self.now);
        if let Usage::FixedWindow(window) = usage {
            // The backend's window may have begun later.
            receipt = Receipt { at: window.0.at, ..receipt.carried_over() };
        }
        if let Basis::Late(job) = basis {
            let serial = self
                .changes
                .push(Action::Charge(receipt.at), Item { limit: limit.clone(), permits, lease: None });
            self.changes.let_last_stand_in(job);
            return (receipt.carried_over(), serial);
        }
        // Through a long outage, a bucket's charge must not grow past what it lacks.
        let most = if basis == Basis::Ahead { u64::MAX } else { receipt.used };
        (receipt, self.changes.charge(limit, permits, receipt.at, most))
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

    pub(super) fn has_queues(&self) -> bool {
        !self.state.lock().queues.is_empty()
    }

    /// Grants permits without the backend, if they fit.
    pub(super) fn spend(
        &self,
        item: &Item,
        late: Option<LateJob>,
        ours: Micros,
    ) -> Option<(Receipt, LocalGrant)> {
        let mut state = self.state.lock();
        state.advance_to(ours);
        let late = late.filter(|job| state.late.contains(job));
        state.spend(item, late.map_or(Basis::Outage, Basis::Late))
    }

    /// Grants permits that were taken ahead, if there are any. Also says whether to ask for more.
    pub(super) fn spend_ahead(&self, item: &Item, ours: Micros) -> (Option<(Receipt, LocalGrant)>, bool) {
        let state = &mut *self.state.lock();
        state.advance_to(ours);
        let known =
            state.ahead.iter().position(|it| it.limit.rule().counter() == item.limit.rule().counter());
        let index = known.unwrap_or_else(|| {
            state.ahead.retain(|it| it.is_in_use() || item.limit.lineup.rules.contains(it.limit.rule()));
            state.ahead.reserve_exact(1);
            state.ahead.push(Ahead::new(item.limit.clone()));
            state.ahead.len() - 1
        });
        let is_covered = state.ahead[index].covers(&item.limit, item.permits, ours);
        let is_next = !state.queues.iter().any(|(_, queue)| queue.blocks_newcomers());
        let grant = (is_covered && is_next).then(|| state.spend(item, Basis::Ahead)).flatten();
        grant.inspect(|_| state.ahead[index].spend(item.permits));
        (grant, state.ahead[index].falls_due(ours))
    }

    /// Has what was taken ahead go back. Says whether there is any.
    pub fn give_up_ahead(&self, ours: Micros) -> bool {
        let mut state = self.state.lock();
        state.ahead.iter_mut().for_each(|ahead| ahead.give_up(ours));
        state.ahead.iter().any(Ahead::is_in_use)
    }

    /// Changes a grant to `used` permits. Says whether the backend should hear of it now.
    pub(super) fn settle(
        &self,
        item: Item,
        receipt: Receipt,
        local: Option<LocalGrant>,
        used: u64,
        ours: Micros,
    ) -> bool {
        let state = &mut *self.state.lock();
        let now = state.advance_to(ours);
        let action = Action::Settle(receipt, used, now);
        action.apply(&item, &mut state.record, now);
        let is_unsent =
            |it: &LocalGrant| !matches!(it.basis, Basis::Late(_)) && !state.changes.is_sent(it.charge);
        match local.filter(is_unsent) {
            Some(LocalGrant { charge, basis }) if used < item.permits => {
                state.changes.uncharge(charge, item.permits - used);
                if let Some(ahead) = state.ahead(&item.limit).filter(|_| basis == Basis::Ahead) {
                    ahead.refund(item.permits - used);
                }
                return false;
            }
            Some(local) => drop(state.charge(&item, used - item.permits, local.basis)),
            None => state.changes.push_after(local.map(|local| local.charge), action, item),
        }
        true
    }

    /// Says whether the backend should hear of it.
    pub(super) fn release(&self, item: Item) -> bool {
        let mut state = self.state.lock();
        state.leases.held = state.leases.held.saturating_sub(1);
        state.changes.release(item)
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

    pub fn has_unsent(&self, ours: Micros) -> bool {
        let state = self.state.lock();
        state.changes.has_unsent() || state.ahead.iter().any(|ahead| ahead.is_to_renew(ours))
    }

    /// `None` if nothing is taken ahead. Otherwise, whether a renewal is due.
    pub fn is_to_renew(&self, ours: Micros) -> Option<bool> {
        let state = self.state.lock();
        state.ahead.iter().filter(|ahead| ahead.is_in_use()).map(|ahead| ahead.is_to_renew(ours)).max()
    }

    /// Passes on the changes that were not sent, and after them any renewals that are due.
    pub(super) fn send_changes(&self, ours: Micros, mut send: impl FnMut(Option<Serial>, Action, Item)) {
        let state = &mut *self.state.lock();
        if state.changes.has_unsent() {
            let (now, is_ahead) = (state.advance_to(ours), state.ahead.iter().any(Ahead::is_in_use));
            state.changes.send(&mut state.record, now, is_ahead, |serial, action, item| {
                send(Some(serial), action, item);
            });
        }
        for ahead in &mut state.ahead {
            if let Some((renewal, permits)) = ahead.renew(ours) {
                send(
                    None,
                    Action::TakeAhead(renewal),
                    Item { limit: ahead.limit.clone(), permits, lease: None },
                );
            }
        }
    }

    /// See [`Ahead::renewed`]. Says whether another renewal is due.
    pub(super) fn renewed(
        &self,
        limit: &Shared,
        answer: Option<(u64, Micros)>,
        is_far_from_limit: bool,
        ours: Micros,
    ) -> bool {
        self.state.lock().ahead(limit).is_some_and(|ahead| {
            ahead.renewed(answer, is_far_from_limit, ours);
            ahead.falls_due(ours)
        })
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
        change.is_some_and(|change| changes.confirm(change))
    }

    pub(super) fn expect_late(&self, job: LateJob) {
        self.state.lock().late.push(job);
    }

    /// Says whether a late job's permits were granted here meanwhile. If it spent them, that is their charge.
    pub(super) fn resolve_late(&self, job: LateJob, item: &Item, is_spent: bool) -> bool {
        let State { changes, leases, late, .. } = &mut *self.state.lock();
        late.iter().position(|it| *it == job).map(|index| late.swap_remove(index));
        let was_granted = changes.resolve(job, item, is_spent);
        leases.confirmed += u64::from(was_granted && is_spent && item.lease.is_some());
        was_granted
    }

    /// Takes in what the backend said, once all that it had done is confirmed.
    pub fn hear(&self, reading: Reading, timing: Timing) {
        let state = &mut *self.state.lock();
        state.skew = timing.correct(state.skew);
        (state.now, state.heard_at) = (timing.received + state.skew, Some(timing.received));
        match reading {
            Reading::Leases(all) => state.leases.others = all.saturating_sub(state.leases.confirmed),
            Reading::Record(record) => {
                (state.record, state.fresh_until) = (record, timing.received + FRESH_FOR);
                state.changes.replay(&mut state.record, timing.at, state.now);
            }
        }
    }
}
