//! The commonest check, with no bill: one time-based limit in memory, and nothing to do afterwards.

use axum::http::HeaderMap;

use super::{order::Target, trail::Paid};
use crate::policy::{
    address::Address,
    observer::{Event, Outcome},
    settings::{ActiveLimit, ActivePolicy, Settings},
};

pub(crate) struct PlainLimit<'a> {
    settings: &'a Settings,
    policy: &'a ActivePolicy,
    cost: u64,
}

impl Settings {
    #[inline]
    pub fn plain_limit(&self, target: &Target) -> Option<PlainLimit<'_>> {
        let mut policies = target.policies(self);
        if policies.len() > 1 {
            return None;
        }
        let (policy, cost) = policies.next()?.ok()?;
        policy.is_plain.then_some(PlainLimit { settings: self, policy, cost: cost.max(1) })
    }
}

impl PlainLimit<'_> {
    /// `None` if nothing was spent, and the request needs a full check.
    #[inline]
    pub fn admit(&self, client: Option<Address>, headers: &HeaderMap) -> Option<Paid> {
        let Self { settings, policy, cost } = self;
        if settings.is_exempt(client) {
            return Some(Paid::Nothing);
        }
        let ActiveLimit { terms, key, counters, .. } = policy.limits.first()?;
        let key = settings.partitioner.locate_plainly(key, client, headers)?;
        counters.real.spend(key, &terms.rule, *cost).ok()?;
        settings.watch.tell(Event::Request { policy: &policy.name, outcome: Outcome::Admitted });
        Some(Paid::Plainly(key))
    }
}
