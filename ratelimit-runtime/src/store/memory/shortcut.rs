//! Serves a known key where it is stored, which is all that nearly every request needs.
//!
//! It leaves new keys, queues, changes of rule and usage that no longer packs to the general way.

use std::borrow::Borrow;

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

#[derive(Clone, Copy)]
struct Attempt<'a> {
    rule: &'a Rule,
    now: Micros,
    permits: u64,
    mode: Mode,
}

impl<K> Keys<K> {
    #[inline(always)]
    pub fn try_shortcut<Q>(
        &mut self,
        hash: u64,
        key: &Q,
        rule: &Rule,
        clock: &Clock,
        permits: u64,
        mode: Mode,
    ) -> Shortcut
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let attempt = Attempt { rule, now: self.time_for(rule, clock), permits, mode };
        let Some((_, word)) = self.entries.find_mut(hash, |(stored, _)| stored.borrow() == key) else {
            return Shortcut::Unsuitable;
        };
        match word.get() {
            Stored::Packed { .. } if self.cells.rule != *rule || mode == Mode::Reserve => {
                Shortcut::Unsuitable
            }
            Stored::Packed { bits, .. } => match rule.algorithm {
                Algorithm::TokenBucket => attempt.in_word(word, TokenBucket::unpack(bits)),
                Algorithm::FixedWindow => attempt.in_word(word, FixedWindow::unpack(bits)),
                Algorithm::SlidingWindow => attempt.in_word(word, SlidingWindow::unpack(bits)),
                Algorithm::Concurrency | Algorithm::Calendar => Shortcut::Unsuitable,
            },
            Stored::Cell(index) => match self.cells.slab.get_mut(index) {
                Some(cell) if cell.queue.is_none() && cell.rule == *rule => {
                    if attempt.succeeds(&mut cell.usage) {
                        cell.pending += if mode == Mode::Reserve { permits } else { 0 };
                        return Shortcut::Granted(cell.usage.receipt(rule, attempt.now), Some(index));
                    }
                    cell.refused = true;
                    if cell.pending > 0 { Shortcut::Unsuitable } else { attempt.refusal(&cell.usage) }
                }
                _ => Shortcut::Unsuitable,
            },
        }
    }

    /// The quota of a known key that has no queue and nothing pending.
    #[inline(always)]
    pub fn try_quota<Q: Eq + ?Sized>(
        &mut self,
        hash: u64,
        key: &Q,
        rule: &Rule,
        clock: &Clock,
    ) -> Option<Quota>
    where
        K: Borrow<Q>,
    {
        let (now, cells, mut unpacked) = (self.time_for(rule, clock), &mut self.cells, None);
        let (usage, rule) = match self.entries.find(hash, |(stored, _)| stored.borrow() == key)?.1.get() {
            Stored::Packed { bits, .. } => (unpacked.insert(Usage::unpack(&cells.rule, bits)), &cells.rule),
            Stored::Cell(index) => {
                let cell = cells.slab.get_mut(index).filter(|it| it.queue.is_none() && it.pending == 0)?;
                (&mut cell.usage, &cell.rule)
            }
        };
        usage.expire(rule, now);
        Some(Quota::of(usage, rule, now))
    }
}

impl Attempt<'_> {
    #[inline(always)]
    fn in_word(self, word: &mut Word, mut meter: impl Meter) -> Shortcut {
        if !self.succeeds(&mut meter) {
            word.mark_refused();
            return self.refusal(&meter);
        }
        let Some(bits) = meter.pack() else { return Shortcut::Unsuitable };
        word.set_bits(bits);
        Shortcut::Granted(meter.receipt(self.rule, self.now), None)
    }

    #[inline(always)]
    fn succeeds(self, meter: &mut impl Meter) -> bool {
        meter.admit(self.rule, self.now, self.permits, self.mode != Mode::Check)
    }

    #[inline]
    fn refusal(self, meter: &impl Meter) -> Shortcut {
        let Self { rule, now, permits, .. } = self;
        if permits > rule.capacity {
            Shortcut::Unsuitable
        } else {
            Shortcut::Refused(meter.wait(rule, now, permits))
        }
    }
}
