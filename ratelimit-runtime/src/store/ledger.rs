//! Takes a request's claims wherever their usage is kept, and gives them back.

use std::{sync::Arc, time::Instant};

use super::{
    claim::{Book, Claim, Denial, Grants, Taken, check_in_memory, take_in_memory},
    counter::{Counter, Partition},
    decision::{Ask, Decision, Mode, Reason, Refusal},
    shared::{OnOutage, Outage, Shared},
};
use crate::algorithm::{Quota, Receipt, micros};

/// Memory, and perhaps a store that is shared with other processes.
#[derive(Clone, Default)]
pub(crate) struct Store {
    pub(super) shared: Option<Arc<Shared>>,
}

/// What a caller may want to hear of while its claims are being taken.
pub(crate) trait Progress {
    fn queued(&mut self, claim: &Claim<'_>);
    fn store_failed(&mut self, claim: &Claim<'_>);
}

impl Store {
    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    fn shared_for(&self, claim: &Claim<'_>) -> Option<&Arc<Shared>> {
        self.shared.as_ref().filter(|_| claim.shared)
    }

    /// [`take`](Self::take), for claims that neither queue nor are shared.
    #[inline]
    pub fn take_now(claims: &mut [Claim<'_>], grants: &mut Grants) -> Result<(), Denial> {
        if claims.len() > 1 {
            claims.sort_unstable_by_key(|claim| (claim.common, claim.id));
        }
        take_in_memory(claims, grants)
    }

    /// [`check`](Self::check), for claims that are not shared.
    pub fn check_now(claims: &[Claim<'_>]) -> Option<Denial> {
        check_in_memory(claims)
    }

    /// Takes every claim or none, even if dropped halfway, and sorts them to match the grants.
    ///
    /// What all clients have in common is taken after a client's own, and the claim that may queue
    /// as late as that allows, so that a client who waits or is refused holds up nobody else.
    pub async fn take(
        &self,
        claims: &mut [Claim<'_>],
        progress: &mut impl Progress,
    ) -> Result<Grants, Denial> {
        let has_own_queue = claims.iter().any(|claim| claim.queue.is_some() && !claim.common);
        claims.sort_unstable_by_key(|claim| {
            let shared = self.shared_for(claim).is_some();
            let stage = (claim.common && has_own_queue, claim.queue.is_some());
            (stage, claim.common && !shared, shared, claim.common, claim.key, claim.id)
        });
        let mut so_far = PartTaken { store: self, claims, grants: Grants::new() };
        for step in self.steps(claims) {
            match self.take_step(step, progress).await {
                Ok(grants) => so_far.grants.extend(grants),
                Err(denial) => {
                    let untried = &claims[so_far.grants.len() + step.len()..];
                    drop(so_far);
                    return Err(self.check(untried).await.into_iter().fold(denial, Denial::longer));
                }
            }
        }
        Ok(std::mem::take(&mut so_far.grants))
    }

    /// Says whether any of the claims would have to wait, and spends nothing.
    pub async fn check(&self, claims: &[Claim<'_>]) -> Option<Denial> {
        let mut longest = None;
        for step in self.steps(claims) {
            let denial = match self.shared_for(&step[0]) {
                Some(shared) => match shared.decide(step, Mode::Check).await {
                    Ok(outcome) => outcome.err(),
                    Err(Outage) => check_in_memory(step),
                },
                None => check_in_memory(step),
            };
            longest = longest.into_iter().chain(denial).reduce(Denial::longer);
        }
        longest
    }

    /// Splits claims into runs, none empty, that one store decides in one go.
    fn steps<'a, 'c>(&self, claims: &'a [Claim<'c>]) -> impl Iterator<Item = &'a [Claim<'c>]> {
        let mut rest = claims;
        std::iter::from_fn(move || {
            let (first, others) = rest.split_first()?;
            let joins = |other: &&Claim<'_>| match (self.shared_for(first), self.shared_for(other)) {
                _ if first.queue.is_some() || other.queue.is_some() => false,
                (Some(shared), Some(_)) => shared.is_atomic_across(first.key, other.key),
                (first, other) => first.is_none() && other.is_none(),
            };
            rest.split_off(..=others.iter().take_while(joins).count())
        })
    }

    async fn take_step(&self, step: &[Claim<'_>], progress: &mut impl Progress) -> Result<Grants, Denial> {
        let first = &step[0];
        let mut queue = first.queue;
        if let Some(shared) = self.shared_for(first) {
            let outcome = match &mut queue {
                Some(queue) => {
                    let start = Instant::now();
                    let outcome = shared.wait(first, queue, || progress.queued(first)).await;
                    // After an outage the wait goes on in memory, for what is left of it.
                    queue.max_wait = queue.max_wait.saturating_sub(micros(start.elapsed()));
                    outcome
                }
                None => shared.decide(step, Mode::Spend).await,
            };
            if let Ok(outcome) = outcome {
                return outcome;
            }
            progress.store_failed(first);
            let without_store = |decision: fn() -> Decision| {
                step.iter().map(|claim| claim.outcome(decision(), Book::Nowhere)).collect()
            };
            match shared.on_outage {
                OnOutage::LimitLocally => {}
                OnOutage::Allow => return without_store(|| Decision::granted(0, None)),
                OnOutage::Refuse => return without_store(|| Decision::refused(UNAVAILABLE, None)),
            }
        }
        let Some(queue) = &queue else {
            let mut grants = Grants::new();
            return take_in_memory(step, &mut grants).map(|()| grants);
        };
        let decision = first.counter.wait(first.key, &first.ask, queue, || progress.queued(first)).await;
        first.outcome(decision, Book::Memory).map(|taken| Grants::from_iter([taken]))
    }

    pub async fn peek(&self, claim: &Claim<'_>) -> Result<Quota, Refusal> {
        if let Some(shared) = self.shared_for(claim) {
            match shared.peek(claim).await {
                Ok(quota) => return Ok(quota),
                Err(Outage) if shared.on_outage == OnOutage::Refuse => return Err(UNAVAILABLE),
                Err(Outage) => {}
            }
        }
        Ok(claim.counter.peek(claim.key, &claim.ask.rule))
    }

    pub async fn reset(&self, claim: &Claim<'_>) -> Result<(), Refusal> {
        claim.counter.reset(claim.key, &claim.ask.rule);
        match self.shared_for(claim) {
            Some(shared) => shared.reset(claim).await.map_err(|Outage| UNAVAILABLE),
            None => Ok(()),
        }
    }

    /// The means to undo a grant later. Concurrency needs none: dropping its lease does that.
    pub fn refund_for(&self, claim: &Claim<'_>, taken: &Taken) -> Option<Refund> {
        (claim.ask.rule.is_timed() && taken.book != Book::Nowhere).then(|| Refund {
            shared: self.shared.as_ref().filter(|_| taken.book == Book::Shared).cloned(),
            counter: claim.counter.clone(),
            key: claim.key,
            ask: claim.ask,
            receipt: taken.grant.receipt,
        })
    }
}

const UNAVAILABLE: Refusal = Refusal::new(Reason::StoreUnavailable, None);

pub(crate) struct Refund {
    shared: Option<Arc<Shared>>,
    counter: Arc<Counter>,
    key: Partition,
    ask: Ask,
    receipt: Receipt,
}

impl Refund {
    /// Spends again, in memory, what was refunded too soon.
    pub fn reverse(&self) {
        let _ = self.counter.spend(self.key, &self.ask.rule, self.ask.permits);
    }

    pub fn pay(&self) {
        match &self.shared {
            Some(shared) => shared.refund(&self.counter, self.key, &self.ask, self.receipt),
            None => self.counter.refund(self.key, &self.ask, self.receipt),
        }
    }
}

/// Grants that go back unless they are taken out.
struct PartTaken<'a> {
    store: &'a Store,
    claims: &'a [Claim<'a>],
    grants: Grants,
}

impl Drop for PartTaken<'_> {
    fn drop(&mut self) {
        let grants = self.claims.iter().zip(&self.grants);
        grants
            .filter_map(|(claim, taken)| self.store.refund_for(claim, taken))
            .for_each(|refund| refund.pay());
    }
}
