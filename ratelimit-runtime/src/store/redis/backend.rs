//! The requests' end of the way to the worker.

use std::{
    fmt::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{mpsc::UnboundedSender, oneshot},
    time::timeout,
};

use super::job::{Action, FORMAT, Job, JobEntry, Mail};
use crate::{
    algorithm::Rule,
    store::remote::{Backend, Entry, Operation, Outage, ReplyFuture},
};

pub(super) struct RedisBackend {
    /// Requests in flight bound what is in it.
    pub worker: UnboundedSender<Mail>,
    /// The breaker. While it is `false`, no request waits for Redis.
    pub available: Arc<AtomicBool>,
    /// The worker keeps the deadline. This is for when its runtime does not run it.
    pub backstop: Duration,
    pub prefix: String,
    pub is_cluster: bool,
    pub leases_issued: AtomicUsize,
}

impl RedisBackend {
    fn entry(
        &self,
        Entry { counter, key, .. }: &Entry<'_>,
        suffix: &str,
        rule: Rule,
        permits: u64,
    ) -> JobEntry {
        let mut name = String::with_capacity(self.prefix.len() + counter.len() + 48);
        name.extend([&self.prefix, ":", FORMAT, ":", counter, suffix]);
        let _ = write!(name, ":{{{:032x}}}", u128::from(key.high) << 64 | u128::from(key.low));
        let lease = if rule.is_timed() { 0 } else { self.leases_issued.fetch_add(1, Relaxed) };
        JobEntry { key: name, rule, permits, lease }
    }
}

impl Backend for RedisBackend {
    fn is_atomic_across_keys(&self) -> bool {
        !self.is_cluster
    }

    fn start(&self, operation: Operation, entries: &[Entry<'_>]) -> ReplyFuture {
        if !self.available.load(Relaxed) {
            return Box::pin(async { Err(Outage) });
        }
        let usages = entries.iter().map(|entry| self.entry(entry, "", entry.terms.rule, entry.permits));
        let pending =
            entries.iter().filter(|entry| entry.terms.pends && !matches!(operation, Operation::Settle(..)));
        let in_flight =
            pending.map(|entry| self.entry(entry, ":pending", Rule::concurrency(Rule::MAX_COUNT), 1));
        let (reply, answer) = oneshot::channel();
        // If the worker is gone the job is dropped, which answers too.
        let _ = self.worker.send(Mail::Job(Job {
            action: Action::Asked(operation),
            entries: usages.chain(in_flight).collect(),
            reply: Some(reply),
        }));
        let backstop = self.backstop;
        Box::pin(async move { timeout(backstop, answer).await.ok().and_then(Result::ok).ok_or(Outage) })
    }
}
