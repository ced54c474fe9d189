//! What one request asks of one limit, and what it got, wherever the limit's usage is kept.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    counter::Counter,
    decision::{Grant, Lease, Mode, Outlook, Partition, Reason, Refusal},
    memory::RuleChoice,
    remote::{Entry, Freshness, OnOutage, Outage, Reading, Remote},
    terms::Terms,
};
use crate::algorithm::{Micros, Receipt, Rule};

const UNAVAILABLE: Refusal = Refusal::new(Reason::StoreUnavailable, None);

/// A limit's numbers, and where its usage is.
pub(crate) trait StoredLimit {
    fn terms(&self) -> &Terms;
    fn counter(&self) -> &Counter;
    /// With one, the counter's memory serves only in an outage.
    fn remote(&self) -> Option<&Remote>;
}

/// Dropping it ends its lease, and leaves all else spent.
pub(crate) struct Claim<L> {
    pub limit: L,
    pub key: Partition,
    /// At least one.
    pub permits: u64,
    taken: Taken,
    pub lease: Option<Lease>,
}

#[derive(Clone)]
enum Taken {
    Not,
    InMemory(Receipt),
    Remotely(Arc<Reading>),
    /// The remote store was down, and everything is allowed meanwhile.
    Uncounted,
}

/// Why a claim cannot be taken at once.
pub(crate) enum Obstacle {
    Refused(Refusal),
    /// It takes a queue or the remote store: see [`Claim::wait`].
    MustWait,
}

/// What a caller hears while it waits.
pub(crate) trait Progress {
    /// It may be called again for the same wait.
    fn queued(&mut self);
    fn store_failed(&mut self);
}

impl<L: StoredLimit> Claim<L> {
    #[inline]
    pub fn new(limit: L, key: Partition, permits: u64) -> Self {
        Self { limit, key, permits, taken: Taken::Not, lease: None }
    }

    #[inline]
    pub fn is_taken(&self) -> bool {
        !matches!(self.taken, Taken::Not)
    }

    /// Says what is known to be in the way of [`take`](Self::take), and takes nothing.
    #[inline]
    pub fn check(&self) -> Result<(), Obstacle> {
        let terms = self.limit.terms();
        let refusal = match self.limit.remote() {
            Some(remote) => match remote.recall(&self.entry()) {
                None if terms.can_wait() => return Err(Obstacle::MustWait),
                refusal => refusal,
            },
            None => self.limit.counter().take(self.key, &terms.rule, self.permits, Mode::Check).err(),
        };
        refusal.map_or(Ok(()), |refusal| Err(self.obstacle(refusal)))
    }

    /// Takes the permits, if that needs no waiting.
    #[inline]
    pub fn take(&mut self) -> Result<(), Obstacle> {
        if self.limit.remote().is_some() {
            return self.check().and(Err(Obstacle::MustWait));
        }
        let terms = self.limit.terms();
        let outcome = self.limit.counter().take(self.key, &terms.rule, self.permits, terms.mode());
        outcome.map(|grant| self.keep(grant)).map_err(|refusal| self.obstacle(refusal))
    }

    fn obstacle(&self, refusal: Refusal) -> Obstacle {
        if self.limit.terms().waits_out(&refusal) { Obstacle::MustWait } else { Obstacle::Refused(refusal) }
    }

    #[inline]
    fn keep(&mut self, grant: Grant) {
        (self.taken, self.lease) = (Taken::InMemory(grant.receipt), grant.lease);
    }

    /// Takes the first of `claims`, in its queue for up to `max_wait`, and any after it that the
    /// remote store decides in the same call. A refusal comes with its claim's index.
    pub async fn wait(
        claims: &mut [Self],
        mut max_wait: Micros,
        progress: &mut impl Progress,
    ) -> Result<(), (usize, Refusal)> {
        let Some(first) = claims.first() else { return Ok(()) };
        if let Some(remote) = first.limit.remote() {
            let is_there = |claim: &&Self| claim.limit.remote().is_some_and(|its| std::ptr::eq(its, remote));
            let entries: SmallVec<[_; 2]> = claims.iter().take_while(is_there).map(Self::entry).collect();
            let (deadline, on_outage) = (remote.now() + max_wait, remote.on_outage);
            let outcome = remote.take(&entries, deadline, || progress.queued()).await;
            // After an outage the wait goes on in memory, for what is left of it.
            max_wait = deadline.saturating_sub(remote.now());
            drop(entries);
            match outcome {
                Ok(grants) => {
                    for (claim, (reading, lease)) in claims.iter_mut().zip(grants?) {
                        (claim.taken, claim.lease) = (Taken::Remotely(reading), lease);
                    }
                    return Ok(());
                }
                Err(Outage) => progress.store_failed(),
            }
            match on_outage {
                OnOutage::LimitLocally => {}
                OnOutage::Refuse => return Err((0, UNAVAILABLE)),
                OnOutage::Allow => {
                    claims[0].taken = Taken::Uncounted;
                    return Ok(());
                }
            }
        }
        let first = &mut claims[0];
        let mut terms = *first.limit.terms();
        terms.queue.max_wait = max_wait;
        let outcome =
            first.limit.counter().wait(first.key, &terms, first.permits, || progress.queued()).await;
        outcome.map(|grant| first.keep(grant)).map_err(|refusal| (0, refusal))
    }

    /// Changes what was taken to what was `used`, under the key's rule of the moment, and ends the
    /// lease. It is for the caller to do that only once.
    pub fn settle(&mut self, used: u64) {
        let (rule, used) = (&self.limit.terms().rule, used.min(Rule::MAX_COUNT));
        match (&self.taken, self.limit.remote()) {
            _ if !rule.is_timed() => {}
            (Taken::InMemory(receipt), _) if used != self.permits => {
                self.limit.counter().settle(self.key, rule, *receipt, self.permits, used);
            }
            (Taken::Remotely(reading), Some(remote)) => {
                self.taken = Taken::Remotely(remote.settle(&self.entry(), reading, used));
            }
            _ => {}
        }
        self.lease = None;
    }

    /// Undoes the taking, if there was any.
    pub fn give_back(&mut self) {
        self.settle(0);
        self.taken = Taken::Not;
    }

    /// The outlook for one more permit, if this claim was counted. It makes no call.
    #[inline]
    pub fn outlook_after(&self) -> Option<Outlook> {
        match &self.taken {
            Taken::InMemory(_) => Some(self.outlook_in_memory(1)),
            Taken::Remotely(reading) => Some(self.limit.remote()?.outlook_from(&self.entry(), reading, 1)),
            Taken::Not | Taken::Uncounted => None,
        }
    }

    /// The outlook for another claim like this one.
    pub async fn outlook(&self, freshness: Freshness) -> Result<Outlook, Refusal> {
        if let Some(remote) = self.limit.remote() {
            match remote.outlook(&self.entry(), freshness).await {
                Ok(outlook) => return Ok(outlook),
                Err(Outage) if remote.on_outage == OnOutage::Refuse => return Err(UNAVAILABLE),
                Err(Outage) => {}
            }
        }
        Ok(self.outlook_in_memory(self.permits))
    }

    #[inline]
    fn outlook_in_memory(&self, permits: u64) -> Outlook {
        let rule = &self.limit.terms().rule;
        // The key's plan may have changed since this claim was taken.
        let rule = if self.is_taken() { RuleChoice::StoredOr(rule) } else { RuleChoice::Given(rule) };
        self.limit.counter().outlook(self.key, rule, permits)
    }

    /// Gives the key its full allowance back.
    pub async fn reset(&self) -> Result<(), Refusal> {
        self.limit.counter().reset(self.key, &self.limit.terms().rule);
        match self.limit.remote() {
            Some(remote) => remote.reset(&self.entry()).await.map_err(|Outage| UNAVAILABLE),
            None => Ok(()),
        }
    }

    fn entry(&self) -> Entry<'_> {
        let (counter, terms) = (self.limit.counter(), self.limit.terms());
        let terms = Terms { rule: counter.settings.declared_or(&terms.rule), ..*terms };
        Entry { counter: &counter.name, key: self.key, terms, permits: self.permits }
    }
}

/// A copy is for looking at. The lease stays with the original.
impl<L: Clone> Clone for Claim<L> {
    fn clone(&self) -> Self {
        Self { limit: self.limit.clone(), taken: self.taken.clone(), lease: None, ..*self }
    }
}
