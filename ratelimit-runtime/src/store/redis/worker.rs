//! The one task that talks to Redis for a store. It batches jobs, keeps their deadline, and sends
//! a call again until its outcome is known.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::SyncSender},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use redis::{RedisResult, Value};
use tokio::{
    sync::mpsc::UnboundedReceiver,
    time::{Instant, Interval, MissedTickBehavior, interval_at, sleep_until},
};

use super::{
    call::{Call, batches, slot},
    commands::Commands,
    error::Failure,
    holdings::Holdings,
    keys::KeyNames,
    receipts::SpentReceipts,
    supervisor::{DEADLINES_TO_OUTAGE, Supervisor},
    wire::{self, Envelope},
};
use crate::{
    algorithm::micros,
    store::{
        decision::Partition,
        remote::{Job, Link, Mail, Timing, View},
    },
    warning,
};

/// More than one, so that this process and the server work at the same time.
const CALLS_IN_FLIGHT: usize = 2;
/// How long jobs gather while that many calls are out. A slow server builds no backlog here.
const LONGEST_GATHERING: Duration = Duration::from_millis(1);
/// Time is kept in ticks, so that if this process is the one that stalls, it still reads what has come.
const TICKS_PER_DEADLINE: u32 = 8;
const DEADLINE: u64 = TICKS_PER_DEADLINE as u64;
const OUTAGE: u64 = DEADLINES_TO_OUTAGE as u64 * DEADLINE;
const CHORES_EVERY: Duration = Duration::from_secs(5);
/// An idle connection is tried after as long as it has been idle, and at least this often.
const LONGEST_QUIET: Duration = Duration::from_secs(240);
const CHECK_AHEAD_EVERY: Duration = Duration::from_millis(100);
const VIEWS_PER_WRITE_BACK: usize = 64;

/// With its call's number, or with none if it is for a chore.
type Answer = (Option<u64>, Result<Value, Failure>);

pub(super) struct Worker {
    link: Arc<Link>,
    supervisor: Supervisor,
    commands: Commands,
    names: KeyNames,
    mark_key: String,
    lease: Duration,
    /// What is not in a call yet, and the tick at which the first of it came.
    backlog: Vec<Mail>,
    backlog_since: u64,
    /// Set once the limiter is gone.
    closing: Option<SyncSender<()>>,
    /// Those whose outcome is not known, by the order in which they were made.
    calls: BTreeMap<u64, Call>,
    calls_made: u64,
    answers: FuturesUnordered<BoxFuture<'static, Answer>>,
    ticks: u64,
    /// The tick since which there has been no connection.
    disconnected_at: u64,
    /// Views whose changes are sent as calls become free, such as those that an outage left behind.
    to_write_back: Vec<Arc<View>>,
    holdings: Holdings,
    is_renewal_due: bool,
    spent_receipts: SpentReceipts,
    /// When a call was last made, and when the connection was last tried.
    busy_at: Instant,
    tried_at: Instant,
    bad_key_logged_at: Option<Instant>,
}

impl Worker {
    pub fn new(
        link: Arc<Link>,
        supervisor: Supervisor,
        commands: Commands,
        names: KeyNames,
        lease: Duration,
    ) -> Self {
        let [mark_key, ..] = names.rulings();
        Self {
            link,
            supervisor,
            commands,
            mark_key,
            names,
            lease,
            backlog: Vec::new(),
            backlog_since: 0,
            closing: None,
            calls: BTreeMap::new(),
            calls_made: 0,
            answers: FuturesUnordered::new(),
            ticks: 0,
            disconnected_at: 0,
            to_write_back: Vec::new(),
            holdings: Holdings::default(),
            is_renewal_due: false,
            spent_receipts: SpentReceipts::default(),
            busy_at: Instant::now(),
            tried_at: Instant::now(),
            bad_key_logged_at: None,
        }
    }

    pub async fn run(mut self, mut inbox: UnboundedReceiver<Mail>, deadline: Duration) {
        let (mut ticker, mut chores) = (ticks(deadline / TICKS_PER_DEADLINE), ticks(CHORES_EVERY));
        let (mut renewal, mut mail) = (ticks(self.lease / 3), Vec::new());
        let mut ahead = ticks(CHECK_AHEAD_EVERY);
        loop {
            if self.closing.is_some() {
                self.check_ahead();
            }
            self.send_backlog();
            let (is_available, is_connected) =
                (self.supervisor.is_available(), self.supervisor.connection.is_some());
            let is_waiting = is_available && !(self.calls.is_empty() && self.backlog.is_empty());
            if self.closing.is_some() && (!is_available || is_connected && !is_waiting && inbox.is_empty()) {
                break;
            }
            let gathers_until = (self.supervisor.spans_slots && self.calls.len() >= CALLS_IN_FLIGHT)
                .then(|| self.busy_at + LONGEST_GATHERING);
            let receive = async {
                if let Some(end) = gathers_until {
                    sleep_until(end).await;
                }
                inbox.recv_many(&mut mail, usize::MAX).await
            };
            tokio::select! {
                biased;
                turn = self.supervisor.turn() => {
                    self.supervisor.follow(turn);
                    self.start_over(is_connected);
                }
                _ = renewal.tick(), if is_connected && self.holdings.has_leases() => self.is_renewal_due = true,
                _ = ahead.tick(), if is_connected && self.holdings.has_ahead() => self.check_ahead(),
                _ = chores.tick() => self.do_chores(),
                _ = ticker.tick(), if is_waiting => self.tick(),
                _ = receive => {
                    if !is_waiting {
                        ticker.reset();
                    }
                    mail.drain(..).for_each(|mail| self.accept(mail));
                }
                Some((call, answer)) = self.answers.next() => self.receive(call, answer),
            }
        }
        self.closing = None;
        self.delete_receipts();
        let _ = tokio::time::timeout(CHORES_EVERY, self.answers.count()).await;
    }

    fn accept(&mut self, mail: Mail) {
        if self.backlog.is_empty() {
            self.backlog_since = self.ticks;
        }
        match mail {
            Mail::Close(closing) => self.closing = Some(closing),
            Mail::AllChanged(views) => self.to_write_back.extend(views),
            Mail::Job(_) if !self.supervisor.is_available() => {}
            // Until there is a connection, changes stay in their views, where they merge.
            Mail::Changed(_) if self.supervisor.connection.is_none() => {}
            mail => self.backlog.push(mail),
        }
    }

    fn send_backlog(&mut self) {
        if self.supervisor.connection.is_none() {
            return;
        }
        let since = if self.backlog.is_empty() { self.ticks } else { self.backlog_since };
        let mut jobs = Vec::with_capacity(self.backlog.len());
        if mem::take(&mut self.is_renewal_due) {
            jobs.extend(self.holdings.lease_renewals());
        }
        for mail in self.backlog.drain(..) {
            match mail {
                Mail::Job(job) => {
                    // A question comes after all that this process did to its keys.
                    job.entries.iter().for_each(|entry| self.link.collect_changes(&entry.view, &mut jobs));
                    jobs.push(job);
                }
                Mail::Changed(view) => self.link.collect_changes(&view, &mut jobs),
                Mail::AllChanged(_) | Mail::Close(_) => {}
            }
        }
        while self.calls.len() < CALLS_IN_FLIGHT
            && jobs.len() < VIEWS_PER_WRITE_BACK
            && let Some(view) = self.to_write_back.pop()
        {
            self.link.collect_changes(&view, &mut jobs);
        }
        for job in &jobs {
            self.holdings.note_sent(job);
        }
        batches(jobs, self.supervisor.spans_slots).for_each(|jobs| self.make_call(jobs, since, true));
    }

    fn make_call(&mut self, jobs: Vec<Job>, since: u64, has_receipt: bool) {
        (self.calls_made, self.busy_at) = (self.calls_made + 1, Instant::now());
        let receipt = has_receipt.then(|| self.names.receipt(self.calls_made, slot(&jobs[0])));
        self.send(self.calls_made, Call::new(jobs, receipt, since));
    }

    fn send(&mut self, number: u64, mut call: Call) {
        (call.sent_at, call.sent) = (self.ticks, self.link.clock.now());
        if let Some(mut connection) = self.supervisor.connection.clone() {
            let envelope = Envelope {
                names: &self.names,
                lease_lifetime: micros(self.lease),
                now: call.sent + self.link.skew.load(Relaxed),
                mark: Some(&*self.mark_key).filter(|_| self.supervisor.spans_slots),
                receipt: None,
                is_resent: false,
            };
            if envelope.mark.is_none() {
                self.link.exchange.refresh(call.sent);
            }
            let request = call.encode(envelope);
            self.expect(Some(number), async move { connection.run(&request).await });
        }
        self.calls.insert(number, call);
    }

    fn expect(
        &mut self,
        call: Option<u64>,
        answer: impl Future<Output = RedisResult<Value>> + Send + 'static,
    ) {
        let mut answer = answer.map(move |answer| (call, answer.map_err(Failure::from))).boxed();
        // Polled here, so that calls go out in order, and before any more replies are handed out.
        let failed_at_once = (&mut answer).now_or_never();
        self.answers.push(failed_at_once.map_or(answer, |it| std::future::ready(it).boxed()));
    }

    fn receive(&mut self, number: Option<u64>, answer: Result<Value, Failure>) {
        let Some((number, mut call)) = number.and_then(|number| self.calls.remove_entry(&number)) else {
            if let Err(failure) = answer
                && !failure.is_slot_moving()
            {
                self.reconnect(&failure, None);
            }
            return;
        };
        match answer
            .and_then(|answer| wire::decode(&call.jobs, self.names.holder, &answer).ok_or(Failure::Garbled))
        {
            Ok(reply) => self.deliver(call, reply),
            // While a slot moves, a call's keys must all exist, or be only one.
            Err(failure) if failure.is_slot_moving() => match call {
                Call { receipt: None, .. } => call.give_up(&self.link),
                Call { is_resent: false, jobs, since, .. } => {
                    for job in jobs {
                        self.make_call(vec![job], since, false);
                    }
                }
                // Only its receipt can tell its outcome, so it is tried again at each tick.
                _ => drop(self.calls.insert(number, Call { request: None, ..call })),
            },
            Err(failure) => {
                let suspect = slot(&call.jobs[0]);
                call.errors += u8::from(failure.is_an_answer());
                self.calls.insert(number, call);
                self.reconnect(&failure, Some(suspect));
            }
        }
    }

    fn deliver(
        &mut self,
        Call { mut jobs, receipt, request, is_resent, sent, .. }: Call,
        reply: wire::Reply,
    ) {
        let timing = Timing { sent, at: reply.now, received: self.link.clock.now() };
        self.link.skew.store(timing.correct(self.link.skew.load(Relaxed)), Relaxed);
        reply.mark.inspect(|mark| self.link.exchange.hear(mark, sent));
        for (job, outcome) in jobs.iter_mut().zip(&reply.outcomes) {
            if outcome.as_ref().is_some_and(|outcome| outcome.is_spent) {
                self.holdings.note_spent(job);
            }
            job.confirm(&self.link, outcome.as_ref());
        }
        for ((key, view), reading) in request.iter().flat_map(|request| request.keys()).zip(reply.readings) {
            match reading {
                Some(reading) => view.hear(reading, timing),
                None => self.log_bad_key(key),
            }
        }
        // That of a call which was resent must stay, in case the first copy is still on its way.
        if let Some(key) = receipt.filter(|_| reply.left_receipt && !is_resent)
            && self.spent_receipts.add(slot(&jobs[0]), key)
        {
            self.delete_receipts();
        }
        for (job, outcome) in jobs.into_iter().zip(reply.outcomes) {
            if let Some(outcome) = outcome {
                job.answer(&self.link, outcome);
            }
        }
    }

    fn log_bad_key(&mut self, key: &str) {
        if self.bad_key_logged_at.is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
            self.bad_key_logged_at = Some(Instant::now());
            warning::error(format_args!(
                "the Redis key {key:?} holds something that is not the limiter's, so each replica counts that client alone. Delete it"
            ));
        }
    }

    fn tick(&mut self) {
        self.ticks += 1;
        let now = self.ticks;
        if self.supervisor.connection.is_none() && now - self.backlog_since > DEADLINE {
            self.backlog.clear();
        }
        self.calls.values_mut().filter(|call| now - call.since > DEADLINE).for_each(Call::dismiss_callers);
        if self.supervisor.connection.is_none() {
            if now - self.disconnected_at > OUTAGE {
                self.supervisor.declare_outage(&Failure::TimedOut);
                self.start_over(false);
            }
        } else if let Some(silent) = self.calls.values().find(|call| now - call.sent_at > OUTAGE) {
            let suspect = slot(&silent.jobs[0]);
            self.supervisor.declare_outage(&Failure::TimedOut);
            self.reconnect(&Failure::TimedOut, Some(suspect));
        } else {
            let unsent =
                self.calls.iter().filter_map(|(number, call)| call.request.is_none().then_some(*number));
            for number in unsent.collect::<Vec<_>>() {
                let Some(call) = self.calls.remove(&number) else { continue };
                self.send(number, call);
            }
        }
    }

    fn reconnect(&mut self, failure: &Failure, suspect: Option<Partition>) {
        self.supervisor.reconnect(failure, suspect);
        self.start_over(true);
    }

    /// Deals with the calls in hand, after the connection or the availability has changed.
    fn start_over(&mut self, was_connected: bool) {
        self.answers.clear();
        self.commands.use_connection(self.supervisor.connection.clone());
        if was_connected {
            self.disconnected_at = self.ticks;
        }
        if !self.supervisor.is_available() {
            self.backlog.clear();
            self.calls.values_mut().for_each(Call::dismiss_callers);
        }
        if self.supervisor.connection.is_some() {
            for (number, mut call) in mem::take(&mut self.calls) {
                if call.can_be_resent() {
                    call.is_resent = true;
                    self.send(number, call);
                } else {
                    call.give_up(&self.link);
                }
            }
            let now = self.link.clock.now();
            self.to_write_back = self.link.views.select(|view| view.has_unsent(now));
            // Leases that lapsed in an outage come back.
            self.is_renewal_due = true;
        }
    }

    fn check_ahead(&mut self) {
        for view in self.holdings.due_ahead(self.link.clock.now(), self.closing.is_some()) {
            self.accept(Mail::Changed(view));
        }
    }

    fn do_chores(&mut self) {
        self.link.views.sweep(self.link.clock.now());
        self.delete_receipts();
        let quiet = self.tried_at.saturating_duration_since(self.busy_at).clamp(CHORES_EVERY, LONGEST_QUIET);
        if let Some(mut connection) = self.supervisor.connection.clone()
            && self.busy_at.max(self.tried_at).elapsed() >= quiet
        {
            self.tried_at = Instant::now();
            let names = self.names.clone();
            let probe = async move { connection.probe(&names, Partition::from(0), CHORES_EVERY).await };
            self.answers.push(probe.map(|outcome| (None, outcome.map(|_| Value::Nil))).boxed());
        }
    }

    fn delete_receipts(&mut self) {
        let Some(connection) = self.supervisor.connection.clone() else { return };
        for command in self.spent_receipts.take_deletes(self.supervisor.spans_slots) {
            let mut connection = connection.clone();
            self.expect(None, async move { connection.send(&command).await });
        }
    }
}

fn ticks(period: Duration) -> Interval {
    let mut ticks = interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}
