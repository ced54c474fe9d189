//! A place where a request meets limits, and which policies those are.

use std::{borrow::Cow, sync::Arc};

use super::{claim::Claim, compiled::CompiledPolicy, registry::Declaration, snapshot::Snapshot};
use crate::{client::Address, policy::GLOBAL, rejection::Rejection, store::Refusal};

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
    /// The first claim that is not taken must wait.
    Wait,
    /// By the claim with this index.
    Refused(usize, Refusal),
    Misconfigured(Box<Rejection>),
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

    #[inline]
    pub(super) fn exempts_client(&self) -> bool {
        !self.config.enabled || self.client.is_some_and(|client| self.config.allow.contains(client))
    }

    /// Each policy with the request's cost to it, or the name that this config lacks.
    #[inline]
    pub(super) fn policies(&self) -> impl Iterator<Item = Result<(&CompiledPolicy, u64), &str>> {
        let count = match &*self.target {
            Target::Global => usize::from(self.config.has_global()),
            Target::Named(_) => 1,
            Target::Handler(declaration) => declaration.uses.len(),
        };
        (0..count).map(|index| self.policy(index))
    }

    #[inline(always)]
    fn policy(&self, index: usize) -> Result<(&CompiledPolicy, u64), &str> {
        let (name, cost) = match &*self.target {
            Target::Global => return Ok((&self.config.policies[self.config.global.ok_or(GLOBAL)?], 1)),
            Target::Named(name) => (&**name, 1),
            Target::Handler(declaration) => (declaration.uses[index].policy, declaration.uses[index].cost),
        };
        Ok((self.config.policy(name).ok_or(name)?, cost))
    }
}
