//! Finds the most frequent keys of a stream in fixed memory, by majority vote within small buckets.

use std::{mem, sync::Arc};

use crate::store::{Label, Partition};

const BUCKETS: usize = 128;
const WAYS: usize = 4;
/// A key that took another's slot gets its label at this count, so that a flood of new keys costs none.
const WORTH_A_LABEL: u64 = 8;

#[derive(Default)]
pub(super) struct Sketch {
    buckets: Vec<[Option<Slot>; WAYS]>,
    /// Changes, so that the same keys do not always compete.
    salt: u64,
}

struct Slot {
    key: Partition,
    /// Since it took the slot, so never too high.
    count: u64,
    votes: u64,
    label: Option<Arc<Label>>,
}

impl Sketch {
    /// Says whether it now wants the key's label.
    #[inline]
    pub fn count(&mut self, key: Partition) -> bool {
        let new = Slot { key, count: 1, votes: 1, label: None };
        let mut weakest: Option<&mut Slot> = None;
        for place in self.bucket(key) {
            match place {
                None => {
                    *place = Some(new);
                    return true;
                }
                Some(slot) if slot.key == key => {
                    (slot.count, slot.votes) = (slot.count + 1, slot.votes + 1);
                    return slot.count == WORTH_A_LABEL && slot.label.is_none();
                }
                Some(slot) if weakest.as_ref().is_none_or(|it| slot.votes < it.votes) => weakest = Some(slot),
                Some(_) => {}
            }
        }
        match weakest {
            Some(slot) if slot.votes > 0 => slot.votes -= 1,
            Some(slot) => *slot = new,
            None => {}
        }
        false
    }

    pub fn label(&mut self, key: Partition, label: Arc<Label>) {
        if let Some(slot) = self.bucket(key).iter_mut().flatten().find(|slot| slot.key == key) {
            slot.label = Some(label);
        }
    }

    /// Starts afresh, and returns the keys that have labels, with their counts.
    pub fn take(&mut self) -> impl Iterator<Item = (Partition, Arc<Label>, u64)> + use<> {
        self.salt = self.salt.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let slots = mem::take(&mut self.buckets).into_iter().flatten().flatten();
        slots.filter_map(|slot| Some((slot.key, slot.label?, slot.count)))
    }

    #[inline]
    fn bucket(&mut self, key: Partition) -> &mut [Option<Slot>; WAYS] {
        if self.buckets.is_empty() {
            self.buckets.resize_with(BUCKETS, Default::default);
        }
        &mut self.buckets[Partition { high: key.high ^ self.salt, ..key }.spread() % BUCKETS]
    }
}
