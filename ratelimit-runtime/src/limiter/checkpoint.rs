//! A place where a request meets limits, and which policies those are.

use std::{borrow::Cow, sync::Arc};

use axum::http::Extensions;

use super::{
    claim::Claim,
    compiled::CompiledPolicy,
    registry::{Declaration, Use},
    snapshot::Snapshot,
};
use crate::{
    client::Address,
    policy::{GLOBAL, Takes},
    rejection::Rejection,
    store::Refusal,
};

/// The layer, a group, a handler or a handle, as one request meets it.
pub(crate) struct Checkpoint<'a> {
    pub config: Snapshot,
    pub client: Option<Address>,
    pub target: Cow<'a, Target>,
    /// Set where a nearer declaration lifts the target, so that its shadow limits apply instead.
    /// They are counted apart for each value.
    pub lifted: Option<[u64; 2]>,
}

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Global,
    Named(Arc<str>),
    Handler(&'static Declaration),
}

/// Why a request was not admitted at once.
pub(crate) enum Stop {
    /// Some plans are asynchronous.
    Plans,
    /// A ruling concerns the request, and may be out of date.
    Rulings,
    /// The first claim that is not taken must wait.
    Wait,
    /// By the claim with this index.
    Refused(usize, Refusal),
    /// By no limit: the client is denied, or the set-up is wrong.
    Rejected(Box<Rejection>),
}

impl Checkpoint<'_> {
    pub fn detached(&self) -> Checkpoint<'static> {
        Checkpoint { config: self.config.clone(), target: Cow::Owned(Target::clone(&self.target)), ..*self }
    }

    /// Whether the response, or its end, has any bearing on what was taken.
    #[inline]
    pub fn awaits_response(&self, claims: &[Claim]) -> bool {
        claims.iter().any(|claim| claim.is_leased() || claim.limit(&self.config).options.count_if.is_some())
    }

    /// Whether the response or a reservation may need to know what was taken.
    #[inline]
    pub fn needs_record(&self, claims: &[Claim]) -> bool {
        self.config.keeps_records()
            || self.awaits_response(claims)
            || claims.iter().any(|claim| claim.is_metered)
    }

    /// Whether some limit may have to wait for one of the arguments that a handler `takes`.
    #[inline]
    pub fn may_read_arguments(&self, takes: Takes, inserted: &Extensions) -> bool {
        let reads = |(policy, _): (&CompiledPolicy, _)| {
            let limits = &self.config.limits[policy.limits.clone()];
            !policy.plans.is_empty() || limits.iter().any(|limit| limit.key.reads_argument(takes, inserted))
        };
        self.config.has_closures && self.policies().flatten().any(reads)
    }

    #[inline]
    pub(super) fn exempts_client(&self) -> bool {
        !self.config.enabled || self.client.is_some_and(|client| self.config.allow.contains(client))
    }

    /// Each policy with how it is used, or the name that this config lacks.
    #[inline]
    pub(super) fn policies(&self) -> impl Iterator<Item = Result<(&CompiledPolicy, &'static Use), &str>> {
        let count = match &*self.target {
            Target::Global => usize::from(self.config.has_global()),
            Target::Named(_) => 1,
            Target::Handler(declaration) => declaration.uses.len(),
        };
        (0..count).map(|index| self.policy(index))
    }

    #[inline(always)]
    fn policy(&self, index: usize) -> Result<(&CompiledPolicy, &'static Use), &str> {
        let (name, named) = match &*self.target {
            Target::Global => {
                return Ok((&self.config.policies[self.config.global.ok_or(GLOBAL)?], Use::PLAIN));
            }
            Target::Named(name) => (&**name, Use::PLAIN),
            Target::Handler(declaration) => (declaration.uses[index].policy, &declaration.uses[index]),
        };
        Ok((self.config.policy(name).ok_or(name)?, named))
    }
}
