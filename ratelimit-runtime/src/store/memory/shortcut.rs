//! Takes a known key's permits where they are stored, which is all that nearly every request needs.
//!
//! It leaves new keys, queues, changes of rule and usage that no longer packs to the general way.

use super::{
    keys::Keys,
    word::{Stored, Word},
};
use crate::{
    algorithm::{
        Algorithm, FixedWindow, Meter, Micros, Quota, Receipt, Rule, SlidingWindow, TokenBucket, Usage,
    },
    store::{Clock, decision::Mode},
};

#[derive(Clone, Copy)]
pub(super) enum Shortcut {
    /// With the key's cell, if it has one.
    Granted(Receipt, Option<usize>),
    Refused(Option<Micros>),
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
        mode: Mode,
    ) -> Shortcut {
        let now = self.time_for(rule, clock);
        let Some((_, word)) = self.entries.find_mut(hash, |(stored, _)| is_key(stored)) else {
            return Shortcut::Unsuitable;
        };
        match word.get() {
            Stored::Packed { bits, .. } if self.cells.rule == *rule && mode != Mode::Reserve => {
                match rule.algorithm {
                    Algorithm::TokenBucket => {
                        in_word(word, TokenBucket::unpack(bits), rule, now, permits, mode)
                    }
                    Algorithm::FixedWindow => {
                        in_word(word, FixedWindow::unpack(bits), rule, now, permits, mode)
                    }
                    Algorithm::SlidingWindow => {
                        in_word(word, SlidingWindow::unpack(bits), rule, now, permits, mode)
                    }
                    Algorithm::Concurrency => Shortcut::Unsuitable,
                }
            }
            Stored::Packed { .. } => Shortcut::Unsuitable,
            Stored::Cell(index) => match self.cells.slab.get_mut(index) {
                Some(cell) if cell.queue.is_none() && cell.rule == *rule => {
                    if admit(&mut cell.usage, rule, now, permits, mode) {
                        cell.pending += if mode == Mode::Reserve { permits } else { 0 };
                        return Shortcut::Granted(cell.usage.receipt(rule, now), Some(index));
                    }
                    cell.refused = true;
                    if cell.pending > 0 {
                        Shortcut::Unsuitable
                    } else {
                        refusal(&cell.usage, rule, now, permits)
                    }
                }
                _ => Shortcut::Unsuitable,
            },
        }
    }

    /// The quota of a known key that has no queue and nothing pending.
    #[inline(always)]
    pub fn try_quota(
        &mut self,
        hash: u64,
        is_key: impl Fn(&K) -> bool,
        rule: &Rule,
        clock: &Clock,
    ) -> Option<Quota> {
        let (now, mut unpacked) = (self.time_for(rule, clock), None);
        let (usage, rule) = match self.entries.find(hash, |(stored, _)| is_key(stored))?.1.get() {
            Stored::Packed { bits, .. } => {
                (unpacked.insert(Usage::unpack(&self.cells.rule, bits)), &self.cells.rule)
            }
            Stored::Cell(index) => {
                let cell = self
                    .cells
                    .slab
                    .get_mut(index)
                    .filter(|cell| cell.queue.is_none() && cell.pending == 0)?;
                (&mut cell.usage, &cell.rule)
            }
        };
        usage.expire(rule, now);
        Some(Quota::of(usage, rule, now))
    }
}

#[inline(always)]
fn in_word(
    word: &mut Word,
    mut meter: impl Meter,
    rule: &Rule,
    now: Micros,
    permits: u64,
    mode: Mode,
) -> Shortcut {
    if !admit(&mut meter, rule, now, permits, mode) {
        word.mark_refused();
        return refusal(&meter, rule, now, permits);
    }
    let Some(bits) = meter.pack() else { return Shortcut::Unsuitable };
    word.set_bits(bits);
    Shortcut::Granted(meter.receipt(rule, now), None)
}

#[inline(always)]
fn admit(meter: &mut impl Meter, rule: &Rule, now: Micros, permits: u64, mode: Mode) -> bool {
    if mode == Mode::Check {
        meter.expire(rule, now);
        return meter.fits(rule, now, permits);
    }
    meter.admit(rule, now, permits)
}

#[inline]
fn refusal(meter: &impl Meter, rule: &Rule, now: Micros, permits: u64) -> Shortcut {
    if permits > rule.capacity {
        Shortcut::Unsuitable
    } else {
        Shortcut::Refused(meter.wait(rule, now, permits))
    }
}
