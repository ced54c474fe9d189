//! Where a key's usage is kept in memory when a plan chooses its limits.
//!
//! A plan has a fixed number of counters, its slots. Each key has its own windows in them.

use std::{
    hash::Hasher,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use smallvec::SmallVec;

use super::{
    counter::{Counter, changing, in_memory},
    decision::Partition,
    memory::{Access, Past, Table},
};
use crate::algorithm::{CounterId, Handover, Rule, successions};

/// In place of a plan's first choice, once there has been another.
const VARIED: u64 = 2;

/// A slot that holds some of a key's usage.
#[derive(Clone, Copy)]
pub(super) struct Taken {
    pub slot: usize,
    pub id: CounterId,
    pub past: Past,
}

/// Notes the counters that a plan chose, and says whether it has ever chosen others. Until then
/// they are in the slots in this order, for every key.
#[inline]
pub(crate) fn slots_vary(slots: &[Arc<Counter>], chosen: impl Iterator<Item = CounterId>) -> bool {
    let mut hasher = ahash::AHasher::default();
    chosen.for_each(|id| hasher.write_u64(id.0));
    let (choice, first) = (hasher.finish() | 1, &slots[0].first_choice);
    match first.load(Relaxed) {
        VARIED => true,
        known if known == choice => false,
        _ => {
            let settle = |known| Some(if known == 0 || known == choice { choice } else { VARIED });
            first.fetch_update(Relaxed, Relaxed, settle).is_ok_and(|known| settle(known) == Some(VARIED))
        }
    }
}

/// For slots that were filled by an earlier process.
#[cfg(feature = "file")]
pub(crate) fn expect_any_choice(slots: &[Arc<Counter>]) {
    slots[0].first_choice.store(VARIED, Relaxed);
}

pub(super) fn has_varied(slots: &[Arc<Counter>]) -> bool {
    slots.first().is_some_and(|first| first.first_choice.load(Relaxed) == VARIED)
}

pub(super) fn taken_slots(slots: &[Arc<Counter>], key: Partition, any_rule: &Rule) -> SmallVec<[Taken; 2]> {
    let is_in_use = |counter: &Counter| counter.narrow.get().is_some() || counter.wide.get().is_some();
    let taken =
        slots.iter().enumerate().filter(|(_, counter)| is_in_use(counter)).filter_map(|(slot, counter)| {
            let (id, past) = in_memory!(counter, key, any_rule, |key| key.glance())?;
            Some(Taken { slot, id, past })
        });
    taken.collect()
}

/// The slot for each of a key's `rules`, which are no more than there are `slots`.
///
/// A window that is new to the key starts from the usage of the one that it replaces.
pub(crate) fn assign_slots(slots: &[Arc<Counter>], key: Partition, rules: &[Rule]) -> SmallVec<[usize; 2]> {
    let Some(any_rule) = rules.first() else { return SmallVec::new() };
    let taken = taken_slots(slots, key, any_rule);
    let ids: SmallVec<[_; 2]> = rules.iter().map(Rule::counter).collect();

    let mut chosen = SmallVec::<[usize; 2]>::new();
    for id in &ids {
        let holder = |slot: usize| taken.iter().find(|it| it.slot == slot).map(|it| it.id);
        let unchosen = || (0..slots.len()).filter(|slot| !chosen.contains(slot));
        let slot = (taken.iter().find(|it| it.id == *id).map(|it| it.slot))
            .or_else(|| unchosen().find(|slot| holder(*slot).is_none()))
            .or_else(|| unchosen().find(|slot| holder(*slot).is_some_and(|id| !ids.contains(&id))));
        chosen.push(slot.unwrap_or(0));
    }
    if taken.iter().any(|it| it.past.is_retired == ids.contains(&it.id)) {
        change_plan(slots, key, &taken, rules, &chosen);
    }
    chosen
}

#[cold]
fn change_plan(slots: &[Arc<Counter>], key: Partition, taken: &[Taken], rules: &[Rule], chosen: &[usize]) {
    let before: Vec<_> = taken.iter().filter(|it| !it.past.is_retired).map(|it| it.id).collect();
    let after: Vec<_> = rules.iter().map(Rule::counter).collect();
    let (successions, now) = (successions(&before, &after), slots[0].settings.clock.now());
    for &Taken { slot, id, past } in taken {
        let heir = successions.iter().find(|(old, _)| *old == id).map(|(_, heir)| *heir);
        let heir = heir.filter(|heir| !past.handover.is_some_and(|it| it.is_repeated(id, *heir, now)));
        let handover = heir.map(|heir| Handover { heir, at: now }).or(past.handover);
        let new = Past { is_retired: !after.contains(&id), handover };
        if new.is_retired != past.is_retired {
            let legacy = changing!(&slots[slot], key, &rules[0], |key| key.set_past(new));
            if let Some(index) = after.iter().position(|id| Some(*id) == heir) {
                changing!(&slots[chosen[index]], key, &rules[index], |key| key.inherit(legacy));
            }
        }
    }
}
