//! Permits that a view grants with no call, and settling any grant.

use super::{State, View};
use crate::{
    algorithm::{Concurrency, Meter, Micros, Receipt, Summary, Usage},
    store::remote::{
        action::{Action, Item},
        ahead::Ahead,
        changes::{LateJob, Serial},
        lineup::Shared,
    },
};

/// Permits that this process granted by itself.
pub(in crate::store::remote) struct LocalGrant {
    charge: Serial,
    basis: Basis,
}

/// Why this process grants permits by itself.
#[derive(PartialEq)]
enum Basis {
    Ahead,
    Outage,
    Late(LateJob),
}

impl View {
    /// Grants permits without the backend, if they fit.
    pub(in crate::store::remote) fn spend(
        &self,
        item: &Item,
        late: Option<LateJob>,
        ours: Micros,
    ) -> Option<(Receipt, LocalGrant)> {
        let mut state = self.state.lock();
        state.advance_to(ours);
        let late = late.filter(|job| state.late.contains(&(job.clone(), item.limit.rule().counter())));
        state.spend(item, late.map_or(Basis::Outage, Basis::Late))
    }

    /// Grants permits that were taken ahead, if there are any. Also says whether to ask for more.
    pub(in crate::store::remote) fn spend_ahead(
        &self,
        item: &Item,
        ours: Micros,
    ) -> (Option<(Receipt, LocalGrant)>, bool) {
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
        if grant.is_some() {
            state.ahead[index].spend(item.permits);
        }
        (grant, state.ahead[index].falls_due(ours))
    }

    /// Counts permits that passed without this view, whether or not they fit.
    pub(in crate::store::remote) fn charge(
        &self,
        limit: &Shared,
        Summary { permits, age }: Summary,
        ours: Micros,
    ) {
        let state = &mut *self.state.lock();
        let now = state.advance_to(ours);
        let (action, item) =
            (Action::Charge(now.saturating_sub(age)), Item { limit: limit.clone(), permits, lease: None });
        action.apply(&item, &mut state.record, now);
        state.changes.push(action, item);
    }

    /// Has what was taken ahead go back. Says whether there is any.
    pub fn give_up_ahead(&self, ours: Micros) -> bool {
        let mut state = self.state.lock();
        state.ahead.iter_mut().for_each(|ahead| ahead.give_up(ours));
        state.ahead.iter().any(Ahead::is_in_use)
    }

    /// Changes a grant to `used` permits. Says whether the backend should hear of it now.
    pub(in crate::store::remote) fn settle(
        &self,
        item: Item,
        receipt: Receipt,
        local: Option<&LocalGrant>,
        used: u64,
        ours: Micros,
    ) -> bool {
        let state = &mut *self.state.lock();
        let now = state.advance_to(ours);
        let receipt = match local {
            Some(LocalGrant { basis: Basis::Late(job), .. }) => job.correct(receipt, item.limit.rule()),
            _ => receipt,
        };
        let action = Action::Settle(receipt, used, now);
        action.apply(&item, &mut state.record, now);
        let is_unsent =
            |it: &&LocalGrant| !matches!(it.basis, Basis::Late(_)) && !state.changes.is_sent(it.charge);
        match local.filter(is_unsent) {
            Some(LocalGrant { charge, basis }) if used < item.permits => {
                state.changes.uncharge(*charge, item.permits - used);
                if let Some(ahead) = state.ahead(&item.limit).filter(|_| *basis == Basis::Ahead) {
                    ahead.refund(item.permits - used);
                }
                return false;
            }
            Some(local) => drop(state.charge(&item, used - item.permits, &local.basis)),
            None => state.changes.push_after(local.map(|local| local.charge), action, item),
        }
        true
    }

    /// Says whether the backend should hear of it.
    pub(in crate::store::remote) fn release(&self, item: Item) -> bool {
        let mut state = self.state.lock();
        state.leases.held = state.leases.held.saturating_sub(1);
        state.changes.release(item)
    }
}

impl State {
    fn spend(&mut self, item: &Item, basis: Basis) -> Option<(Receipt, LocalGrant)> {
        let (Shared { lineup, index }, rule, now) = (&item.limit, item.limit.rule(), self.now);
        let (receipt, charge) = if rule.is_timed() {
            let fits = self.record.usage(&lineup.rules, *index, now).admit(rule, now, item.permits, true);
            fits.then(|| self.charge(item, item.permits, &basis))?
        } else {
            let leases = Concurrency(self.leases());
            leases.fits(rule, now, 1).then(|| (leases.receipt(rule, now), 0))?
        };
        if item.lease.is_some() {
            self.leases.held += 1;
            self.changes.push(Action::Hold, item.clone());
            if let Basis::Late(job) = &basis {
                self.changes.let_last_stand_in(job);
            }
        }
        Some((receipt, LocalGrant { charge, basis }))
    }

    /// Notes permits that were just spent from `record`, for the backend.
    fn charge(&mut self, Item { limit, .. }: &Item, permits: u64, basis: &Basis) -> (Receipt, Serial) {
        let usage = self.record.usage(&limit.lineup.rules, limit.index, self.now);
        let mut receipt = usage.receipt(limit.rule(), self.now);
        let start = if let Usage::Calendar(window) = usage { window.period.start } else { 0 };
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
        let most = if *basis == Basis::Ahead { u64::MAX } else { receipt.used };
        (receipt, self.changes.charge(limit, permits, start..receipt.at, most))
    }
}
