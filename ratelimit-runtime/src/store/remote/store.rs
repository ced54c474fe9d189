use std::{slice, sync::Arc};

use smallvec::SmallVec;

use super::{
    backend::{Backend, Entry, Operation, Outage},
    queues::{Place, Queues},
    readings::{Reading, Readings},
};
use crate::{
    algorithm::{Meter, Micros, Quota},
    store::{
        Clock,
        decision::{Lease, Outlook, Reason, Refusal},
        forecast::Standing,
        queue::{self, Ending, QueueRule},
    },
};

/// How often the first waiter asks again, since the end of another process's lease sends no word...
const LEASE_RETRY: Micros = 20_000;
/// ...and nor does a refund or a reset.
const TIMED_RETRY: Micros = 100_000;

/// What a replica does with requests while it cannot use Redis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnOutage {
    /// Enforces the same limits on counters of its own.
    #[default]
    LimitLocally,
    /// Lets every request through.
    Allow,
    /// Answers 503.
    Refuse,
}

/// Whether a reply from a moment ago will do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Freshness {
    Recent,
    Current,
}

pub(crate) struct Remote {
    backend: Box<dyn Backend>,
    pub on_outage: OnOutage,
    readings: Readings,
    queues: Queues,
    /// The backend keeps real time, whichever clock the limiter has.
    clock: Clock,
}

/// For each entry in turn, its reading and any lease.
type Answers = SmallVec<[(Arc<Reading>, Option<Lease>); 2]>;
/// Grants for the first few entries, or one entry's index and its refusal.
type Decision = Result<Answers, (usize, Refusal)>;

impl Remote {
    pub fn new(backend: impl Backend + 'static, on_outage: OnOutage) -> Self {
        let (readings, queues, clock) = (Readings::new(), Queues::default(), Clock::default());
        Self { backend: Box::new(backend), on_outage, readings, queues, clock }
    }

    pub fn now(&self) -> Micros {
        self.clock.now()
    }

    /// The answers, and whether the entries were spent.
    async fn run(&self, operation: Operation, entries: &[Entry<'_>]) -> Result<(Answers, bool), Outage> {
        let entries: SmallVec<[_; 2]> = entries.iter().map(Entry::current).collect();
        let mut reply = self.backend.start(operation, &entries).await?;
        let mut in_flight: SmallVec<[_; 1]> = reply.reports.drain(entries.len()..).rev().collect();
        let received = self.now();
        let answers = entries.iter().zip(reply.reports).map(|(entry, report)| {
            let Entry { counter, key, terms, .. } = *entry;
            let (pending_requests, lease) = match terms.pends.then(|| in_flight.pop()).flatten() {
                Some(pending) => (pending.usage.used(&terms.rule, reply.now), pending.lease),
                None => (0, report.lease),
            };
            let (counter, rule, usage) = (counter.clone(), terms.rule, report.usage);
            let reading =
                Arc::new(Reading { counter, key, rule, usage, pending_requests, at: reply.now, received });
            self.readings.set(entry, Some(reading.clone()));
            (reading, lease)
        });
        Ok((answers.collect(), reply.spent))
    }

    async fn read(&self, entry: &Entry<'_>) -> Result<Arc<Reading>, Outage> {
        Ok(self.run(Operation::Read, slice::from_ref(entry)).await?.0.pop().ok_or(Outage)?.0)
    }

    /// The refusal that a recent reply already amounts to.
    pub fn recall(&self, entry: &Entry<'_>) -> Option<Refusal> {
        self.outlook_from(entry, &*self.readings.recall(entry, self.now())?, entry.permits).refusal
    }

    /// Spends the first entry, waiting until `deadline` if it can, and as many of the others as go
    /// in the same call.
    pub async fn take(
        &self,
        entries: &[Entry<'_>],
        deadline: Micros,
        mut on_queued: impl FnMut(),
    ) -> Result<Decision, Outage> {
        let Some((first, others)) = entries.split_first() else { return Ok(Ok(Answers::new())) };
        let has_waiters = |entry: &Entry<'_>| self.queues.visit(entry, |queue| queue.blocks_newcomers());
        let goes_along = |other: &&Entry<'_>| {
            (other.key == first.key || self.backend.is_atomic_across_keys()) && !has_waiters(other)
        };
        let mut call = &entries[..=others.iter().take_while(goes_along).count()];
        loop {
            let (index, reading) = if has_waiters(first) {
                (0, self.read(first).await?)
            } else {
                let (answers, spent) = self.run(Operation::Spend, call).await?;
                if spent {
                    return Ok(Ok(answers));
                }
                let mut readings = answers.into_iter().map(|(reading, _)| reading).enumerate();
                // If the backend refused what fits, its answers cannot be relied on.
                readings
                    .find(|(index, it)| !it.usage.fits(&it.rule, it.at, call[*index].permits))
                    .ok_or(Outage)?
            };
            let entry = &entries[index];
            let Some(refusal) = self.outlook_from(entry, &reading, entry.permits).refusal else { continue };
            if !entry.terms.waits_out(&refusal) {
                return Ok(Err((index, refusal)));
            } else if index > 0 {
                // Those before it are taken first, as in memory.
                call = &call[..index];
            } else if deadline <= self.now() {
                return Ok(Err((0, refusal)));
            } else if let Some(decision) = self.wait(first, reading, deadline, &mut on_queued).await? {
                return Ok(decision);
            }
        }
    }

    /// Waits in this process's queue. `None` for a request that must ask again.
    async fn wait(
        &self,
        entry: &Entry<'_>,
        mut reading: Arc<Reading>,
        deadline: Micros,
        on_queued: impl FnOnce(),
    ) -> Result<Option<Decision>, Outage> {
        let Entry { terms, permits, .. } = *entry;
        let rule = QueueRule { max_wait: deadline.saturating_sub(self.now()), ..terms.queue };
        let joined = self.with_queue(entry, &reading, |key, queue| {
            // Other processes spend from this key too.
            queue.note_surprise();
            (!queue::admits(key, Some(queue), permits)).then(|| queue.join(&rule, key, permits, terms.pends))
        });
        let place = match joined {
            Some(Ok(ticket)) => Place { queues: &self.queues, entry, ticket, deadline },
            other => return Ok(other.and_then(Result::err).map(|refusal| Err((0, refusal)))),
        };
        on_queued();
        loop {
            let retry = if reading.pending_requests > 0 { LEASE_RETRY } else { TIMED_RETRY };
            let due_in = reading.project(self.now(), |key| key.wait(permits));
            match place.turn(self.clock, due_in.map_or(LEASE_RETRY, |due_in| due_in.min(retry))).await {
                Ok(()) => {}
                Err(Ending::Refused(reason)) => {
                    drop(place);
                    return Ok(Some(Err((0, self.refusal(entry, reason).await?))));
                }
                Err(_) => return Ok(None),
            }
            let (mut answers, spent) = self.run(Operation::Spend, slice::from_ref(entry)).await?;
            if spent {
                return Ok(Some(Ok(answers)));
            }
            reading = answers.pop().ok_or(Outage)?.0;
            self.with_queue(entry, &reading, |key, queue| queue.dismiss_provisional(key));
        }
    }

    async fn refusal(&self, entry: &Entry<'_>, reason: Reason) -> Result<Refusal, Outage> {
        let reading = self.read(entry).await?;
        Ok(self.with_queue(entry, &reading, |key, queue| {
            queue::refusal(key, Some(queue), entry.permits, reason)
        }))
    }

    fn with_queue<R>(
        &self,
        entry: &Entry<'_>,
        reading: &Reading,
        visit: impl FnOnce(Standing<'_>, &mut queue::Queue) -> R,
    ) -> R {
        reading.project(self.now(), |key| self.queues.visit(entry, |queue| visit(key, queue)))
    }

    /// Settles the grant that `reading` came with, and returns the reading as that leaves it.
    pub fn settle(&self, entry: &Entry<'_>, reading: &Reading, used: u64) -> Arc<Reading> {
        let receipt = reading.usage.receipt(&reading.rule, reading.at);
        if used != entry.permits {
            self.readings.set(entry, None);
            drop(self.backend.start(Operation::Settle(receipt, used), slice::from_ref(entry)));
        }
        let mut settled = reading.clone();
        settled.usage.settle(&reading.rule, reading.at, receipt, entry.permits, used);
        settled.pending_requests = settled.pending_requests.saturating_sub(1);
        Arc::new(settled)
    }

    /// What the next request will find, as far as this process has heard since a grant's `reading`.
    pub fn next_quota(&self, entry: &Entry<'_>, reading: &Reading) -> Quota {
        // A later reading may not know of this request's refund.
        let later = self.readings.latest(entry).filter(|it| it.at >= reading.at && !entry.terms.pends);
        self.outlook_from(entry, later.as_deref().unwrap_or(reading), 1).next_quota()
    }

    fn outlook_from(&self, entry: &Entry<'_>, reading: &Reading, permits: u64) -> Outlook {
        self.with_queue(entry, reading, |key, queue| queue::outlook(key, Some(queue), permits))
    }

    pub async fn outlook(&self, entry: &Entry<'_>, freshness: Freshness) -> Result<Outlook, Outage> {
        let reading = match self.readings.recall(entry, self.now()) {
            Some(reading) if freshness == Freshness::Recent => reading,
            _ => self.read(entry).await?,
        };
        Ok(self.outlook_from(entry, &reading, entry.permits))
    }

    pub async fn reset(&self, entry: &Entry<'_>) -> Result<(), Outage> {
        self.run(Operation::Reset, slice::from_ref(entry)).await.map(drop)
    }
}
