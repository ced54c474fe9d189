//! The way between requests and the task that talks to the backend.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc::{SyncSender, sync_channel},
    },
    time::{Duration, SystemTime},
};

use smallvec::{SmallVec, smallvec};
use tokio::sync::{
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    oneshot,
};

use super::{
    action::{Action, Item},
    changes::{LateJob, Serial},
    exchange::Exchange,
    lineup::Shared,
    view::{LocalGrant, Name, View},
    views::Views,
};
use crate::{
    algorithm::{Micros, Receipt, micros},
    store::{Clock, decision::Partition},
};

/// How long the end of a limiter waits for its last changes to arrive.
const CLOSING_TIME: Duration = Duration::from_secs(1);

pub(crate) struct Link {
    pub views: Views,
    pub exchange: Exchange,
    /// While this is `false`, no request waits for the backend.
    pub is_available: AtomicBool,
    /// Whether entries with different keys can be in one job.
    pub is_atomic_across_keys: AtomicBool,
    /// The backend keeps real time, whichever clock the limiter has.
    pub clock: Clock,
    /// From our time to the backend's, as last heard.
    pub skew: AtomicU64,
    leases_issued: AtomicUsize,
    /// Requests in flight bound what is in it.
    outbox: UnboundedSender<Mail>,
}

pub(crate) enum Mail {
    Job(Job),
    Changed(Arc<View>),
    /// Too many to send at once.
    AllChanged(Vec<Arc<View>>),
    /// Nothing more will come. Dropping this lets the process end.
    Close(SyncSender<()>),
}

pub(crate) struct Job {
    pub action: Action,
    pub entries: SmallVec<[Entry; 1]>,
    /// Unless it is a question, or a renewal.
    change: Option<Serial>,
    /// Once its caller has gone on without it.
    late: Option<LateJob>,
    /// Dropped unanswered if the job never gets to the backend.
    pub caller: Option<oneshot::Sender<Answer>>,
}

/// One key's part in a job.
#[derive(Clone)]
pub(crate) struct Entry {
    pub view: Arc<View>,
    pub item: Item,
}

/// What the backend made of a job.
pub(crate) struct Outcome {
    /// For permits ahead, whether the key is far enough from its limit to have any.
    pub is_spent: bool,
    /// By the backend's clock.
    pub at: Micros,
    /// For each entry, the permits that were then in use, or set aside for this process.
    pub used: SmallVec<[u64; 2]>,
}

pub(crate) enum Answer {
    Spent(Uncollected),
    /// With the first entry that did not fit.
    Unspent(usize),
    /// The job was sent, and its outcome is not known yet.
    Late(LateJob),
}

impl Answer {
    pub(super) fn is_in_time(&self) -> bool {
        !matches!(self, Self::Late(_))
    }
}

/// Permits that go back unless they are collected.
pub(crate) struct Uncollected {
    link: Arc<Link>,
    pub grants: SmallVec<[(Entry, Receipt); 1]>,
}

/// Keeps the backend's task going. The limiter has one, and so has each lease.
pub(super) struct Session(pub Arc<Link>);

impl Link {
    pub fn new(is_available: bool, exchange: Exchange) -> (Arc<Self>, UnboundedReceiver<Mail>) {
        let ((outbox, inbox), clock) = (unbounded_channel(), Clock::steady());
        let unix_time = micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let link = Self {
            views: Views::new(),
            exchange,
            is_available: is_available.into(),
            is_atomic_across_keys: false.into(),
            clock,
            skew: unix_time.saturating_sub(clock.now()).into(),
            leases_issued: 0.into(),
            outbox,
        };
        (Arc::new(link), inbox)
    }

    pub fn view(&self, limit: &Shared, key: Partition, now: Micros) -> Arc<View> {
        self.views.find_or_add(Name::new(limit, key), now, self.skew.load(Relaxed))
    }

    pub(super) fn new_lease(&self) -> usize {
        self.leases_issued.fetch_add(1, Relaxed)
    }

    /// `None` if the backend cannot be used. The job runs after all that were sent before it.
    pub(super) async fn ask(&self, action: Action, entries: SmallVec<[Entry; 1]>) -> Option<Answer> {
        let (caller, answer) = self.is_available.load(Relaxed).then(oneshot::channel)?;
        self.outbox
            .send(Mail::Job(Job { action, entries, change: None, late: None, caller: Some(caller) }))
            .ok()?;
        answer.await.ok()
    }

    pub(super) fn tell_changed(&self, view: Arc<View>) {
        // After an outage the backend looks for them all.
        if self.is_available.load(Relaxed) {
            let _ = self.outbox.send(Mail::Changed(view));
        }
    }

    pub(super) fn tell_all_changed(&self, views: Vec<Arc<View>>) {
        if !views.is_empty() {
            let _ = self.outbox.send(Mail::AllChanged(views));
        }
    }

    pub(super) fn settle(&self, entry: &Entry, receipt: Receipt, local: Option<&LocalGrant>, used: u64) {
        if entry.item.limit.rule().is_timed() && used != entry.item.permits {
            let item = Item { lease: None, ..entry.item.clone() };
            if entry.view.settle(item, receipt, local, used, self.clock.now()) {
                self.tell_changed(entry.view.clone());
            }
        }
    }

    pub(super) fn release(&self, Entry { view, item }: &Entry) {
        if item.lease.is_some() && view.release(item.clone()) {
            self.tell_changed(view.clone());
        }
    }

    /// Adds a job for each of a view's changes that has not been sent.
    pub fn collect_changes(&self, view: &Arc<View>, jobs: &mut Vec<Job>) {
        view.send_changes(self.clock.now(), |serial, action, item| {
            jobs.push(Job { change: serial, ..Job::unattended(action, Entry { view: view.clone(), item }) });
        });
    }
}

impl Job {
    pub fn unattended(action: Action, entry: Entry) -> Self {
        Self { action, entries: smallvec![entry], change: None, late: None, caller: None }
    }

    /// Has the caller go on without an answer.
    pub fn dismiss_caller(&mut self) {
        if let Some(caller) = self.caller.take() {
            let late = self.late.insert(LateJob::default());
            self.entries.iter().for_each(|entry| entry.view.expect_late(late.clone(), &entry.item));
            let _ = caller.send(Answer::Late(late.clone()));
        }
    }

    /// Tells the views that the backend is done with this job. With no outcome, it never will be.
    pub fn confirm(&mut self, link: &Link, outcome: Option<&Outcome>) {
        let is_spent = outcome.is_some_and(|outcome| outcome.is_spent);
        if let Some((late, outcome)) = self.late.as_ref().zip(outcome).filter(|_| is_spent) {
            late.note_spent(outcome.at);
        }
        for Entry { view, item } in &mut self.entries {
            let is_more_to_send = if let Action::TakeAhead(_) = self.action {
                let held = outcome.and_then(|outcome| Some((*outcome.used.first()?, outcome.at)));
                view.renewed(&item.limit, held, is_spent, link.clock.now())
            } else if self.late.as_ref().is_some_and(|late| view.resolve_late(late, item, is_spent)) {
                // The request has these permits, so there is nothing to give back.
                (item.permits, item.lease) = (0, None);
                true
            } else {
                (self.change.is_some() || is_spent && item.lease.is_some())
                    && view.confirm(self.action, self.change)
            };
            if is_more_to_send {
                link.tell_changed(view.clone());
            }
        }
    }

    pub fn answer(self, link: &Arc<Link>, Outcome { is_spent, at, used }: Outcome) {
        if !matches!(self.action, Action::Read | Action::Spend | Action::Reset) {
            return;
        }
        let mut entries = self.entries.into_iter().zip(used);
        let answer = if is_spent {
            let grants = entries.map(|(entry, used)| {
                let rule = *entry.item.limit.rule();
                (entry, Receipt { at, used, pace: rule.pace, algorithm: rule.algorithm })
            });
            Answer::Spent(Uncollected { link: link.clone(), grants: grants.collect() })
        } else {
            let is_over = |(Entry { item, .. }, used): (Entry, u64)| {
                item.permits > item.limit.rule().capacity.saturating_sub(used)
            };
            Answer::Unspent(entries.position(is_over).unwrap_or(0))
        };
        self.caller.map(|caller| caller.send(answer));
    }
}

impl Drop for Uncollected {
    fn drop(&mut self) {
        for (entry, receipt) in &self.grants {
            self.link.settle(entry, *receipt, None, 0);
            self.link.release(entry);
        }
    }
}

impl Drop for Session {
    /// Waits, since the process may be about to end. The backend's task has a thread of its own.
    fn drop(&mut self) {
        let (closing, closed) = sync_channel(0);
        if self.0.outbox.send(Mail::Close(closing)).is_ok() {
            let _ = closed.recv_timeout(CLOSING_TIME);
        }
    }
}
