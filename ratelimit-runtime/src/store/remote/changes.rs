//! What this process did to one key that the backend has yet to confirm.
//!
//! However long an outage lasts, a key has one charge for each segment of its limits, and a few
//! changes for each request in flight.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock},
};

use super::{
    action::{Action, Item},
    ahead::Ahead,
    lineup::Shared,
    record::Record,
};
use crate::algorithm::{Algorithm, Meter, Micros, Receipt, Rule};

/// Changes are numbered in the order in which they were made.
pub(super) type Serial = u64;

/// A job whose answer came too late for its caller. If it spends, this gets the backend's time of that.
#[derive(Clone, Default)]
pub(crate) struct LateJob(Arc<OnceLock<Micros>>);

impl PartialEq for LateJob {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl LateJob {
    pub fn note_spent(&self, at: Micros) {
        self.0.get_or_init(|| at);
    }

    /// A grant that stood in for the job must be undone as the backend dated it.
    pub fn correct(&self, receipt: Receipt, rule: &Rule) -> Receipt {
        self.0.get().map_or(receipt, |&at| Receipt { at, algorithm: rule.algorithm, ..receipt })
    }
}

#[derive(Default)]
pub(super) struct Changes {
    list: VecDeque<Change>,
    /// Each undoes the change whose number it has, and waits until that is confirmed. Calls can
    /// overtake each other when one has to be sent again.
    held_back: Vec<Change>,
    issued: Serial,
    /// The latest that was sent.
    sent: Serial,
}

struct Change {
    serial: Serial,
    action: Action,
    item: Item,
    /// A job that may do the same. Then this is never sent.
    stands_in_for: Option<LateJob>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn has_unsent(&self) -> bool {
        self.list.back().is_some_and(|change| change.serial > self.sent)
    }

    /// Whether losing these would keep permits from a client.
    pub fn give_back(&self) -> bool {
        self.list.iter().chain(&self.held_back).any(|change| !matches!(change.action, Action::Charge(_)))
    }

    pub fn is_sent(&self, serial: Serial) -> bool {
        serial <= self.sent
            || self.position(serial).is_some_and(|index| self.list[index].stands_in_for.is_some())
    }

    pub fn push(&mut self, action: Action, item: Item) -> Serial {
        self.issued += 1;
        self.list.push_back(Change { serial: self.issued, action, item, stands_in_for: None });
        self.issued
    }

    fn find_unsent(&self, wanted: impl Fn(&Change) -> bool) -> Option<usize> {
        let unsent = self.list.iter().enumerate().rev().take_while(|(_, change)| change.serial > self.sent);
        unsent
            .filter(|(_, change)| change.stands_in_for.is_none() && wanted(change))
            .map(|(index, _)| index)
            .next()
    }

    /// Adds a charge, to an earlier one if they come back together. That comes to `most`. The span is
    /// from the start of a calendar's period to the charge's date.
    pub fn charge(
        &mut self,
        limit: &Shared,
        permits: u64,
        Range { start, end: at }: Range<Micros>,
        most: u64,
    ) -> Serial {
        let rule = limit.rule();
        let goes_with = |earlier: Micros| match rule.algorithm {
            Algorithm::FixedWindow => earlier == at,
            Algorithm::SlidingWindow => earlier / rule.pace == at / rule.pace,
            Algorithm::Calendar => earlier >= start,
            _ => true,
        };
        let date = |change: &Change| match change.action {
            Action::Charge(at) if change.item.limit == *limit => Some(at),
            _ => None,
        };
        if let Some(index) = self.find_unsent(|change| date(change).is_some_and(goes_with)) {
            let change = &mut self.list[index];
            (change.action, change.item.permits) =
                (Action::Charge(at), most.min(change.item.permits + permits));
            return change.serial;
        }
        let sent = self.sent;
        self.list.retain(|change| {
            change.serial <= sent
                || change.stands_in_for.is_some()
                || date(change).is_none_or(|date| at < date + rule.window)
        });
        self.push(Action::Charge(at), Item { limit: limit.clone(), permits, lease: None })
    }

    /// Takes permits off a charge that was not sent. One that is gone had run out.
    pub fn uncharge(&mut self, serial: Serial, permits: u64) {
        if let Some(index) = self.position(serial) {
            match self.list[index].item.permits.saturating_sub(permits) {
                0 => drop(self.list.remove(index)),
                rest => self.list[index].item.permits = rest,
            }
        }
    }

    pub fn let_last_stand_in(&mut self, job: &LateJob) {
        self.list.back_mut().into_iter().for_each(|change| change.stands_in_for = Some(job.clone()));
    }

    /// What stood in for a job's `item` is done if the job spent, and to be sent if not. Says whether there was any.
    pub fn resolve(&mut self, job: &LateJob, item: &Item, is_spent: bool) -> bool {
        let stands_in =
            |change: &&Change| change.stands_in_for.as_ref() == Some(job) && change.item.limit == item.limit;
        let found: Vec<_> =
            self.list.iter().filter(stands_in).map(|it| (it.serial, it.action, it.item.clone())).collect();
        for (serial, action, item) in &found {
            let anew = if is_spent { *serial } else { self.push(*action, item.clone()) };
            for later in self.held_back.iter_mut().filter(|later| later.serial == *serial) {
                later.serial = anew;
                if let Action::Settle(receipt, ..) = &mut later.action {
                    *receipt = job.correct(*receipt, item.limit.rule());
                }
            }
            self.confirm(*serial);
        }
        !found.is_empty()
    }

    /// Adds a change that must come after the one numbered `earlier`.
    pub fn push_after(&mut self, earlier: Option<Serial>, action: Action, item: Item) {
        match earlier.filter(|earlier| self.position(*earlier).is_some()) {
            Some(serial) => self.held_back.push(Change { serial, action, item, stands_in_for: None }),
            None => drop(self.push(action, item)),
        }
    }

    fn position(&self, serial: Serial) -> Option<usize> {
        self.list.binary_search_by_key(&serial, |change| change.serial).ok()
    }

    /// Says whether the backend knows of the lease, and so must hear of its end.
    pub fn release(&mut self, item: Item) -> bool {
        let is_hold = |change: &Change| change.action == Action::Hold && change.item.lease == item.lease;
        let hold = self.list.iter().rposition(is_hold).map(|index| (index, self.list[index].serial));
        if let Some((index, _)) = hold.filter(|(_, serial)| !self.is_sent(*serial)) {
            self.list.remove(index);
            return false;
        }
        self.push_after(hold.map(|(_, serial)| serial), Action::Release, item);
        true
    }

    /// Passes on those that were not sent. `record` has them all, and `is_ahead` if they were set aside.
    pub fn send(
        &mut self,
        record: &mut Record,
        now: Micros,
        is_ahead: bool,
        mut post: impl FnMut(Serial, Action, Item),
    ) {
        let sent = std::mem::replace(&mut self.sent, self.issued);
        let first = self.list.partition_point(|change| change.serial <= sent);
        for Change { serial, action, item, .. } in
            self.list.range_mut(first..).filter(|it| it.stands_in_for.is_none())
        {
            let rule = item.limit.rule();
            // A bucket has refilled since, which the backend cannot tell from one sum.
            if rule.algorithm == Algorithm::TokenBucket
                && let Some(tally) = record.tallies.iter_mut().find(|it| it.rule.counter() == rule.counter())
            {
                tally.usage.expire(&tally.rule, now);
                let lacking = tally.usage.used(&tally.rule, now);
                match action {
                    Action::Charge(at) if !is_ahead || now >= *at + Ahead::LIFETIME => {
                        (item.permits, *at) = (item.permits.min(lacking), now);
                    }
                    Action::Settle(_, used, at) if now >= *at + Ahead::LIFETIME => {
                        (*used, *at) = ((*used).min(item.permits + lacking), now);
                    }
                    _ => {}
                }
            }
            // A short window may have begun and ended elsewhere, and this one must not overlap it.
            if let (Action::Charge(at), Algorithm::FixedWindow) = (&mut *action, rule.algorithm)
                && is_ahead
                && rule.window < Ahead::LIFETIME
                && now < *at + rule.window
            {
                *at = now;
            }
            post(*serial, *action, item.clone());
        }
    }

    /// The backend is done with a change. Says whether others were waiting for that.
    pub fn confirm(&mut self, serial: Serial) -> bool {
        self.position(serial).and_then(|index| self.list.remove(index));
        let freed: Vec<_> = self.held_back.extract_if(.., |it| it.serial == serial).collect();
        let were_waiting = !freed.is_empty();
        for Change { action, item, .. } in freed {
            self.push(action, item);
        }
        if self.list.is_empty() {
            self.list.shrink_to_fit();
        }
        were_waiting
    }

    /// Adds them to the backend's record as of `since`, each at its own time.
    pub fn replay(&self, record: &mut Record, mut since: Micros, now: Micros) {
        for Change { action, item, .. } in self.list.iter().chain(&self.held_back) {
            if let Action::Charge(at) | Action::Settle(.., at) = action {
                since = since.max(now.min(*at));
            }
            action.apply(item, record, since);
        }
    }
}
