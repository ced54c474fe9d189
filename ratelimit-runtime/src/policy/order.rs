//! Which policies a request is to be checked against, and why.

use std::sync::Arc;

use super::{
    log::complain,
    registry::Declaration,
    rejection::Rejection,
    settings::{ActivePolicy, Settings},
};
use crate::store::Reason;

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
    /// What a retry must pass as well, and a `Retry-After` must therefore cover.
    pub also: Option<Target>,
}

impl Target {
    /// Each policy with the request's cost to it, or the name that these settings lack.
    #[inline]
    pub(super) fn policies<'s>(
        &self,
        settings: &'s Settings,
    ) -> impl Iterator<Item = Result<(&'s ActivePolicy, u64), &str>> {
        let (single, uses) = match self {
            Self::Global => (settings.global.as_ref().map(Ok), &[][..]),
            Self::Named(name) => (Some(settings.policies.get(name).ok_or(&**name)), &[][..]),
            Self::Handler(declaration) => (None, declaration.uses),
        };
        let named = uses
            .iter()
            .map(|named| Ok((settings.policies.get(named.policy).ok_or(named.policy)?, named.cost)));
        single.map(|policy| Ok((policy?, 1))).into_iter().chain(named)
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
