//! Each policy's requests over the last minutes: how many, and whose.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    mem,
    sync::{Arc, Mutex, PoisonError},
};

use serde::{Deserialize, Serialize};

use super::sketch::Sketch;
use crate::{
    algorithm::Micros,
    lock::{Lock, Striped},
    store::{Label, Partition},
};

/// Requests are summed up by steps of this many seconds, and forgotten after the span.
pub(crate) const STEP_SECONDS: u64 = 2;
pub(crate) const SPAN_SECONDS: u64 = 300;
/// How many of the busiest keys a summary keeps, and as many of the most refused.
const LEADERS: usize = 50;

#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Admitted,
    Refused,
}

/// By [`Verdict`].
pub(crate) type Counts = [u64; 2];

/// The requests of one policy that have yet to be summed up.
#[derive(Default)]
pub(crate) struct Traffic(Striped<Lock<(Counts, [Sketch; 2])>>);

impl Traffic {
    /// Says whether it now wants the key's label.
    #[inline]
    pub fn count(&self, verdict: Verdict, requests: u64, key: Option<Partition>) -> bool {
        let (totals, sketches) = &mut *self.0.own().lock();
        totals[verdict as usize] += requests;
        key.is_some_and(|key| sketches[verdict as usize].count(key))
    }

    pub fn label(&self, verdict: Verdict, key: Partition, label: Label) {
        let label = Arc::new(label);
        self.0.own().lock().1[verdict as usize].label(key, label);
    }

    fn drain_into(&self, summary: &mut Summary, step: u64) {
        for stripe in self.0.all() {
            let (totals, keys) = {
                let (totals, sketches) = &mut *stripe.lock();
                (mem::take(totals), sketches.each_mut().map(Sketch::take))
            };
            add(summary.steps.entry(step).or_default(), totals);
            for (verdict, keys) in keys.into_iter().enumerate() {
                for (key, label, count) in keys {
                    summary.keys.entry(key).or_insert_with(|| (Label::clone(&label), [0; 2])).1[verdict] +=
                        count;
                }
            }
        }
        summary.keep_leaders();
    }
}

/// Of one policy. Replicas trade these, in postcard's encoding.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// By the second at which each step began.
    pub steps: BTreeMap<u64, Counts>,
    pub keys: BTreeMap<Partition, (Label, Counts)>,
}

impl Summary {
    /// Adds another, unless all of it is older than the span.
    pub fn absorb(&mut self, other: &Self, now: Micros) {
        let mut recent = other.steps.range(first_step(now)..).peekable();
        if recent.peek().is_some() {
            recent.for_each(|(step, counts)| add(self.steps.entry(*step).or_default(), *counts));
            for (key, (label, counts)) in &other.keys {
                add(&mut self.keys.entry(*key).or_insert_with(|| (label.clone(), [0; 2])).1, *counts);
            }
        }
    }

    pub fn busiest(&self) -> Vec<Partition> {
        self.leaders(|[admitted, refused]| admitted.saturating_add(refused))
    }

    pub fn most_refused(&self) -> Vec<Partition> {
        self.leaders(|[_, refused]| refused)
    }

    fn leaders(&self, score: fn(Counts) -> u64) -> Vec<Partition> {
        let mut keys: Vec<_> =
            self.keys.iter().map(|(key, (_, counts))| (Reverse(score(*counts)), *key)).collect();
        keys.sort_unstable();
        keys.into_iter().filter(|(score, _)| score.0 > 0).map(|(_, key)| key).take(LEADERS).collect()
    }

    fn keep_leaders(&mut self) {
        let leaders = [self.busiest(), self.most_refused()].concat();
        self.keys.retain(|key, _| leaders.contains(key));
    }
}

fn add(sum: &mut Counts, more: Counts) {
    *sum = [0, 1].map(|verdict| sum[verdict].saturating_add(more[verdict]));
}

pub(crate) fn step_at(now: Micros) -> u64 {
    now / 1_000_000 / STEP_SECONDS * STEP_SECONDS
}

fn first_step(now: Micros) -> u64 {
    (step_at(now) + STEP_SECONDS).saturating_sub(SPAN_SECONDS)
}

/// By policy.
pub(crate) type Report = BTreeMap<String, Summary>;

/// The traffic of all policies, by name, so that it outlasts a reload.
#[derive(Default)]
pub(crate) struct Tracker(Mutex<BTreeMap<String, History>>);

#[derive(Default)]
struct History {
    traffic: Arc<Traffic>,
    steps: BTreeMap<u64, Summary>,
}

impl Tracker {
    pub fn traffic(&self, policy: &str) -> Arc<Traffic> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(policy.into())
            .or_default()
            .traffic
            .clone()
    }

    /// Sums up what has come since the last call, and reports on the policies that had requests in the span.
    pub fn report(&self, now: Micros) -> Report {
        let (mut histories, mut report) =
            (self.0.lock().unwrap_or_else(PoisonError::into_inner), Report::new());
        histories.retain(|policy, History { traffic, steps }| {
            traffic.drain_into(steps.entry(step_at(now)).or_default(), step_at(now));
            steps.retain(|step, summary| {
                *step >= first_step(now) && summary.steps.values().any(|it| *it != [0; 2])
            });
            for summary in steps.values() {
                report.entry(policy.clone()).or_default().absorb(summary, now);
            }
            !steps.is_empty() || Arc::strong_count(traffic) > 1
        });
        report.values_mut().for_each(Summary::keep_leaders);
        report
    }
}
