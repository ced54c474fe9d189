//! The one task that talks to Redis: it batches jobs, renews leases, and works the breaker.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use ahash::HashMap;
use futures_util::{StreamExt, future::maybe_done, poll, stream::FuturesUnordered};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, WeakUnboundedSender},
    task::yield_now,
    time::{Instant, Interval, MissedTickBehavior, interval_at, sleep, sleep_until, timeout},
};

use super::{
    connection::{Connection, Deployment},
    error::Failure,
    job::{Action, Job, JobEntry, Mail},
    wire::LeaseTerms,
};
use crate::{
    algorithm::Meter,
    store::{
        decision::{Lease, Lender},
        remote::{Operation, Reply},
    },
    warning,
};

/// Keeps a call to about a third of a millisecond of the server's time.
const JOBS_PER_CALL: usize = 128;
/// More than one, so that this process and the server work at the same time.
const CALLS_IN_FLIGHT: usize = 2;
/// How long jobs gather while that many calls are out. A slow server builds no backlog here.
const LONGEST_GATHERING: Duration = Duration::from_millis(1);
const HEARTBEAT: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Worker {
    pub inbox: UnboundedReceiver<Mail>,
    /// Weak, so that the worker ends with the limiter and its last lease.
    pub address: WeakUnboundedSender<Mail>,
    pub available: Arc<AtomicBool>,
    pub on_change: Box<dyn Fn(bool) + Send>,
    pub deployment: Deployment,
    pub prefix: String,
    pub deadline: Duration,
    pub lease_terms: LeaseTerms,
    pub leases: HashMap<usize, JobEntry>,
    /// The hash tag of the last call that failed, so that a probe goes to the same node.
    pub suspect: String,
}

/// The limiter is gone.
struct Closed;

impl Worker {
    pub async fn run(mut self, mut connection: Result<Connection, Arc<Failure>>) {
        loop {
            let since = Instant::now();
            let failure = match connection {
                Ok(connection) => match self.serve(connection).await {
                    Ok(failure) => Arc::new(failure),
                    Err(Closed) => return,
                },
                Err(failure) => failure,
            };
            self.set_available(false);
            warning::warn(format_args!(
                "Redis is unavailable: limits are not shared until it is back: {failure}"
            ));
            // A connection that had been sound gets its first retry at once.
            let pause = RECONNECT_PAUSE.saturating_sub(since.elapsed());
            let Ok(restored) = self.recover(pause).await else { return };
            connection = Ok(restored);
            self.set_available(true);
            tracing::info!(target: "ratelimit", "Redis is available: limits are shared");
        }
    }

    fn set_available(&self, available: bool) {
        if self.available.swap(available, Relaxed) != available {
            (self.on_change)(available);
        }
    }

    /// Sends jobs until a call fails.
    async fn serve(&mut self, connection: Connection) -> Result<Failure, Closed> {
        let is_cluster = self.deployment.is_cluster();
        let mut heartbeat = ticks(HEARTBEAT);
        let mut renewal = ticks(Duration::from_micros(self.lease_terms.lifetime / 3));
        let (mut calls, mut messages) = (FuturesUnordered::new(), Vec::new());
        let (mut last_received, mut is_open) = (Instant::now(), true);
        // Leases that lapsed in an outage come back first.
        let mut jobs: Vec<_> = self.renewals().collect();
        loop {
            for batch in batches(&mut jobs, is_cluster) {
                // Polled here, so that it is sent before any more replies are handed out.
                let mut sent =
                    Box::pin(maybe_done(call(connection.clone(), batch, self.lease_terms, self.deadline)));
                let _ = poll!(&mut sent);
                calls.push(async move {
                    sent.as_mut().await;
                    sent.as_mut().take_output()
                });
            }
            if !is_open && calls.is_empty() {
                return Err(Closed);
            }
            let is_busy = !is_cluster && calls.len() >= CALLS_IN_FLIGHT;
            let receive = async {
                if is_busy {
                    sleep_until(last_received + LONGEST_GATHERING).await;
                }
                self.inbox.recv_many(&mut messages, usize::MAX).await
            };
            tokio::select! {
                biased;
                _ = renewal.tick(), if !self.leases.is_empty() => jobs.extend(self.renewals()),
                received = receive, if is_open => {
                    (last_received, is_open) = (Instant::now(), received > 0);
                    jobs.extend(messages.drain(..).filter_map(|message| self.accept(message)));
                }
                Some(Some((batch, outcome))) = calls.next() => match outcome {
                    Ok(replies) => {
                        batch.into_iter().zip(replies).for_each(|(job, reply)| self.deliver(job, reply, &mut jobs));
                        // What these callers ask next can reach the server while others get their replies.
                        if !calls.is_empty() {
                            yield_now().await;
                        }
                    }
                    Err(failure) if failure.is_isolated() => {}
                    Err(failure) => {
                        // Before any caller hears of it, so that its next request does not wait.
                        self.set_available(false);
                        batch[0].tag().clone_into(&mut self.suspect);
                        return Ok(failure);
                    }
                },
                _ = heartbeat.tick() => jobs.push(Job::probe(&self.prefix, &self.suspect)),
            }
        }
    }

    fn renewals(&self) -> impl Iterator<Item = Job> {
        self.leases.values().map(|lease| Job::unattended(Action::Renew, lease.clone()))
    }

    fn accept(&mut self, message: Mail) -> Option<Job> {
        match message {
            Mail::Job(job) => Some(job),
            Mail::Release(lease) => Some(Job::unattended(Action::Release, self.leases.remove(&lease)?)),
        }
    }

    /// Hands a reply to its caller, or adds the jobs that undo a grant which nobody wants.
    fn deliver(&mut self, job: Job, mut reply: Reply, undo: &mut Vec<Job>) {
        let Job { entries, reply: Some(caller), .. } = job else { return };
        let leased =
            entries.iter().zip(&mut reply.reports).filter(|(entry, _)| reply.spent && !entry.rule.is_timed());
        for (entry, report) in leased {
            if let Some(worker) = self.address.upgrade() {
                self.leases.insert(entry.lease, entry.clone());
                report.lease =
                    Some(Lease { lender: Arc::new(Releaser(worker)), id: entry.lease, permits: 1 });
            }
        }
        if let Err(Reply { spent: true, now, reports }) = caller.send(reply) {
            let timed = entries.into_iter().zip(&reports).filter(|(entry, _)| entry.rule.is_timed());
            undo.extend(timed.map(|(entry, report)| {
                let refund = Operation::Settle(report.usage.receipt(&entry.rule, now), 0);
                Job::unattended(Action::Asked(refund), entry)
            }));
        }
    }

    /// Turns jobs away until a new connection has taken a write.
    async fn recover(&mut self, first_pause: Duration) -> Result<Connection, Closed> {
        let (deployment, terms, deadline) = (self.deployment.clone(), self.lease_terms, self.deadline);
        let (prefix, suspect) = (self.prefix.clone(), self.suspect.clone());
        let mut reconnect = pin!(async {
            sleep(first_pause).await;
            let mut logged = None;
            loop {
                let attempt = async {
                    let connection = deployment.connect().await?;
                    call(connection.clone(), vec![Job::probe(&prefix, &suspect)], terms, deadline).await.1?;
                    Ok::<_, Failure>(connection)
                };
                match attempt.await.map_err(|failure| failure.mistake()) {
                    Ok(connection) => return connection,
                    Err(Some(mistake)) if logged.as_ref() != Some(&mistake) => {
                        warning::error(format_args!("Redis answers, and cannot be used: {mistake}"));
                        logged = Some(mistake);
                    }
                    Err(_) => {}
                }
                sleep(RECONNECT_PAUSE).await;
            }
        });
        loop {
            tokio::select! {
                biased;
                message = self.inbox.recv() => drop(self.accept(message.ok_or(Closed)?)),
                connection = &mut reconnect => return Ok(connection),
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.address.strong_count() > 0 {
            self.set_available(false);
            tracing::info!(target: "ratelimit", "the runtime that connected to Redis has shut down: limits are no longer shared");
        }
    }
}

fn ticks(period: Duration) -> Interval {
    let mut ticks = interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// Empties `jobs` into calls. On a cluster a call's keys must share a slot.
fn batches(jobs: &mut Vec<Job>, is_cluster: bool) -> impl Iterator<Item = Vec<Job>> {
    if is_cluster {
        jobs.sort_by(|one, other| one.tag().cmp(other.tag()));
    }
    let mut waiting = jobs.drain(..);
    std::iter::from_fn(move || {
        let first = waiting.as_slice().first()?;
        let alike = waiting.as_slice().iter().take(JOBS_PER_CALL);
        let size = alike.take_while(|job| !is_cluster || job.tag() == first.tag()).count();
        Some(waiting.by_ref().take(size).collect())
    })
}

async fn call(
    mut connection: Connection,
    jobs: Vec<Job>,
    leases: LeaseTerms,
    deadline: Duration,
) -> (Vec<Job>, Result<Vec<Reply>, Failure>) {
    let outcome = async {
        let mut answer = pin!(connection.run(&jobs, leases));
        // In parts, so that if this process is the one that stalls, it still reads what has come.
        for _ in 0..4 {
            if let Ok(outcome) = timeout(deadline / 4, &mut answer).await {
                return outcome;
            }
        }
        Err(Failure::TimedOut)
    };
    let outcome = outcome.await;
    (jobs, outcome)
}

struct Releaser(UnboundedSender<Mail>);

impl Lender for Releaser {
    fn release(&self, id: usize, _permits: u64) {
        let _ = self.0.send(Mail::Release(id));
    }
}
