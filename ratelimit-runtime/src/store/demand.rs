//! Permits asked of one limit for one key, wherever that limit's usage is kept.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{
    counter::{Counter, changing, in_memory},
    decision::{Lease, Mode, Outlook, Partition, Progress, Refusal},
    memory::{Access, Granted, Table},
    remote::{Ask, Freshness, Remote, Shared, Taken, View},
    settlement::{Settlement, settle_in_memory},
    terms::Terms,
};
use crate::algorithm::{Micros, Quota, Receipt, Rule};

#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub terms: &'a Terms,
    pub counter: &'a Counter,
    /// With one, the counter's memory is not used.
    pub remote: Option<(&'a Remote, &'a Shared)>,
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
    Remotely(Arc<Taken>),
    /// The remote store was down, and everything is allowed meanwhile.
    Nowhere,
}

/// Why permits cannot be had at once.
pub(crate) enum Obstacle {
    Refused(Refusal),
    /// It takes a queue or the remote store: see [`Demand::wait`].
    MustWait,
}

/// Evaluates `$body` with access to a demand's key in memory.
macro_rules! with_key {
    ($demand:expr, |$access:ident| $body:expr) => {
        in_memory!($demand.counter, $demand.key, &$demand.terms.rule, |access| {
            let $access = access.overriding($demand.terms.is_override);
            $body
        })
    };
}

impl<'a> Demand<'a> {
    /// Says what is known to be in the way of [`take`](Self::take), and takes nothing.
    #[inline]
    pub fn check(self) -> Option<Obstacle> {
        let refusal = match self.remote {
            Some(remote) => match Remote::recall(&self.ask(remote)) {
                None if self.terms.can_wait() => return Some(Obstacle::MustWait),
                refusal => refusal,
            },
            None => with_key!(self, |key| key.take(self.permits, Mode::Check)).err(),
        };
        refusal.map(|refusal| self.obstacle(refusal))
    }

    /// Takes the permits, if that needs no waiting.
    #[inline(always)]
    pub fn take(self) -> Result<Grant, Obstacle> {
        if let Some(remote) = self.remote {
            return self.take_shared(remote);
        }
        let outcome = with_key!(self, |key| key.take(self.permits, self.terms.mode()));
        if outcome.is_ok() {
            self.counter.journal.note(self.key);
        }
        outcome.map(Grant::in_memory).map_err(|refusal| self.obstacle(refusal))
    }

    #[inline(never)]
    fn take_shared(self, (remote, limit): (&Remote, &Shared)) -> Result<Grant, Obstacle> {
        match remote.take_ahead(limit, self.key, self.permits, self.terms.pends) {
            Some((taken, lease)) => Ok(Grant { counted: Counted::Remotely(taken), lease }),
            None => Err(self.check().unwrap_or(Obstacle::MustWait)),
        }
    }

    fn obstacle(self, refusal: Refusal) -> Obstacle {
        if self.terms.waits_out(&refusal) { Obstacle::MustWait } else { Obstacle::Refused(refusal) }
    }

    /// Grants the first of `demands`, after up to `max_wait` in its queue, and any after it that
    /// the remote store decides in the same call. A refusal comes with its demand's index.
    pub async fn wait(
        demands: &[Self],
        max_wait: Micros,
        progress: &mut impl Progress,
    ) -> Result<SmallVec<[Grant; 2]>, (usize, Refusal)> {
        let Some(&first) = demands.first() else {
            return Ok(smallvec![]);
        };
        if let Some((remote, _)) = first.remote {
            let mut asks: SmallVec<[_; 2]> =
                demands.iter().map_while(|it| Some(it.ask(it.remote?))).collect();
            let grants =
                remote.take(&mut asks, max_wait, progress).await?.into_iter().map(|grant| match grant {
                    Some((taken, lease)) => Grant { counted: Counted::Remotely(taken), lease },
                    None => Grant { counted: Counted::Nowhere, lease: None },
                });
            return Ok(grants.collect());
        }
        let mut terms = *first.terms;
        terms.queue.max_wait = max_wait;
        let outcome = changing!(first.counter, first.key, &first.terms.rule, |key| key
            .overriding(terms.is_override)
            .wait(&terms, first.permits, || progress.queued())
            .await);
        outcome.map(|granted| smallvec![Grant::in_memory(granted)]).map_err(|refusal| (0, refusal))
    }

    /// Changes what was granted to what was `used`, under the key's rule of the moment, and ends
    /// the lease. It is for the caller to do that only once. `slots` are those of any plan that chose the limit.
    pub fn settle(self, grant: &mut Grant, used: u64, slots: &'a [Arc<Counter>]) {
        let (rule, used) = (&self.terms.rule, used.min(Rule::MAX_COUNT));
        match (&grant.counted, self.remote) {
            _ if !rule.is_timed() => {}
            (Counted::InMemory(receipt), _) if used != self.permits => {
                let settlement = Settlement {
                    key: self.key,
                    receipt: *receipt,
                    taken: self.permits,
                    used,
                    was_pending: self.terms.pends,
                };
                settle_in_memory(self.counter, slots, rule, settlement);
            }
            (Counted::Remotely(taken), Some((remote, _))) => remote.settle(taken, used),
            _ => {}
        }
        grant.lease = None;
    }

    /// Counts the permits now, whether or not they fit.
    pub fn charge(self) {
        if let Some((remote, limit)) = self.remote {
            remote.charge(limit, self.key, self.permits);
        } else {
            changing!(self.counter, self.key, &self.terms.rule, |key| key.charge(self.permits));
        }
    }

    /// What the key's next request will find, if the grant was counted. It makes no call.
    #[inline]
    pub fn next_quota(self, grant: &Grant) -> Option<Quota> {
        match &grant.counted {
            Counted::InMemory(_) => {
                Some(self.counter.settings.clock.dated(with_key!(self, |key| key.next_quota())))
            }
            Counted::Remotely(taken) if taken.was_enforced => {
                let mut ask = Ask { permits: 1, ..self.ask_about(self.remote?, taken.entry.view.clone()) };
                ask.follow_reloads();
                Some(ask.outlook().next_quota())
            }
            _ => None,
        }
    }

    /// The outlook for these permits. If they `were_granted` before, the key's plan may have changed since.
    pub async fn outlook(self, were_granted: bool, freshness: Freshness) -> Result<Outlook, Refusal> {
        if let Some(remote) = self.remote {
            remote.0.outlook(&self.ask(remote), freshness).await
        } else {
            let outlook = with_key!(self, |key| key.keeping_rule(were_granted).outlook(self.permits));
            Ok(Outlook { quota: self.counter.settings.clock.dated(outlook.quota), ..outlook })
        }
    }

    /// Gives the key its full allowance back.
    pub async fn reset(self) -> Result<(), Refusal> {
        if let Some(remote) = self.remote {
            remote.0.reset(&self.ask(remote)).await?;
        }
        self.counter.reset(self.key, &self.terms.rule);
        Ok(())
    }

    #[inline(never)]
    fn ask(self, (remote, limit): (&Remote, &Shared)) -> Ask<'a> {
        self.ask_about((remote, limit), remote.link().view(limit, self.key, remote.link().clock.now()))
    }

    fn ask_about(self, (remote, limit): (&Remote, &Shared), view: Arc<View>) -> Ask<'a> {
        let Self { terms, counter, permits, .. } = self;
        Ask {
            view,
            limit: limit.clone(),
            declared: &counter.shared,
            terms,
            permits,
            clock: remote.link().clock,
        }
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
