//! The names of the keys in Redis. A change to a name or a value needs a new version, and a migration.

use std::fmt::Write;

use crate::store::{decision::Partition, remote::Name};

/// Of the records of time-based limits, and of all that is new since the first release.
const FORMAT: &str = "v2";
/// Of the leases of concurrency limits, and of the counters that a record starts from.
const FIRST_FORMAT: &str = "v1";

/// Names the keys of one store.
#[derive(Clone)]
pub(super) struct KeyNames {
    pub prefix: String,
    /// Random, so that no two stores' leases or receipts are alike.
    pub holder: u64,
}

impl KeyNames {
    /// The part in braces picks the slot in a cluster, so all of one client's keys are in one.
    fn name(
        &self,
        format: &str,
        middle: std::fmt::Arguments<'_>,
        Partition { high, low }: Partition,
    ) -> String {
        let mut name = String::with_capacity(self.prefix.len() + 96);
        let _ = write!(
            name,
            "{}:{format}:{middle}:{{{:032x}}}",
            self.prefix,
            u128::from(high) << 64 | u128::from(low)
        );
        name
    }

    pub fn record(&self, Name { lineup, key, .. }: &Name) -> String {
        self.name(FORMAT, format_args!("{lineup}"), *key)
    }

    pub fn leases(&self, name: &Name) -> String {
        match name.rank {
            Some(rank) => self.ranked(name, rank),
            None => self.name(FORMAT, format_args!("{}:pending", name.lineup), name.key),
        }
    }

    /// Of one limit, by its place among those of its lineup.
    pub fn ranked(&self, Name { lineup, key, .. }: &Name, rank: u8) -> String {
        self.name(FIRST_FORMAT, format_args!("{lineup}{rank}"), *key)
    }

    /// Where a call leaves its outcome, so that sending it again does nothing twice.
    pub fn receipt(&self, call: u64, slot: Partition) -> String {
        self.name(FORMAT, format_args!("call:{:016x}-{call}", self.holder), slot)
    }

    /// The rulings' mark, their values, their versions and their expiries.
    pub fn rulings(&self) -> [String; 4] {
        ["mark", "values", "versions", "expiries"].map(|part| self.of_limiter(part))
    }

    /// These are all in one slot. No policy's name has a brace.
    pub fn of_limiter(&self, part: &str) -> String {
        format!("{}:{FORMAT}:{{rulings}}:{part}", self.prefix)
    }

    /// One key in each format, with which to try the server out.
    pub fn probes(&self, slots: [Partition; 2]) -> [String; 2] {
        [(FORMAT, slots[0]), (FIRST_FORMAT, slots[1])]
            .map(|(format, slot)| self.name(format, format_args!("probe"), slot))
    }
}
