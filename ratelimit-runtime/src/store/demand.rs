//! Permits asked of one limit for one key, wherever that limit's usage is kept.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{
    counter::Counter,
    decision::{Lease, Mode, Outlook, Partition, Reason, Refusal},
    memory::{Access, Granted, Table},
    remote::{Entry, Freshness, OnOutage, Outage, Reading, Remote},
    terms::Terms,
};
use crate::algorithm::{Micros, Quota, Receipt, Rule};

const UNAVAILABLE: Refusal = Refusal::new(Reason::StoreUnavailable, None);

#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub terms: &'a Terms,
    pub counter: &'a Counter,
    /// With one, the counter's memory serves only in an outage.
    pub remote: Option<&'a Remote>,
    pub key: Partition,
    /// At least one.
    pub permits: u64,
}

/// Dropping it ends the lease, and leaves all else spent.
pub(crate) struct Grant {
    counted: Counted,
    pub lease: Option<Lease>,
}

#[derive(Clone)]
enum Counted {
    InMemory(Receipt),
    Remotely(Arc<Reading>),
    /// The remote store was down, and everything is allowed meanwhile.
    Nowhere,
}

/// Why permits cannot be had at once.
pub(crate) enum Obstacle {
    Refused(Refusal),
    /// It takes a queue or the remote store: see [`Demand::wait`].
    MustWait,
}

/// What a caller hears while it waits.
pub(crate) trait Progress {
    /// It may be called again for the same wait.
    fn queued(&mut self);
    fn store_failed(&mut self);
}

/// Evaluates `$body` with access to a demand's key in memory, in whichever table holds it.
macro_rules! in_memory {
    ($demand:expr, |$access:ident| $body:expr) => {{
        let Demand { counter, key, terms: Terms { rule, .. }, .. } = $demand;
        let settings = || counter.settings.clone();
        if key.low == 0 {
            let $access = Access::new(counter.narrow.get_or_init(|| Table::new(settings())), &key.high, rule);
            $body
        } else {
            let $access = Access::new(counter.wide.get_or_init(|| Table::new(settings())), &key, rule);
            $body
        }
    }};
}

impl Demand<'_> {
    /// Says what is known to be in the way of [`take`](Self::take), and takes nothing.
    #[inline]
    pub fn check(self) -> Option<Obstacle> {
        let refusal = match self.remote {
            Some(remote) => match remote.recall(&self.entry()) {
                None if self.terms.can_wait() => return Some(Obstacle::MustWait),
                refusal => refusal,
            },
            None => in_memory!(self, |key| key.take(self.permits, Mode::Check)).err(),
        };
        refusal.map(|refusal| self.obstacle(refusal))
    }

    /// Takes the permits, if that needs no waiting.
    #[inline(always)]
    pub fn take(self) -> Result<Grant, Obstacle> {
        if self.remote.is_some() {
            return Err(self.check().unwrap_or(Obstacle::MustWait));
        }
        let outcome = in_memory!(self, |key| key.take(self.permits, self.terms.mode()));
        outcome.map(Grant::in_memory).map_err(|refusal| self.obstacle(refusal))
    }

    fn obstacle(self, refusal: Refusal) -> Obstacle {
        if self.terms.waits_out(&refusal) { Obstacle::MustWait } else { Obstacle::Refused(refusal) }
    }

    /// Grants the first of `demands`, after up to `max_wait` in its queue, and any after it that
    /// the remote store decides in the same call. A refusal comes with its demand's index.
    pub async fn wait(
        demands: &[Self],
        mut max_wait: Micros,
        progress: &mut impl Progress,
    ) -> Result<SmallVec<[Grant; 2]>, (usize, Refusal)> {
        let Some(&first) = demands.first() else {
            return Ok(smallvec![]);
        };
        if let Some(remote) = first.remote {
            let shared = demands.iter().take_while(|demand| demand.remote.is_some());
            let entries: SmallVec<[_; 2]> = shared.map(Self::entry).collect();
            let deadline = remote.now() + max_wait;
            if let Ok(decision) = remote.take(&entries, deadline, || progress.queued()).await {
                let grant = |(reading, lease)| Grant { counted: Counted::Remotely(reading), lease };
                return Ok(decision?.into_iter().map(grant).collect());
            }
            progress.store_failed();
            match remote.on_outage {
                // The wait goes on in memory, for what is left of it.
                OnOutage::LimitLocally => max_wait = deadline.saturating_sub(remote.now()),
                OnOutage::Refuse => return Err((0, UNAVAILABLE)),
                OnOutage::Allow => return Ok(smallvec![Grant { counted: Counted::Nowhere, lease: None }]),
            }
        }
        let mut terms = *first.terms;
        terms.queue.max_wait = max_wait;
        let outcome = in_memory!(first, |key| key.wait(&terms, first.permits, || progress.queued()).await);
        outcome.map(|granted| smallvec![Grant::in_memory(granted)]).map_err(|refusal| (0, refusal))
    }

    /// Changes what was granted to what was `used`, under the key's rule of the moment, and ends
    /// the lease. It is for the caller to do that only once.
    pub fn settle(self, grant: &mut Grant, used: u64) {
        let (rule, used) = (&self.terms.rule, used.min(Rule::MAX_COUNT));
        match (&mut grant.counted, self.remote) {
            _ if !rule.is_timed() => {}
            (Counted::InMemory(receipt), _) if used != self.permits => {
                in_memory!(self, |key| key.settle(*receipt, self.permits, used));
            }
            (Counted::Remotely(reading), Some(remote)) => {
                *reading = remote.settle(&self.entry(), reading, used);
            }
            _ => {}
        }
        grant.lease = None;
    }

    /// What the key's next request will find, if the grant was counted. It makes no call.
    #[inline]
    pub fn next_quota(self, grant: &Grant) -> Option<Quota> {
        match &grant.counted {
            Counted::InMemory(_) => Some(in_memory!(self, |key| key.next_quota())),
            Counted::Remotely(reading) => Some(self.remote?.next_quota(&self.entry(), reading)),
            Counted::Nowhere => None,
        }
    }

    /// The outlook for these permits. If they `were_granted` before, the key's plan may have changed since.
    pub async fn outlook(self, were_granted: bool, freshness: Freshness) -> Result<Outlook, Refusal> {
        if let Some(remote) = self.remote {
            match remote.outlook(&self.entry(), freshness).await {
                Ok(outlook) => return Ok(outlook),
                Err(Outage) if remote.on_outage == OnOutage::Refuse => return Err(UNAVAILABLE),
                Err(Outage) => {}
            }
        }
        Ok(in_memory!(self, |key| key.keeping_rule(were_granted).outlook(self.permits)))
    }

    /// Gives the key its full allowance back.
    pub async fn reset(self) -> Result<(), Refusal> {
        in_memory!(self, |key| key.reset());
        match self.remote {
            Some(remote) => remote.reset(&self.entry()).await.map_err(|Outage| UNAVAILABLE),
            None => Ok(()),
        }
    }

    fn entry(&self) -> Entry<'_> {
        let Self { terms, counter: Counter { name, settings, .. }, key, permits, .. } = *self;
        Entry { counter: name, settings, key, terms: *terms, permits }.current()
    }
}

impl Grant {
    #[inline(always)]
    fn in_memory((receipt, lease): Granted) -> Self {
        Self { counted: Counted::InMemory(receipt), lease }
    }
}

/// A copy is for looking at. The lease stays with the original.
impl Clone for Grant {
    fn clone(&self) -> Self {
        Self { counted: self.counted.clone(), lease: None }
    }
}
