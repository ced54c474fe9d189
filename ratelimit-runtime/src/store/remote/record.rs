//! One key's usage under all the time-based limits of a lineup. A backend does with it just what this does.

use smallvec::SmallVec;

use crate::algorithm::{CounterId, Handover, Meter, Micros, Receipt, Rule, Stamp, Usage, successions};

/// A plan may work out another window for each request.
const MOST_RETIRED: usize = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct Record {
    /// Those of the lineup that asked last, in its order. The rest are retired, and only drain.
    pub tallies: SmallVec<[Tally; 1]>,
    pub in_use: usize,
    /// The backend has yet to add what an earlier release stored.
    pub is_incomplete: bool,
}

/// One counter's usage.
#[derive(Clone, Debug)]
pub(crate) struct Tally {
    pub rule: Rule,
    pub usage: Usage,
    pub handover: Option<Handover>,
    /// Of the usage, what other processes have taken ahead and may yet give back.
    pub ahead_elsewhere: u64,
}

impl Tally {
    /// Once it is retired.
    pub fn is_worth_keeping(&self, now: Micros) -> bool {
        let is_remembered = |handover: Handover| handover.is_remembered(self.rule.counter(), now);
        self.usage.used(&self.rule, now) > 0 || self.handover.is_some_and(is_remembered)
    }
}

impl Record {
    /// Brings the record up to `now` and under `rules`, and returns the usage under one of them.
    pub fn usage(&mut self, rules: &[Rule], index: usize, now: Micros) -> &mut Usage {
        self.expire(now);
        if !self.is_under(rules) {
            self.realign(rules, now);
        }
        &mut self.tallies[index].usage
    }

    pub fn is_under(&self, rules: &[Rule]) -> bool {
        self.tallies[..self.in_use].iter().map(|tally| &tally.rule).eq(rules)
    }

    fn expire(&mut self, now: Micros) {
        self.tallies.iter_mut().for_each(|tally| tally.usage.expire(&tally.rule, now));
    }

    #[cold]
    fn realign(&mut self, rules: &[Rule], now: Micros) {
        let before: Vec<_> = self.tallies[..self.in_use].iter().map(|tally| tally.rule.counter()).collect();
        let after: Vec<_> = rules.iter().map(Rule::counter).collect();
        let mut former = std::mem::take(&mut self.tallies);
        for &rule in rules {
            let mut tally = match position(&former, rule.counter()) {
                Some(own) => former.remove(own),
                None => Tally { rule, usage: Usage::fresh(&rule, now), handover: None, ahead_elsewhere: 0 },
            };
            if tally.rule != rule {
                tally.usage.adapt(&std::mem::replace(&mut tally.rule, rule), &rule, now);
            }
            self.tallies.push(tally);
        }
        for (old, heir) in successions(&before, &after) {
            let (Some(giver), Some(taker)) = (position(&former, old), position(&self.tallies, heir)) else {
                continue;
            };
            let (giver, taker) = (&mut former[giver], &mut self.tallies[taker]);
            if !giver.handover.is_some_and(|handover| handover.is_repeated(old, heir, now)) {
                taker.usage.inherit(&taker.rule, now, giver.usage.clone(), &giver.rule);
                giver.handover = Some(Handover { heir, at: now });
            }
        }
        self.in_use = rules.len();
        self.tallies
            .extend(former.into_iter().filter(|tally| tally.is_worth_keeping(now)).take(MOST_RETIRED));
    }

    /// Changes a grant under the rule that its counter has now, and in any counter that took it over.
    pub fn settle(
        &mut self,
        rules: &[Rule],
        index: usize,
        now: Micros,
        receipt: Receipt,
        taken: u64,
        used: Stamp,
    ) {
        if self.tallies.is_empty() {
            self.realign(rules, now);
        }
        self.expire(now);
        let is_kept = |index: &usize| *index < self.in_use || self.tallies[*index].is_worth_keeping(now);
        let find = |id| position(&self.tallies, id).filter(is_kept);
        let Some(own) = find(rules[index].counter()) else { return };
        let Tally { rule, handover, .. } = self.tallies[own];
        let concerns = |it: &Handover| {
            it.concerns(rule.counter(), own >= self.in_use, receipt.at, used.count > taken, now)
        };
        let heir = handover.filter(concerns).and_then(|handover| find(handover.heir));
        for index in [own].into_iter().chain(heir) {
            let Tally { rule, usage, .. } = &mut self.tallies[index];
            usage.settle(rule, now, receipt, taken, used);
        }
    }

    /// Retired counters go too, or their usage would come back with their limit.
    pub fn reset(&mut self, rules: &[Rule], index: usize, now: Micros) {
        *self.usage(rules, index, now) = Usage::fresh(&rules[index], now);
        self.tallies.truncate(self.in_use);
    }

    /// Of the fullest counter, where 2^16 is all of it. It is zero only if nothing is in use.
    pub fn share_used(&mut self, now: Micros) -> u64 {
        self.expire(now);
        let share = |Tally { rule, usage, .. }: &Tally| {
            usage.used(rule, now).saturating_mul(1 << 16).div_ceil(rule.capacity.max(1))
        };
        self.tallies.iter().map(share).max().unwrap_or(0)
    }
}

fn position(tallies: &[Tally], id: CounterId) -> Option<usize> {
    tallies.iter().position(|tally| tally.rule.counter() == id)
}
