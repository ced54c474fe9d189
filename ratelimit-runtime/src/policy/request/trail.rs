//! What the layers leave in a request for those further in. Each extension costs an allocation,
//! so there is one.

use axum::http::Extensions;

use super::deposit::Deposits;
use crate::{
    policy::settings::{Settings, Snapshot},
    store::{Ask, Claim, KeptClaim, Partition},
};

#[derive(Clone, Default)]
pub(crate) struct Trail {
    innermost: Option<Passage>,
    outer: Vec<Passage>,
    /// A layer applied its global limit without knowing of any nearer declaration.
    pub global_applied: bool,
    /// A group applied its policy without knowing of any nearer declaration.
    pub group_applied: bool,
    /// A gate has quota headers to offer the response.
    pub offers_quota: bool,
    pub deposits: Deposits,
}

/// A request's way through one limiter's layer.
#[derive(Clone)]
pub(super) struct Passage {
    /// Kept to the request's end, so that it never meets a mixture of two configs.
    pub settings: Snapshot,
    paid: Paid,
}

/// What a request paid a global limit, and a retry must pay again. It cannot be worked out further
/// in, where middleware and `nest` have changed the request.
#[derive(Clone)]
pub(crate) enum Paid {
    Nothing,
    /// One permit of a plain limit.
    Plainly(Partition),
    Claims(Vec<KeptClaim>),
}

impl Trail {
    #[inline]
    pub fn of(extensions: &Extensions) -> Option<&Self> {
        extensions.get()
    }

    #[inline]
    pub fn of_mut(extensions: &mut Extensions) -> &mut Self {
        extensions.get_or_insert_default()
    }

    /// Of the innermost limiter, in which a handler's names resolve.
    #[inline]
    pub fn settings(&self) -> Option<&Snapshot> {
        self.innermost.as_ref().map(|passage| &passage.settings)
    }

    #[inline]
    pub fn has_passed(&self, settings: &Settings) -> bool {
        self.passages().any(|passage| passage.settings.is_of_same_limiter(settings))
    }

    #[inline]
    pub fn enter(&mut self, settings: Snapshot, paid: Paid) {
        if let Some(former) = self.innermost.replace(Passage { settings, paid }) {
            self.outer.push(former);
        }
    }

    /// Notes what the innermost limiter's global limit took.
    pub(super) fn note_paid(&mut self, claims: &[Claim<'_>]) {
        if let Some(passage) = &mut self.innermost {
            let timed = claims.iter().filter(|claim| claim.ask.rule.is_timed());
            passage.paid = Paid::Claims(timed.map(Claim::keep).collect());
        }
    }

    #[inline]
    pub(super) fn passages(&self) -> impl Iterator<Item = &Passage> {
        self.innermost.iter().chain(&self.outer)
    }
}

impl Passage {
    pub fn claims(&self) -> Vec<Claim<'_>> {
        match &self.paid {
            Paid::Nothing => Vec::new(),
            Paid::Plainly(key) => {
                let limits = self.settings.global.iter().flat_map(|policy| &policy.limits);
                let ask = |rule| Ask { rule, permits: 1, report: false };
                limits
                    .map(|limit| Claim::lone(&limit.counters.real, *key, ask(limit.terms.rule), false))
                    .collect()
            }
            Paid::Claims(claims) => claims.iter().map(KeptClaim::claim).collect(),
        }
    }
}
