//! The bytes that go to the script and come back. Numbers are little-endian doubles.
//!
//! | Part | Fields |
//! |---|---|
//! | Job | action (`u8`), entries (`u16`), then each entry |
//! | Entry | algorithm (`u8`), capacity, window, pace, permits; then a lease (16 bytes) or, to settle, a receipt and the permits used |
//! | Reply | the time; then for each job whether it spent (`u8`), and a usage for each entry |
//! | Usage | algorithm (`u8`), length (`u16`), window, pace, and `length` numbers. Keys hold just this |

use super::job::{Action, Job};
use crate::{
    algorithm::{
        Algorithm, Concurrency, FixedWindow, Micros, Rule, SlidingWindow, Stamp, TokenBucket, Usage,
    },
    store::remote::{Operation, Reply, Report},
};

pub(super) const SCRIPT: &str = include_str!("script.lua");

/// What every lease of one store has in common.
#[derive(Clone, Copy)]
pub(super) struct LeaseTerms {
    /// Random, so that no two stores' leases are alike.
    pub holder: u64,
    pub lifetime: Micros,
}

pub(super) fn encode(jobs: &[Job], leases: LeaseTerms) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(jobs.len() * 64);
    for job in jobs {
        bytes.push(match job.action {
            Action::Asked(Operation::Read) => 0,
            Action::Asked(Operation::Spend) => 1,
            Action::Asked(Operation::Settle(..)) => 2,
            Action::Asked(Operation::Reset) => 3,
            Action::Release => 4,
            Action::Renew => 5,
            Action::Probe => 6,
        });
        bytes.extend(u16::try_from(job.entries.len()).unwrap_or(u16::MAX).to_le_bytes());
        for entry in &job.entries {
            let Rule { algorithm, capacity, window, pace } = entry.rule;
            let window = if entry.rule.is_timed() { window } else { leases.lifetime };
            bytes.push(code(algorithm));
            put(&mut bytes, [capacity, window, pace, entry.permits]);
            if algorithm == Algorithm::Concurrency {
                bytes.extend([leases.holder, entry.lease as u64].map(u64::to_le_bytes).as_flattened());
            } else if let Action::Asked(Operation::Settle(receipt, used)) = job.action {
                put(
                    &mut bytes,
                    [receipt.at, receipt.used, receipt.pace, code(receipt.algorithm).into(), used],
                );
            }
        }
    }
    bytes
}

fn code(algorithm: Algorithm) -> u8 {
    match algorithm {
        Algorithm::FixedWindow => 0,
        Algorithm::SlidingWindow => 1,
        Algorithm::TokenBucket => 2,
        Algorithm::Concurrency => 3,
    }
}

#[expect(clippy::cast_precision_loss, reason = "only a cost that can never fit is above 2^53")]
fn put<const N: usize>(bytes: &mut Vec<u8>, numbers: [u64; N]) {
    bytes.extend(numbers.map(|number| (number as f64).to_le_bytes()).as_flattened());
}

/// One reply for each job, or `None` if the bytes are not the script's.
pub(super) fn decode(jobs: &[Job], bytes: &[u8]) -> Option<Vec<Reply>> {
    let mut reader = Reader(bytes);
    let now = reader.number()?;
    let mut replies = Vec::with_capacity(jobs.len());
    for job in jobs {
        let spent = reader.bytes()? == [1];
        let reports = job.entries.iter().map(|_| Some(Report { usage: reader.usage()?, lease: None }));
        replies.push(Reply { spent, now, reports: reports.collect::<Option<_>>()? });
    }
    Some(replies)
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

    fn usage(&mut self) -> Option<Usage> {
        let [algorithm, low, high] = self.bytes()?;
        let (window, pace) = (self.number()?, self.number()?);
        Some(match algorithm {
            0 => Usage::FixedWindow(FixedWindow(self.stamp()?)),
            1 => {
                let mut window = SlidingWindow::default();
                for _ in 0..u16::from_le_bytes([low, high]) / 2 {
                    window.open(self.stamp()?);
                }
                Usage::SlidingWindow(window)
            }
            2 => {
                let rule = Rule { algorithm: Algorithm::TokenBucket, capacity: 1, window, pace };
                Usage::TokenBucket(TokenBucket::lacking(
                    &rule,
                    self.number()?,
                    self.number()?,
                    self.number()?,
                ))
            }
            _ => Usage::Concurrency(Concurrency(self.number()?)),
        })
    }
}
