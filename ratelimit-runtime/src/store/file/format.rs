//! The batches in the log, in postcard's encoding.

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::{
    algorithm::{
        Algorithm, CalendarWindow, CounterId, FixedWindow, Handover, Meter, Micros, Rule, SlidingWindow,
        Stamp, TokenBucket, Usage,
    },
    store::{
        memory::{Cell, Past},
        rulings::{Ruling, Whose},
    },
};

const YEAR: Micros = 366 * 86_400 * 1_000_000;

/// The first in the log is a catalogue. A key's last entry is the one that holds.
#[derive(Serialize, Deserialize)]
pub(super) enum Batch {
    Catalogue(Vec<Listing>),
    Keys { counter: usize, saved_at: Micros, entries: Vec<([u64; 2], Option<Entry>)> },
    Rulings(Vec<(Whose, Ruling)>),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Listing {
    pub family: String,
    pub max_keys: usize,
    pub place: Place,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Place {
    Limit { rule: StoredRule, is_retired: bool },
    PlanSlot(usize),
}

/// The algorithm's code, the counter's id, the capacity, the window and the pace.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct StoredRule(u8, u64, u64, u64, u64);

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    /// Unless it is the counter's.
    rule: Option<StoredRule>,
    /// A fixed window's start and count; each segment's latest grant and count; a time, the tokens that a bucket
    /// then lacked, the ticks of one more and those forgiven; or a calendar period's start, end, count and latest grant.
    numbers: SmallVec<[u64; 4]>,
    /// Whether a plan has retired the counter, and any heir's id and time.
    past: Option<(bool, Option<(u64, Micros)>)>,
}

impl StoredRule {
    pub fn of(rule: &Rule) -> Self {
        Self(rule.algorithm.code(), rule.counter().0, rule.capacity, rule.window, rule.pace)
    }

    pub fn rule(self) -> Option<Rule> {
        let Self(code, id, capacity, window, pace) = self;
        Rule::stored(code, CounterId(id), [capacity, window, pace])
    }
}

impl Entry {
    /// `None` for a key that is at its full allowance.
    pub fn of(cell: &Cell, declared: Option<&Rule>, now: Micros) -> Option<Self> {
        let Cell { rule, usage, past, .. } = cell;
        let numbers = match usage {
            _ if usage.used(rule, now) == 0 => return None,
            Usage::FixedWindow(FixedWindow(Stamp { at, count })) => smallvec![*at, *count],
            Usage::SlidingWindow(window) => window.segments().flat_map(|it| [it.at, it.count]).collect(),
            Usage::TokenBucket(bucket) => [now].into_iter().chain(bucket.parts(rule, now)).collect(),
            Usage::Calendar(CalendarWindow { period, count, latest }) => {
                smallvec![period.start, period.end, *count, *latest]
            }
            Usage::Concurrency(_) => return None,
        };
        let past = past.as_ref().map(|it| (it.is_retired, it.handover.map(|it| (it.heir.0, it.at))));
        Some(Self { rule: (declared != Some(rule)).then(|| StoredRule::of(rule)), numbers, past })
    }

    /// `None` if it makes no sense. If the clock has gone back since it was saved, no time has passed.
    pub fn read(
        self,
        declared: Option<&Rule>,
        saved_at: Micros,
        now: Micros,
    ) -> Option<(Rule, Usage, Option<Past>)> {
        let rule = self.rule.map_or(declared.copied(), StoredRule::rule)?;
        let shift = |at: Micros| at.min(saved_at).saturating_sub(saved_at.saturating_sub(now));
        let stamp = |at, count| Stamp { at: shift(at), count };
        let is_sane = saved_at >> 53 == 0
            && self.numbers.len() <= 1 << 11
            && self.numbers.iter().all(|it| it >> 53 == 0);
        let usage = match (rule.algorithm, &self.numbers[..]) {
            _ if !is_sane => return None,
            (Algorithm::FixedWindow, &[at, count]) => Usage::FixedWindow(FixedWindow(stamp(at, count))),
            (Algorithm::SlidingWindow, segments) => {
                let mut window = SlidingWindow::default();
                segments.chunks_exact(2).for_each(|it| window.open(stamp(it[0], it[1])));
                Usage::SlidingWindow(window)
            }
            (Algorithm::TokenBucket, &[at, tokens, ticks, forgiven]) => Usage::TokenBucket(
                TokenBucket::lacking(&rule, shift(at), tokens, ticks).with_forgiven(forgiven),
            ),
            (Algorithm::Calendar, &[start, end, count, latest]) => {
                // Whichever clock was wrong, the period stands unless it is years away.
                let period =
                    if now + 2 * YEAR < start { rule.period_at(now) } else { start.min(now)..end.max(start) };
                Usage::Calendar(CalendarWindow { period, count, latest })
            }
            _ => return None,
        };
        let past = self.past.map(|(is_retired, handover)| Past {
            is_retired,
            handover: handover.map(|(heir, at)| Handover { heir: CounterId(heir), at: shift(at) }),
        });
        Some((rule, usage, past))
    }
}
