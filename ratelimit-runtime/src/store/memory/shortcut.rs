//! Spends a known key's permits where they are stored, which is all that nearly every request needs.
//!
//! It leaves new keys, queues, changes of rule and usage that no longer packs to the general way.

use super::{
    keys::Keys,
    word::{Stored, Word},
};
use crate::{
    algorithm::{Algorithm, FixedWindow, Meter, Micros, Rule, SlidingWindow, TokenBucket},
    store::Clock,
};

/// Small enough to be returned in registers.
#[derive(Clone, Copy)]
pub(super) enum Shortcut {
    SpentAt(Micros),
    /// Concurrency permits, in this cell.
    Held(usize),
    RefusedFor(Micros),
    /// Concurrency permits that are all held.
    Full,
    /// Nothing was spent.
    Unsuitable,
}

impl<K> Keys<K> {
    #[inline(always)]
    pub fn try_shortcut(
        &mut self,
        hash: u64,
        is_key: impl Fn(&K) -> bool,
        rule: &Rule,
        clock: &Clock,
        permits: u64,
    ) -> Shortcut {
        let now = self.time_for(rule, clock);
        let Some((_, word)) = self.entries.find_mut(hash, |(stored, _)| is_key(stored)) else {
            return Shortcut::Unsuitable;
        };
        match word.get() {
            Stored::Packed { bits, .. } if self.cells.rule == *rule => match rule.algorithm {
                Algorithm::TokenBucket => in_word(word, TokenBucket::unpack(bits), rule, now, permits),
                Algorithm::FixedWindow => in_word(word, FixedWindow::unpack(bits), rule, now, permits),
                Algorithm::SlidingWindow => in_word(word, SlidingWindow::unpack(bits), rule, now, permits),
                Algorithm::Concurrency => Shortcut::Unsuitable,
            },
            Stored::Packed { .. } => Shortcut::Unsuitable,
            Stored::Cell(index) => match self.cells.slab.get_mut(index) {
                Some(cell) if cell.queue.is_none() && cell.rule == *rule => {
                    if cell.usage.admit(rule, now, permits) {
                        return if rule.is_timed() { Shortcut::SpentAt(now) } else { Shortcut::Held(index) };
                    }
                    cell.refused = true;
                    refusal(&cell.usage, rule, now, permits)
                }
                _ => Shortcut::Unsuitable,
            },
        }
    }
}

#[inline(always)]
fn in_word(word: &mut Word, mut meter: impl Meter, rule: &Rule, now: Micros, permits: u64) -> Shortcut {
    if !meter.admit(rule, now, permits) {
        word.mark_refused();
        return refusal(&meter, rule, now, permits);
    }
    meter.pack().map_or(Shortcut::Unsuitable, |bits| {
        word.set_bits(bits);
        Shortcut::SpentAt(now)
    })
}

#[inline]
fn refusal(meter: &impl Meter, rule: &Rule, now: Micros, permits: u64) -> Shortcut {
    if permits > rule.capacity {
        return Shortcut::Unsuitable;
    }
    meter.wait(rule, now, permits).map_or(Shortcut::Full, Shortcut::RefusedFor)
}
