//! What a backend takes from a view, and what it tells one.

use super::{FRESH_FOR, State, View};
use crate::{
    algorithm::Micros,
    store::remote::{
        action::{Action, Item},
        ahead::Ahead,
        changes::{LateJob, Serial},
        lineup::Shared,
        record::Record,
    },
};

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

impl View {
    /// Whether the backend should look for what an earlier release stored.
    pub fn may_have_earlier_usage(&self) -> bool {
        let state = self.state.lock();
        state.heard_at.is_none() || state.record.is_incomplete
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
    pub(in crate::store::remote) fn send_changes(
        &self,
        ours: Micros,
        mut send: impl FnMut(Option<Serial>, Action, Item),
    ) {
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
    pub(in crate::store::remote) fn renewed(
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
    pub(in crate::store::remote) fn confirm(&self, action: Action, change: Option<Serial>) -> bool {
        let State { changes, leases, .. } = &mut *self.state.lock();
        match action {
            Action::Spend => (leases.held, leases.confirmed) = (leases.held + 1, leases.confirmed + 1),
            Action::Hold => leases.confirmed += 1,
            Action::Release => leases.confirmed = leases.confirmed.saturating_sub(1),
            _ => {}
        }
        change.is_some_and(|change| changes.confirm(change))
    }

    pub(in crate::store::remote) fn expect_late(&self, job: LateJob, item: &Item) {
        self.state.lock().late.push((job, item.limit.rule().counter()));
    }

    /// Says whether a late job's permits were granted here meanwhile. If it spent them, that is their charge.
    pub(in crate::store::remote) fn resolve_late(&self, job: &LateJob, item: &Item, is_spent: bool) -> bool {
        let State { changes, leases, late, .. } = &mut *self.state.lock();
        late.iter()
            .position(|(it, id)| it == job && *id == item.limit.rule().counter())
            .map(|index| late.swap_remove(index));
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
