//! Judges every request in hindsight, from lists of who used what.
//!
//! A request that waited took its permits at some time during the wait. So each limit has a least
//! and a most that can have been in use: the first must be within it, and the second must explain a refusal.
#![expect(clippy::cast_precision_loss, reason = "the numbers are small")]

use std::collections::BTreeMap;

use crate::{
    Fault, Tally,
    app::{Algorithm, App, Counts, HOUR, Limit, Numbers, Owner, PAST_THE_HOUR, PENDING_WAIT},
    server::Visit,
};

/// What stands in for a lifted policy that has no time-based numbers.
const DEFAULT_FOR_MISSES: Numbers = Numbers { since: 0, count: 100, window: 60_000 };

/// A policy, a limit of it and a key. Misses are counted apart, by route.
type CounterId = (usize, usize, usize, Option<usize>);

struct Counter<'a> {
    limit: Limit,
    uses: Vec<Use<'a>>,
}

/// One request at one limit.
#[derive(Debug)]
struct Use<'a> {
    visit: &'a Visit,
    level: usize,
    cost: u64,
    /// What the cost came to when the request ended.
    settled: u64,
    /// If the limit is lifted, the level at which the request is no miss.
    lifted_at: Option<usize>,
}

pub fn check(app: &App, visits: &[Visit], tally: &mut Tally) -> Result<(), Fault> {
    let counters = counters(app, visits);
    for counter in counters.values() {
        counter.is_never_passed()?;
    }
    for visit in visits {
        let fault = |promise| Err(Fault(promise, format!("{visit:?}")));
        let mut levels = 0..visit.arrived.len();
        let is_asked = |level| {
            app.policies_at(visit.intent.route, level).iter().any(|(it, _)| visit.plans_asked.contains(it))
        };
        if levels.any(|level| app.lifted_at(visit.intent.route, level).is_some() && is_asked(level)) {
            return fault("a lifted limit runs no plan");
        }
        let reached_handler = visit.passed.len() == app.routes[visit.intent.route].len();
        if reached_handler && visit.intent.is_cacheable && visit.quota.is_some() {
            return fault("no quota goes to a shared cache");
        }
        let mut count = |situation, arose| *tally.entry(situation).or_default() += usize::from(arose);
        count(
            "a request waited",
            visit.passed.iter().zip(&visit.arrived).any(|(passed, arrived)| passed - arrived > 30),
        );
        count(
            "a client hung up while it waited",
            visit.status.is_none() && visit.arrived.len() > visit.passed.len(),
        );
        count(
            "a miss was refused",
            visit.status == Some(429) && app.lifted_at(visit.intent.route, visit.passed.len()).is_some(),
        );
        count("a refusal had no wait to tell", visit.status == Some(429) && visit.retry_after.is_none());
        if visit.status != Some(429) {
            continue;
        }
        if visit.quota.map(|(_, seconds)| seconds) != Some(visit.retry_after) {
            return fault("a refusal's headers agree with each other");
        }
        if !counters.values().any(|counter| counter.explains_refusal(app, visit)) {
            return fault(match app.lifted_at(visit.intent.route, visit.passed.len()) {
                Some(_) => "a lifted limit refuses only a client's own misses",
                None => "nobody is refused who is within all their limits",
            });
        }
    }
    Ok(())
}

fn counters<'a>(app: &App, visits: &'a [Visit]) -> BTreeMap<CounterId, Counter<'a>> {
    let mut counters = BTreeMap::new();
    for visit in visits {
        let (client, route) = (visit.intent.client, visit.intent.route);
        for level in 0..visit.arrived.len() {
            let lifted_at = app.lifted_at(route, level);
            for (policy, cost) in app.policies_at(route, level) {
                let limits = if lifted_at.is_some() {
                    limits_on_misses(app, policy)
                } else {
                    app.policies[policy].limits.clone()
                };
                for (nth, limit) in limits.into_iter().enumerate() {
                    let key = match limit.owner {
                        Owner::Address => client,
                        Owner::ApiKey => client / 2,
                        Owner::Everyone => 0,
                    };
                    let weight = 1 + u64::from(limit.is_weighted && visit.intent.is_heavy);
                    let cost = if limit.algorithm == Algorithm::Concurrency { 1 } else { cost * weight };
                    let has_cost = limit.is_weighted || app.is_metered(route) && policy == 5;
                    let has_settled = app.is_metered(route)
                        && visit.status.is_some()
                        && visit.passed.len() == app.routes[route].len()
                        && limit.algorithm != Algorithm::Concurrency;
                    let settled = visit.intent.used.filter(|_| has_cost && has_settled).unwrap_or(cost);
                    let id = (policy, nth, key, lifted_at.map(|_| app.nearest_declaration(route)));
                    let counter = counters.entry(id).or_insert(Counter { limit, uses: Vec::new() });
                    counter.uses.push(Use { visit, level, cost, settled, lifted_at });
                }
            }
        }
    }
    counters
}

fn hour_of(time: u64) -> u64 {
    (time + PAST_THE_HOUR) / HOUR
}

fn limits_on_misses(app: &App, policy: usize) -> Vec<Limit> {
    let policy = &app.policies[policy];
    let by_address =
        |limit: &Limit| Limit { owner: Owner::Address, queue: 0, is_weighted: false, ..limit.clone() };
    let timed = policy
        .limits
        .iter()
        .filter(|limit| policy.plan.is_none() && limit.algorithm != Algorithm::Concurrency);
    let mut limits: Vec<_> = timed.map(by_address).collect();
    if let Some(limit) = policy.limits.first().filter(|_| limits.is_empty()) {
        let (algorithm, numbers) = (Algorithm::Fixed, vec![DEFAULT_FOR_MISSES]);
        limits.push(Limit { algorithm, numbers, counts: Counts::All, ..by_address(limit) });
    }
    limits
}

impl Use<'_> {
    fn arrived(&self) -> u64 {
        self.visit.arrived[self.level]
    }

    fn passed(&self) -> Option<u64> {
        self.visit.passed.get(self.level).copied()
    }

    /// When it passed, was refused or left.
    fn decided(&self) -> u64 {
        self.passed().unwrap_or(self.visit.ended)
    }

    /// The spans for which it stood at checkpoints further in.
    fn stops(&self) -> impl Iterator<Item = (u64, u64)> {
        let Visit { arrived, passed, ended, .. } = self.visit;
        (self.level + 1..arrived.len()).map(|level| (arrived[level], *passed.get(level).unwrap_or(ended)))
    }

    fn counts(&self, limit: &Limit) -> bool {
        let status = self.visit.status;
        let is_miss = |level| self.visit.arrived.len() <= level && status != Some(429);
        self.passed().is_some()
            && self.lifted_at.is_none_or(is_miss)
            && match limit.counts {
                Counts::All => true,
                Counts::Unauthorized => status.is_none_or(|status| status == 401),
                Counts::Failures => status != Some(200),
            }
    }
}

impl Counter<'_> {
    fn pends(&self) -> bool {
        self.limit.counts != Counts::All || self.uses[0].lifted_at.is_some()
    }

    /// Whether a request gives this limit's permit up while it waits further in, and takes it again.
    fn is_given_up(&self) -> bool {
        self.limit.owner == Owner::Everyone
            && (self.pends() || self.limit.algorithm == Algorithm::Concurrency)
    }

    fn numbers_during(&self, from: u64, to: u64) -> impl Iterator<Item = &Numbers> + Clone {
        let all = &self.limit.numbers;
        let applied = move |nth: &usize| {
            all[*nth].since <= to && all.get(nth + 1).is_none_or(|next| next.since >= from)
        };
        (0..all.len()).filter(applied).map(|nth| &all[nth])
    }

    /// A refund to a bucket can be out by what the bucket gained while permits were held.
    fn refund_error(&self) -> f64 {
        let per_milli =
            self.limit.numbers.iter().map(|it| it.count as f64 / it.window as f64).fold(0.0, f64::max);
        let refunded = self
            .uses
            .iter()
            .filter(|it| !it.counts(&self.limit) || it.settled < it.cost || self.is_given_up());
        let mut holds: Vec<_> = refunded.map(|it| (it.arrived(), it.visit.ended)).collect();
        holds.sort_unstable();
        let (held, _) = holds.iter().fold((0, 0), |(held, last), &(from, to)| {
            (held + to.saturating_sub(from.max(last)), to.max(last))
        });
        held as f64 * per_milli
    }

    fn is_never_passed(&self) -> Result<(), Fault> {
        if self.limit.algorithm == Algorithm::Concurrency {
            return self
                .uses
                .iter()
                .filter_map(Use::passed)
                .try_for_each(|now| self.is_within_concurrency(now));
        }
        // For each permit that surely counts: the span in which it was taken, and its cost.
        let taken =
            self.uses.iter().filter(|it| it.counts(&self.limit)).filter_map(|it| match it.stops().last() {
                Some(_) if self.is_given_up() && it.visit.arrived.len() > it.visit.passed.len() => None,
                Some((_, last)) if self.is_given_up() => Some((it.arrived(), last, it.cost.min(it.settled))),
                _ => Some((it.arrived(), it.decided(), it.cost.min(it.settled))),
            });
        let mut taken: Vec<_> = taken.collect();
        taken.sort_by_key(|(_, latest, _)| *latest);
        for &(from, ..) in &taken {
            let mut used = 0;
            for &(_, to, cost) in taken.iter().filter(|(earliest, ..)| *earliest >= from) {
                used += cost;
                let most = self.most_that_may_pass(from, to);
                if used as f64 > most + 1e-6 {
                    let how =
                        format!("{used} passed from {from} to {to}, and {most} may under {:?}", self.limit);
                    return Err(Fault("no limit is ever passed", how));
                }
            }
        }
        Ok(())
    }

    fn most_that_may_pass(&self, from: u64, to: u64) -> f64 {
        let numbers = self.numbers_during(from, to);
        let count = numbers.clone().map(|it| it.count).max().unwrap();
        let window = numbers.clone().map(|it| it.window).min().unwrap();
        match self.limit.algorithm {
            Algorithm::Sliding => (count * ((to - from) / window + 1)) as f64,
            Algorithm::Fixed => (count * ((to - from).div_ceil(window) + 1)) as f64,
            Algorithm::Calendar => (count * (hour_of(to) - hour_of(from) + 1)) as f64,
            _ => {
                let rate = numbers.map(|it| it.count as f64 / it.window as f64).fold(0.0, f64::max);
                count as f64 + rate * (to - from) as f64 + self.refund_error()
            }
        }
    }

    fn is_within_concurrency(&self, now: u64) -> Result<(), Fault> {
        let holds = |it: &&Use<'_>| {
            it.passed().is_some_and(|passed| (passed..it.visit.ended).contains(&now))
                && !(self.is_given_up() && it.stops().any(|(from, to)| (from..to).contains(&now)))
        };
        let holders: Vec<_> = self.uses.iter().filter(holds).collect();
        let since = holders.iter().map(|it| it.arrived()).min().unwrap_or(now);
        if self.numbers_during(since, now).all(|numbers| holders.len() as u64 > numbers.count) {
            return Err(Fault(
                "no limit is ever passed",
                format!("at {now}, {holders:?} under {:?}", self.limit),
            ));
        }
        Ok(())
    }

    fn explains_refusal(&self, app: &App, visit: &Visit) -> bool {
        let (now, level) = (visit.ended, visit.passed.len());
        let is_judged =
            |it: &&Use<'_>| std::ptr::eq(it.visit, visit) && (it.level == level || self.is_given_up());
        let Some(own) = self.uses.iter().find(is_judged) else { return false };
        let has_waited_in_vain = own.lifted_at.is_none()
            && visit.retry_after.is_none()
            && now >= visit.arrived[level] + PENDING_WAIT;
        let others = self.uses.iter().filter(|it| !std::ptr::eq(it.visit, visit) && it.arrived() <= now);
        let in_the_way = others.flat_map(|it| {
            let since = self.in_use_since(app, it, now, has_waited_in_vain);
            let held = if it.visit.ended < now { it.cost.min(it.settled) } else { it.cost };
            let more =
                it.settled.checked_sub(it.cost).filter(|_| it.visit.ended <= now && it.counts(&self.limit));
            [since.map(|since| (since, held)), more.map(|more| (it.visit.ended, more))].into_iter().flatten()
        });
        let mut in_the_way: Vec<_> = in_the_way.collect();
        in_the_way.sort_unstable();

        let numbers = self.numbers_during(0, now);
        let count = numbers.clone().map(|it| it.count).min().unwrap();
        let window = numbers.clone().map(|it| it.window).max().unwrap();
        let within = |span| {
            in_the_way.iter().filter(|(at, _)| at + span > now).map(|(_, cost)| cost).sum::<u64>() as f64
        };
        let used = match self.limit.algorithm {
            Algorithm::Fixed | Algorithm::Concurrency => within(window),
            Algorithm::Calendar => within((now + PAST_THE_HOUR) % HOUR + 1),
            Algorithm::Sliding => within(window + window / 100),
            Algorithm::Bucket => {
                let rate = numbers.map(|it| it.count as f64 / it.window as f64).fold(f64::MAX, f64::min);
                let (mut lacking, mut last) = (0.0_f64, 0);
                for &(at, cost) in in_the_way.iter().chain([&(now, 0)]) {
                    (lacking, last) = ((lacking - rate * (at - last) as f64).max(0.0) + cost as f64, at);
                }
                lacking + self.refund_error() + 1e-6
            }
        };
        used + own.cost as f64 > count as f64
    }

    /// If another request can be in the way at `now`, the latest that it can have taken its permits.
    fn in_use_since(&self, app: &App, it: &Use<'_>, now: u64, pending_counts: bool) -> Option<u64> {
        let is_timed = self.limit.algorithm != Algorithm::Concurrency;
        // A plan's time is work. Any longer at a checkpoint is waiting.
        let is_waiting = |(from, to): (u64, u64)| from + 60 < now && now < to;
        if it.passed().is_none() && now <= it.decided() || it.passed() >= Some(now) {
            let has_nothing = self.limit.owner == Owner::Everyone
                && self.limit.queue == 0
                && !self.pends()
                && !app.may_wait_to_take_again(it.visit.intent.route, it.level)
                && is_waiting((it.arrived(), it.decided()));
            let is_pending = self.pends() && self.limit.queue == 0 && it.visit.ended > now;
            return (!has_nothing && (pending_counts || !is_pending)).then_some(now);
        }
        let retaken = it.stops().map(|(_, to)| to).filter(|_| self.is_given_up()).max();
        let latest = retaken.unwrap_or(it.decided()).min(now);
        if it.passed().is_none() || is_timed && !self.pends() || it.visit.ended < now {
            return (is_timed && it.counts(&self.limit)).then_some(latest);
        }
        // It is in flight. If it waits further in it has given its permit up, and may be queued for another.
        let has_given_up =
            self.is_given_up() && self.limit.queue == 0 && !self.pends() && it.stops().any(is_waiting);
        let is_in_the_way = !is_timed
            || pending_counts
            || it.visit.ended == now && it.counts(&self.limit)
            || self.limit.queue > 0 && it.stops().any(is_waiting);
        (!has_given_up && is_in_the_way).then_some(if is_timed { latest } else { now })
    }
}
