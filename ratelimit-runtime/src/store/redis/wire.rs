//! What goes to the script and comes back. Numbers are little-endian doubles, unless a type is given.
//!
//! | Part | Fields |
//! |---|---|
//! | Keys | records and sets of leases; the call's receipt; the rulings' mark; the `v1` counters of records that may be new |
//! | Input | how many of the first sort (`u16`), whether there is a receipt, whether a mark and whether the call is resent (`u8` each), a lease's lifetime; then each job |
//! | Job | action (`u8`), entries (`u8`); a date to charge, a receipt, the permits used and a date to settle, or what is held ahead, its expiry and what is kept; then each entry |
//! | Entry | its record, its leases and its first `v1` counter (`u16` each, from 1, or 0), how many of those and its place in the lineup (`u8` each), permits, a lease (16 bytes), and the lineup: its length (`u16`), and a rank (`u8`) and a rule for each limit, with four boundaries of periods after a calendar's |
//! | Reply | outcomes; the time; whether a receipt was written; the mark, if it was asked for; for each key of the first sort a record, a number of leases, or nil if it holds something else |
//! | Outcomes | the time; then for each job 0, 1 if it spent or 2 if a key held something else (`u8`), and for each entry the permits in use |
//!
//! The manual has the formats of a rule and a record.

use std::{ops::Range, sync::Arc};

use ahash::{HashMap, RandomState};
use redis::{Cmd, Value};

use super::keys::KeyNames;
use crate::{
    algorithm::{
        Algorithm, CalendarWindow, CounterId, FixedWindow, Handover, Meter, Micros, Rule, SlidingWindow,
        Stamp, TokenBucket, Usage,
    },
    store::remote::{Action, Entry, Job, Lineup, Outcome, Reading, Record, Tally, View},
};

pub(super) const SCRIPT: &str = concat!(
    include_str!("script/tallies.lua"),
    include_str!("script/records.lua"),
    include_str!("script/jobs.lua")
);

/// Marks a record that has yet to take in its `v1` counters.
const UNIMPORTED: u64 = 1;

/// How a call is sent.
#[derive(Clone, Copy)]
pub(super) struct Envelope<'a> {
    pub names: &'a KeyNames,
    pub lease_lifetime: Micros,
    /// About the server's time.
    pub now: Micros,
    /// Without one the call has as few keys as can be, and must not be sent again.
    pub receipt: Option<&'a str>,
    pub is_resent: bool,
    /// The key of the rulings' mark, if the call can read that on the way.
    pub mark: Option<&'a str>,
}

/// The arguments of one call of the script.
pub(super) struct Request {
    keys: Vec<String>,
    input: Vec<u8>,
    /// For each of the first keys, whose it is.
    views: Vec<Arc<View>>,
}

pub(super) struct Reply {
    pub now: Micros,
    /// For each job, unless a key of it holds something else.
    pub outcomes: Vec<Option<Outcome>>,
    /// For each key, likewise.
    pub readings: Vec<Option<Reading>>,
    pub left_receipt: bool,
    pub mark: Option<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Sort {
    Record,
    Leases,
}

/// The keys that an entry has a use for.
fn sorts(action: Action, Entry { item, .. }: &Entry) -> [Option<Sort>; 2] {
    let is_about_lease = matches!(action, Action::Hold | Action::Renew | Action::Release);
    let has_record = item.limit.rule().is_timed() && !is_about_lease;
    let has_leases = !has_record || item.lease.is_some();
    [has_record.then_some(Sort::Record), has_leases.then_some(Sort::Leases)]
}

impl Request {
    pub fn new(jobs: &[Job], envelope: Envelope<'_>) -> Self {
        let Envelope { names, receipt, .. } = envelope;
        let mut request = Self {
            keys: Vec::with_capacity(jobs.len() + 1),
            input: Vec::with_capacity(jobs.len() * 96),
            views: Vec::with_capacity(jobs.len()),
        };
        let mut places = HashMap::with_capacity_and_hasher(jobs.len(), RandomState::new());
        for (job, entry) in jobs.iter().flat_map(|job| job.entries.iter().map(move |entry| (job, entry))) {
            for sort in sorts(job.action, entry).into_iter().flatten() {
                places.entry((Arc::as_ptr(&entry.view), sort)).or_insert_with(|| {
                    let name = &entry.view.name;
                    request.views.push(entry.view.clone());
                    request.add_key(if sort == Sort::Record {
                        names.record(name)
                    } else {
                        names.leases(name)
                    })
                });
            }
        }
        request.input.extend(short(request.keys.len()));
        request.input.extend([
            u8::from(receipt.is_some()),
            envelope.mark.is_some().into(),
            envelope.is_resent.into(),
        ]);
        request.put([envelope.lease_lifetime]);
        request.keys.extend([receipt, envelope.mark].into_iter().flatten().map(String::from));

        let mut boundaries = HashMap::default();
        for job in jobs {
            request.put_action(job);
            for entry @ Entry { view, item } in &job.entries {
                let [record, leases] = sorts(job.action, entry)
                    .map(|sort| sort.map_or(0, |it| places[&(Arc::as_ptr(view), it)]));
                let lineup = &item.limit.lineup;
                let may_be_new = record > 0 && receipt.is_some() && view.may_have_earlier_usage();
                // One more than there are now, in case the upgrade drops a limit.
                let old_keys = lineup.ranks.last().filter(|_| may_be_new).map_or(0, |last| last + 2);
                request.input.extend([record, leases, request.keys.len() + 1].map(short).as_flattened());
                request.keys.extend((0..old_keys).map(|rank| names.ranked(&view.name, rank)));
                request.input.extend([old_keys, short(item.limit.index + 1)[0]]);
                request.put([item.permits]);
                request.input.extend(
                    [names.holder, item.lease.unwrap_or(0) as u64].map(u64::to_le_bytes).as_flattened(),
                );
                request.put_lineup(lineup, envelope.now, &mut boundaries);
            }
        }
        request
    }

    /// One that does nothing but load the script, on the node that has `key`.
    pub fn empty(key: String) -> Self {
        let input = [&short(1)[..], &[0; 11]].concat();
        Self { keys: vec![key], input, views: Vec::new() }
    }

    /// Returns its place, as Lua counts.
    fn add_key(&mut self, key: String) -> usize {
        self.keys.push(key);
        self.keys.len()
    }

    /// The script knows no calendar, so it gets the starts of the periods around `now`, and picks by its own clock.
    fn put_lineup(
        &mut self,
        lineup: &Lineup,
        now: Micros,
        boundaries: &mut HashMap<(Micros, u64), [Micros; 4]>,
    ) {
        let is_calendar = |rule: &&Rule| rule.algorithm == Algorithm::Calendar;
        self.input
            .extend(short(lineup.rules.len() * 34 + lineup.rules.iter().filter(is_calendar).count() * 32));
        for (rule, rank) in lineup.rules.iter().zip(&lineup.ranks) {
            self.input.extend([*rank, rule.algorithm.code()]);
            self.input.extend(rule.counter().0.to_le_bytes());
            self.put([rule.capacity, rule.window, rule.pace]);
            if is_calendar(&rule) {
                self.put(*boundaries.entry((rule.window, rule.pace)).or_insert_with(|| {
                    let Range { start, end } = rule.period_at(now);
                    [rule.period_at(start.saturating_sub(1)).start, start, end, rule.period_at(end).end]
                }));
            }
        }
    }

    fn put_action(&mut self, job: &Job) {
        let action = match job.action {
            // Nobody waits for these any more.
            Action::Spend | Action::Reset if job.caller.is_none() => 0,
            Action::Read => 0,
            Action::Spend => 1,
            Action::Reset => 2,
            Action::Charge(_) => 3,
            Action::Settle(..) => 4,
            Action::Hold | Action::Renew => 5,
            Action::Release => 6,
            Action::TakeAhead(_) => 7,
        };
        self.input.extend([action, short(job.entries.len())[0]]);
        match job.action {
            Action::Charge(at) => self.put([at]),
            Action::TakeAhead(renewal) => self.put([renewal.held, renewal.expiry, renewal.kept]),
            Action::Settle(it, used, at) => {
                self.put([it.at, it.used, it.pace, it.algorithm.code().into(), used, at]);
            }
            _ => {}
        }
    }

    #[expect(clippy::cast_precision_loss, reason = "only a cost that can never fit is above 2^53")]
    fn put<const N: usize>(&mut self, numbers: [u64; N]) {
        self.input.extend(numbers.map(|number| (number as f64).to_le_bytes()).as_flattened());
    }

    /// `verb` is `EVAL` or `EVALSHA`.
    pub fn command(&self, verb: &str, script: &str) -> Cmd {
        let mut command =
            Cmd::with_capacity(self.keys.len() + 4, self.keys.len() * 64 + self.input.len() + 64);
        command.arg(verb).arg(script).arg(self.keys.len()).arg(&self.keys).arg(&self.input[..]);
        command
    }

    /// The keys that a reply's readings are of.
    pub fn keys(&self) -> impl Iterator<Item = (&str, &Arc<View>)> {
        self.keys.iter().map(String::as_str).zip(&self.views)
    }
}

fn short(number: usize) -> [u8; 2] {
    u16::try_from(number).unwrap_or(u16::MAX).to_le_bytes()
}

/// `None` if the answer is not the script's.
pub(super) fn decode(jobs: &[Job], holder: u64, answer: &Value) -> Option<Reply> {
    let [Value::BulkString(outcomes), Value::BulkString(now), Value::Int(left_receipt), mark, values @ ..] =
        answer.as_sequence()?
    else {
        return None;
    };
    let (mut reader, now) = (Reader(outcomes), Reader(now).number()?);
    let at = reader.number()?;
    let outcome = |job: &Job| {
        let [status] = reader.bytes()?;
        let used = job.entries.iter().map(|_| reader.number()).collect::<Option<_>>()?;
        Some((status < 2).then_some(Outcome { is_spent: status == 1, at, used }))
    };
    let reading = |value: &Value| match value {
        Value::Int(leases) => Some(Reading::Leases((*leases).try_into().ok()?)),
        Value::BulkString(record) => Reader(record).record(holder, now).map(Reading::Record),
        _ => None,
    };
    Some(Reply {
        now,
        outcomes: jobs.iter().map(outcome).collect::<Option<_>>()?,
        readings: values.iter().map(reading).collect(),
        left_receipt: *left_receipt == 1,
        mark: if let Value::BulkString(mark) = mark { Some(mark.clone()) } else { None },
    })
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "the script writes whole numbers"
    )]
    fn number(&mut self) -> Option<u64> {
        let number = f64::from_le_bytes(self.bytes()?) as u64;
        (number >> 53 == 0).then_some(number)
    }

    fn stamp(&mut self) -> Option<Stamp> {
        Some(Stamp { at: self.number()?, count: self.number()? })
    }

    fn record(&mut self, holder: u64, now: Micros) -> Option<Record> {
        let mut record = Record::default();
        if let Some([in_use]) = self.bytes() {
            (record.in_use, record.is_incomplete) = (in_use.into(), self.number()? == UNIMPORTED);
        }
        while !self.0.is_empty() {
            record.tallies.push(self.tally(holder, now)?);
        }
        (record.in_use <= record.tallies.len()).then_some(record)
    }

    fn rule(&mut self) -> Option<Rule> {
        let ([code], id) = (self.bytes()?, CounterId(u64::from_le_bytes(self.bytes()?)));
        Rule::stored(code, id, [self.number()?, self.number()?, self.number()?])
    }

    fn tally(&mut self, holder: u64, now: Micros) -> Option<Tally> {
        let (rule, all, part, forgiven) = (self.rule()?, self.stamp()?, self.number()?, self.number()?);
        let handover = Handover { heir: CounterId(u64::from_le_bytes(self.bytes()?)), at: self.number()? };
        let mut ahead_elsewhere = 0;
        for _ in 0..u32::from_le_bytes(self.bytes()?) / 24 {
            let (whose, permits, _expiry) =
                (u64::from_le_bytes(self.bytes()?), self.number()?, self.number()?);
            ahead_elsewhere += if whose == holder { 0 } else { permits };
        }
        let mut segments = SlidingWindow::default();
        for _ in 0..u32::from_le_bytes(self.bytes()?) / 16 {
            segments.open(self.stamp()?);
        }
        let mut usage = match rule.algorithm {
            Algorithm::FixedWindow => Usage::FixedWindow(FixedWindow(all)),
            Algorithm::SlidingWindow => {
                segments.open(Stamp { count: part, ..all });
                Usage::SlidingWindow(segments)
            }
            Algorithm::TokenBucket => Usage::TokenBucket(
                TokenBucket::lacking(&rule, all.at, all.count, part).with_forgiven(forgiven),
            ),
            Algorithm::Calendar => Usage::Calendar(CalendarWindow {
                period: all.at..part.max(all.at),
                count: all.count,
                latest: forgiven,
            }),
            Algorithm::Concurrency => return None,
        };
        usage.expire(&rule, now);
        usage.charge(&rule, now, Stamp { at: now, count: ahead_elsewhere });
        Some(Tally {
            rule,
            usage,
            handover: Some(handover).filter(|handover| handover.at > 0),
            ahead_elsewhere,
        })
    }
}
