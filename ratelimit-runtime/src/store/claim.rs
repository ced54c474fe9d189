//! Several limits taken together: all of them, or none.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    counter::{Counter, Partition},
    decision::{Ask, Decision, Grant, Mode, Refusal},
    queue::QueueRule,
};
use crate::algorithm::Quota;

/// What one request asks of one limit.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub counter: &'a Arc<Counter>,
    pub key: Partition,
    pub ask: Ask,
    pub queue: Option<QueueRule>,
    /// Whether the usage is in the shared store, if there is one.
    pub shared: bool,
    /// Whether every client has this same key.
    pub common: bool,
    /// The caller's own number for this claim.
    pub id: usize,
}

/// A claim that outlives its request's check, to be looked at again.
#[derive(Clone)]
pub(crate) struct KeptClaim {
    counter: Arc<Counter>,
    key: Partition,
    ask: Ask,
    shared: bool,
}

/// Where a grant was written down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Book {
    Memory,
    Shared,
    /// The shared store was down, and everything is allowed meanwhile.
    Nowhere,
}

#[derive(Debug)]
pub(crate) struct Taken {
    pub grant: Grant,
    pub quota: Option<Quota>,
    pub book: Book,
}

/// One for each claim, in the claims' order.
pub(crate) type Grants = SmallVec<[Taken; 2]>;

/// The refusal, among those of several claims, that lasts longest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Denial {
    pub id: usize,
    pub refusal: Refusal,
    pub quota: Option<Quota>,
}

impl Denial {
    pub fn cover(&mut self, other: Option<Self>) {
        if let Some(other) = other {
            self.refusal.cover(&other.refusal);
        }
    }

    pub fn longer(self, other: Self) -> Self {
        if other.refusal.outlasts(&self.refusal) { other } else { self }
    }
}

impl KeptClaim {
    pub fn claim(&self) -> Claim<'_> {
        Claim::lone(&self.counter, self.key, self.ask, self.shared)
    }
}

impl<'a> Claim<'a> {
    /// A claim that is only looked at, so that neither its queue nor its order matters.
    pub fn lone(counter: &'a Arc<Counter>, key: Partition, ask: Ask, shared: bool) -> Self {
        Self { counter, key, ask, queue: None, shared, common: false, id: 0 }
    }

    pub fn keep(&self) -> KeptClaim {
        KeptClaim { counter: self.counter.clone(), key: self.key, ask: self.ask, shared: self.shared }
    }

    #[inline]
    pub fn outcome(&self, decision: Decision, book: Book) -> Result<Taken, Denial> {
        let Decision { outcome, quota } = decision;
        match outcome {
            Ok(grant) => Ok(Taken { grant, quota, book }),
            Err(refusal) => Err(Denial { id: self.id, refusal, quota }),
        }
    }

    #[inline]
    pub fn decide_in_memory(&self, mode: Mode) -> Result<Taken, Denial> {
        self.outcome(self.counter.decide(self.key, &self.ask, mode), Book::Memory)
    }
}

pub(super) fn check_in_memory(claims: &[Claim<'_>]) -> Option<Denial> {
    let denials = claims.iter().filter_map(|claim| claim.decide_in_memory(Mode::Check).err());
    denials.reduce(Denial::longer)
}

/// Takes every claim in order, or none, into `grants`, which must be empty.
///
/// Looking first means that a refused client touches nothing that others depend on. A refund is
/// left for the rare request that loses a race between the look and the take.
#[inline]
pub(super) fn take_in_memory(claims: &[Claim<'_>], grants: &mut Grants) -> Result<(), Denial> {
    if let Some(denial) = claims.get(1..).and_then(check_in_memory) {
        return Err(check_in_memory(&claims[..1]).map_or(denial, |first| first.longer(denial)));
    }
    for claim in claims {
        match claim.decide_in_memory(Mode::Spend) {
            Ok(taken) => grants.push(taken),
            Err(denial) => {
                for (claim, taken) in
                    claims.iter().zip(grants.drain(..)).filter(|(claim, _)| claim.ask.rule.is_timed())
                {
                    claim.counter.refund(claim.key, &claim.ask, taken.grant.receipt);
                }
                return Err(denial);
            }
        }
    }
    Ok(())
}
