//! Gives one key's claims the numbers of its overrides.

use std::{borrow::Cow, sync::Arc};

use ahash::HashMap;

use super::{
    checkpoint::{Checkpoint, Target},
    claim::{Claim, Claims, Origin},
    compiled::{Compiled, CompiledLimit},
    snapshot::Snapshot,
};
use crate::{
    algorithm::{Algorithm, Rule},
    error::{OverrideError, Problem},
    policy::{DeclaredOverride, Override},
    store::{Lineup, Numbers, Partition, Shared},
};

impl Compiled {
    /// Checks an override against the `limits` of its key, and makes it fit to store.
    pub(super) fn numbers<'a>(
        &self,
        Override { name, count, burst, until }: Override,
        limits: Option<impl Iterator<Item = &'a CompiledLimit>>,
    ) -> Result<Numbers, OverrideError> {
        let until = until.map(|time| {
            if self.setup.remote.is_some() { crate::Clock::default() } else { self.setup.watch.clock }
                .time_of(time)
        });
        let numbers = Numbers { limit: name, count, burst, until };
        let is_in_range = count.is_none_or(|it| it <= Rule::MAX_COUNT)
            && burst.is_none_or(|it| count.is_some() && (1..=Rule::MAX_COUNT).contains(&it));
        let mut is_possible = is_in_range;
        // A plan's limits are known only with its caller.
        if let Some(limits) = limits {
            let target = limits.filter(|limit| has_name(limit, &numbers)).min_by_key(|limit| limit.place);
            let rule = target.ok_or(OverrideError::NoSuchLimit)?.terms.rule;
            is_possible &= (burst.is_none() || rule.algorithm == Algorithm::TokenBucket)
                && count.is_none_or(|it| with_count(rule, it, burst).is_some());
        }
        is_possible.then_some(numbers).ok_or(OverrideError::Impossible)
    }
}

fn has_name(limit: &CompiledLimit, numbers: &Numbers) -> bool {
    numbers
        .limit
        .as_ref()
        .is_none_or(|name| limit.options.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name)))
}

/// A limit of 0 has no window to give another count to.
fn with_count(rule: Rule, count: u64, burst: Option<u64>) -> Option<Rule> {
    let rule = (rule.capacity > 0 || !rule.is_timed())
        .then(|| rule.with_count(count.min(Rule::MAX_COUNT), burst))?;
    (rule.recovery() <= Some(Rule::LONGEST_REFILL)).then_some(rule)
}

/// Puts a key's claims on a policy under `overrides`, of which later ones prevail. Says whether that is a change.
pub(super) fn apply(
    config: &Compiled,
    claims: &mut Claims,
    (policy, key): (usize, Partition),
    overrides: &[Numbers],
) -> bool {
    let is_its = |claim: &Claim| claim.key == key && claim.limit(config).policy == policy;
    let is_stale =
        |claim: &Claim| claim.limit(config).overridden.as_ref().map_or(&[][..], |it| &it.1) != overrides;
    if !claims.iter().any(|claim| is_its(claim) && is_stale(claim)) {
        return false;
    }
    for claim in claims.iter_mut().filter(|claim| is_its(claim)) {
        claim.give_back(config);
        if let Some(base) = claim.limit(config).overridden.as_ref().map(|it| it.0.clone()) {
            claim.origin = base;
        }
    }
    let first =
        claims.iter().filter(|claim| is_its(claim)).map(|claim| claim.limit(config).first_place).min();
    let numbers_for = |limit: &CompiledLimit| {
        let is_for = |it: &&Numbers| {
            has_name(limit, it) && (it.limit.is_some() || it.count.is_none() || Some(limit.place) == first)
        };
        overrides.iter().rfind(is_for)
    };
    let rule_for = |limit: &CompiledLimit| {
        let own = numbers_for(limit).and_then(|it| with_count(limit.terms.rule, it.count?, it.burst));
        own.unwrap_or(limit.terms.rule)
    };
    claims.retain(|claim| {
        // A ban or a block needs a claim to refuse.
        !is_its(claim)
            || numbers_for(claim.limit(config)).is_none_or(|it| it.count.is_some())
            || config.bar(claim).is_some()
    });

    // Limits that share a record in the remote store must agree on all its rules.
    let mut lineups = HashMap::<_, Lineup>::default();
    for limit in claims.iter().filter(|claim| is_its(claim)).map(|claim| claim.limit(config)) {
        if let Some(Shared { lineup, index }) = &limit.shared {
            lineups.entry(lineup.name.clone()).or_insert_with(|| Lineup::clone(lineup)).rules[*index] =
                rule_for(limit);
        }
    }
    for claim in claims.iter_mut().filter(|claim| is_its(claim) && !overrides.is_empty()) {
        let mut limit = claim.limit(config).clone();
        (limit.terms.rule, limit.terms.is_override) = (rule_for(&limit), true);
        if let Some(shared) = &mut limit.shared {
            shared.lineup = Arc::new(lineups[&shared.lineup.name].clone());
        }
        limit.overridden = Some(Box::new((claim.origin.clone(), overrides.to_vec())));
        claim.origin = Origin::Chosen(Arc::new(limit));
    }
    true
}

/// Finds the keys of a config's overrides.
pub(super) fn declare(config: &Snapshot, declared: Vec<DeclaredOverride>, problems: &mut Vec<Problem>) {
    let mut all = HashMap::<_, (_, Vec<_>)>::default();
    for DeclaredOverride { policy: name, key, kind, numbers } in declared {
        let Some(policy) = config.policy_index(&name) else {
            problems.push(Problem::setting("overrides", format!("there is no policy {name:?}")));
            continue;
        };
        let at = Checkpoint {
            config: config.clone(),
            client: None,
            target: Cow::Owned(Target::Global),
            lifted: None,
        };
        let mut outcome = Err(OverrideError::NoSuchLimit);
        for key in at.typed_keys(policy, &key, kind.as_slice()) {
            let checked = config.numbers(numbers.clone(), key.limits(config, policy).map(Vec::into_iter));
            if let Ok(numbers) = &checked {
                all.entry((policy, key.key)).or_insert((key.label, Vec::new())).1.push(numbers.clone());
            }
            outcome = outcome.or(checked);
        }
        if let Err(fault) = outcome {
            let hint = if config.policies[policy].plans.is_empty() {
                ""
            } else {
                "; for a plan, give the `kind` of its key"
            };
            problems.push(Problem::policy(&name, format!("{fault}{hint}")));
        }
    }
    if !all.is_empty() {
        config.overrides.get_or_init(|| all);
    }
}
