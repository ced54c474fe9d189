//! Compiles the limits that a plan chose for one request.

use smallvec::SmallVec;

use super::{
    compiled::{Compiled, CompiledLimit, CompiledPlan, CompiledPolicy, MAX_LIMITS},
    counters::{for_each_family, misnamed, share},
};
use crate::{
    policy::{Inputs, Part, PartKind, Policy},
    store::{Partition, assign_slots, slots_vary},
};

pub(super) type Chosen = SmallVec<[CompiledLimit; 1]>;

impl CompiledPlan {
    /// Adds the limits, still without counters, or says what is wrong with them.
    #[inline]
    pub fn compile(&self, chosen: Policy, inputs: Inputs<'_>, limits: &mut Chosen) -> Result<(), String> {
        if chosen.parts.len() > MAX_LIMITS {
            return Err(format!("over {MAX_LIMITS} limits"));
        }
        for (place, Part { kind, mut options }) in (0..).zip(chosen.parts) {
            let PartKind::Limit(limit, key) = kind else { return Err("another plan".into()) };
            let terms = limit.terms().map_err(|errors| errors[0].to_string())?;
            key.fault().map_or(Ok(()), Err)?;
            options.fault_in_bans(Some(&key)).map_or(Ok(()), Err)?;
            options.inherit(&self.options);
            options.bans = options.bans.or_else(|| self.options.bans.clone().filter(|_| !key.is_common()));
            limits.push(CompiledLimit::new(self.policy, [self.part, place], terms, key, options));
        }
        CompiledLimit::note_first_places(limits);
        let mix_up = || self.keys.mix_up(&limits.iter().map(|limit| &limit.key), inputs);
        misnamed(limits).or_else(mix_up).map_or(Ok(()), Err)
    }

    /// `key_of` gives the request's key for the limit at an index.
    #[inline]
    pub fn assign_counters(
        &self,
        config: &Compiled,
        limits: &mut [CompiledLimit],
        key_of: impl Fn(usize) -> Option<Partition>,
    ) {
        for_each_family(limits, |limits, family| {
            if config.setup.remote.is_some() {
                share(limits, family, &self.owner);
            }
            let is_timed = limits[family[0]].terms.rule.is_timed();
            let first = self.first_counter + usize::from(is_timed) * MAX_LIMITS;
            for (counter, index) in (first..).zip(family) {
                (limits[*index].counter, limits[*index].first_slot) = (counter, Some(first));
            }

            let slots = &config.counters[first..first + MAX_LIMITS];
            let ids = family.iter().map(|index| limits[*index].terms.rule.counter());
            if is_timed
                && slots_vary(slots, ids)
                && let Some(key) = family.iter().find_map(|index| key_of(*index))
            {
                let in_memory: SmallVec<[_; 2]> =
                    family.iter().filter(|it| limits[**it].shared.is_none()).collect();
                let rules: SmallVec<[_; 2]> =
                    in_memory.iter().map(|index| limits[**index].terms.rule).collect();
                for (index, slot) in in_memory.into_iter().zip(assign_slots(slots, key, &rules)) {
                    limits[*index].counter = first + slot;
                }
            }
        });
        for limit in limits {
            if let Some(fault) = limit.lacks_store(&config.setup) {
                let CompiledPolicy { name, storage_warning, .. } = &config.policies[self.policy];
                storage_warning
                    .warn(format_args!("the plan of the policy {name:?} is enforced, but {fault}"));
            }
            config.counters[limit.counter].settings.cap(limit.terms.max_keys);
        }
    }
}
