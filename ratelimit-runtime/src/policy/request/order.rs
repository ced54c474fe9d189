//! Which policies a request is to be checked against, and why.

use std::sync::Arc;

use crate::{
    policy::{
        log::complain,
        registry::Declaration,
        rejection::Rejection,
        settings::{ActivePolicy, GLOBAL, Settings},
    },
    store::Reason,
};

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Global,
    Named(Arc<str>),
    Handler(&'static Declaration),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    Enforce,
    /// The target is lifted on this route. Its twin is paid instead, apart for each `salt`, so
    /// that a request which never reaches the lifting declaration still counts somewhere.
    Prepay {
        salt: [u64; 2],
    },
    /// Only to learn the wait. Middleware has yet to run, so no closure of the user's may be called.
    Foresee,
    ByHand {
        cost: u64,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Order {
    pub target: Target,
    pub purpose: Purpose,
    /// What lies further in, and a `Retry-After` must therefore cover.
    pub ahead: Option<Target>,
}

impl Target {
    /// Each policy with the request's cost to it, or the name that these settings lack.
    #[inline]
    pub(super) fn policies<'s>(
        &self,
        settings: &'s Settings,
    ) -> impl ExactSizeIterator<Item = Result<(&'s ActivePolicy, u64), &str>> {
        let count = match self {
            Self::Global => usize::from(settings.has_global()),
            Self::Named(_) => 1,
            Self::Handler(declaration) => declaration.uses.len(),
        };
        (0..count).map(|index| self.policy(settings, index))
    }

    #[inline]
    fn policy<'s>(&self, settings: &'s Settings, index: usize) -> Result<(&'s ActivePolicy, u64), &str> {
        let (name, cost) = match self {
            Self::Global => return Ok((settings.global.as_ref().ok_or(GLOBAL)?, 1)),
            Self::Named(name) => (&**name, 1),
            Self::Handler(declaration) => {
                declaration.uses.get(index).map_or(("", 1), |named| (named.policy, named.cost))
            }
        };
        Ok((settings.policies.get(name).ok_or(name)?, cost))
    }

    /// Only a handler can name an unknown policy, and only if `build` was told not to check it.
    #[cold]
    pub(super) fn unknown(&self, name: &str) -> Rejection {
        if let Self::Handler(Declaration { handler, complaints, .. }) = self {
            complain(
                complaints,
                format_args!(
                    "{handler} uses the policy {name:?}, which its limiter does not have, so it answers 500. \
                     Declare the policy with `.policy({name:?}, …)`"
                ),
            );
        }
        Rejection::without_limit(name, Reason::Misconfigured)
    }
}
