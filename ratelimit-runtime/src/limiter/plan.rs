//! Compiles the limits that a plan chose for one request.

use axum::http::request::Parts;
use smallvec::SmallVec;

use super::{
    compiled::{Compiled, CompiledLimit, CompiledPlan, MAX_LIMITS},
    counters::{into_families, misnamed, share},
};
use crate::{
    policy::{Part, PartKind, Policy},
    store::{Partition, assign_slots},
};

pub(super) type Chosen = SmallVec<[CompiledLimit; 1]>;

impl CompiledPlan {
    /// The limits, still without counters, or what is wrong with them.
    pub fn compile(&self, chosen: Policy, request: Option<&Parts>) -> Result<Chosen, String> {
        if chosen.parts.len() > MAX_LIMITS {
            return Err(format!("over {MAX_LIMITS} limits"));
        }
        let mut limits = Chosen::new();
        for Part { kind, mut options } in chosen.parts {
            let PartKind::Limit(limit, key) = kind else { return Err("another plan".into()) };
            let terms = limit.terms().map_err(|errors| errors[0].to_string())?;
            key.fault().map_or(Ok(()), Err)?;
            options.inherit(&self.options);
            limits.push(CompiledLimit::new(self.policy, terms, key, options));
        }
        let mix_up = || self.keys.mix_up(&limits.iter().map(|limit| &limit.key), request?);
        misnamed(&limits).or_else(mix_up).map_or(Ok(limits), Err)
    }

    /// `key_of` gives the request's key for the limit at an index.
    pub fn assign_counters(
        &self,
        config: &Compiled,
        limits: &mut Chosen,
        key_of: impl Fn(usize) -> Option<Partition>,
    ) {
        for family in into_families(limits) {
            if config.setup.remote.is_some() {
                share(limits, &family, &self.owner);
            }
            let is_timed = limits[family[0]].terms.rule.is_timed();
            let first = self.first_counter + usize::from(is_timed) * MAX_LIMITS;
            (first..).zip(&family).for_each(|(counter, index)| limits[*index].counter = counter);

            let in_memory: SmallVec<[_; 2]> =
                family.into_iter().filter(|it| limits[*it].shared.is_none()).collect();
            if let Some(key) = in_memory.first().filter(|_| is_timed).and_then(|index| key_of(*index)) {
                let rules: SmallVec<[_; 2]> =
                    in_memory.iter().map(|index| limits[*index].terms.rule).collect();
                let slots = assign_slots(&config.counters[first..first + MAX_LIMITS], key, &rules);
                in_memory.iter().zip(slots).for_each(|(index, slot)| limits[*index].counter = first + slot);
            }
        }
        limits.iter().for_each(|limit| config.counters[limit.counter].settings.cap(limit.terms.max_keys));
    }
}
