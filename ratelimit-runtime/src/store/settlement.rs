//! Settles a grant in memory, wherever a reload or a change of plan has put the key's usage since.

use std::sync::Arc;

use super::{
    counter::{Counter, changing, in_memory},
    decision::Partition,
    memory::{Access, Table},
    slots::{has_varied, taken_slots},
};
use crate::algorithm::{Handover, Receipt, Rule};

#[derive(Clone, Copy)]
pub(super) struct Settlement {
    pub key: Partition,
    pub receipt: Receipt,
    pub taken: u64,
    pub used: u64,
    /// Pending permits are never copied to another counter.
    pub was_pending: bool,
}

pub(super) fn settle_in_memory(own: &Counter, slots: &[Arc<Counter>], rule: &Rule, settlement: Settlement) {
    let Settlement { key, receipt, taken, used, was_pending } = settlement;
    let settle = |counter: &Counter| changing!(counter, key, rule, |key| key.settle(receipt, taken, used));
    if !has_varied(slots) {
        settle(own);
        own.copies_since(receipt.at).iter().filter(|_| !was_pending).for_each(|copy| settle(copy));
        return;
    }
    let (in_use, is_more) = (taken_slots(slots, key, rule), used > taken);
    let find = |id| in_use.iter().find(|it| it.id == id);
    let Some(own) = find(rule.counter()) else {
        // It has drained, and its slot may be another limit's by now.
        let free = (0..slots.len()).find(|slot| in_use.iter().all(|it| it.slot != *slot));
        return free.filter(|_| is_more).into_iter().for_each(|slot| settle(&slots[slot]));
    };
    settle(&slots[own.slot]);
    let now = slots[0].settings.clock.now();
    let concerns = |it: &Handover| it.concerns(own.id, own.past.is_retired, receipt.at, is_more, now);
    if let Some(heir) =
        own.past.handover.filter(|it| !was_pending && concerns(it)).and_then(|it| find(it.heir))
    {
        settle(&slots[heir.slot]);
    }
}
