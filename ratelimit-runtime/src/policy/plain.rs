//! The commonest check, with no bill: one time-based limit in memory, and nothing to do afterwards.

use axum::http::HeaderMap;

use super::{
    address::Address,
    key::Source,
    order::Target,
    settings::{ActiveLimit, ActivePolicy, Settings},
};

pub(crate) struct PlainLimit<'a> {
    settings: &'a Settings,
    limit: &'a ActiveLimit,
    cost: u64,
}

impl ActivePolicy {
    /// Whether a request that finds its permits there needs nothing else from this policy.
    pub(super) fn could_be_plain(&self) -> bool {
        let [ActiveLimit { terms, key, options, .. }] = &self.limits[..] else { return false };
        self.plans.is_empty()
            && terms.rule.is_timed()
            && matches!(key.source, Source::Ip | Source::Everyone | Source::Header(_))
            && options.cost.is_none()
            && options.count_if.is_none()
            && !options.report_only
    }
}

impl Settings {
    #[inline]
    pub fn plain_limit(&self, target: &Target) -> Option<PlainLimit<'_>> {
        let (policy, cost) = match target {
            Target::Global => (self.global.as_ref()?, 1),
            Target::Named(name) => (self.policies.get(name)?, 1),
            Target::Handler(declaration) => {
                let [only] = declaration.uses else { return None };
                (self.policies.get(only.policy)?, only.cost.max(1))
            }
        };
        Some(PlainLimit { settings: self, limit: policy.limits.first().filter(|_| policy.is_plain)?, cost })
    }
}

impl PlainLimit<'_> {
    #[inline]
    pub fn admits(&self, client: Option<Address>, headers: &HeaderMap) -> bool {
        let Self { settings, limit, cost } = self;
        let spend = |key| limit.counters.real.spend(key, &limit.terms.rule, *cost).is_ok();
        settings.is_exempt(client)
            || settings.partitioner.locate_plainly(&limit.key, client, headers).is_some_and(spend)
    }
}
