//! What a backend can be asked to do with a key.

use super::{ahead::Renewal, lineup::Shared, record::Record};
use crate::algorithm::{Micros, Receipt, Stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Read,
    /// Spends from every entry, or from none.
    Spend,
    Reset,
    /// Counts permits that passed at this time without the backend, whether or not they fit.
    Charge(Micros),
    /// Changes a grant to this many permits, as of this time.
    Settle(Receipt, u64, Micros),
    /// Adds a lease that began without the backend.
    Hold,
    Renew,
    Release,
    /// Sets aside up to the item's permits for this process, in place of those so far.
    TakeAhead(Renewal),
}

/// What an action is done with.
#[derive(Clone, Debug)]
pub(crate) struct Item {
    pub limit: Shared,
    pub permits: u64,
    /// For a concurrency permit, or pending ones. It is unique in this store.
    pub lease: Option<usize>,
}

impl Action {
    /// Does to `record` what a backend does, unless that is for the backend to decide.
    pub fn apply(self, Item { limit, permits, .. }: &Item, record: &mut Record, now: Micros) {
        let (rules, index) = (&limit.lineup.rules, limit.index);
        match self {
            Self::Reset => record.reset(rules, index, now),
            Self::Charge(at) => {
                record.usage(rules, index, now).charge(limit.rule(), now, Stamp { at, count: *permits });
            }
            Self::Settle(receipt, count, at) => {
                record.settle(rules, index, now, receipt, *permits, Stamp { at, count });
            }
            Self::Read | Self::Spend | Self::Hold | Self::Renew | Self::Release | Self::TakeAhead(_) => {}
        }
    }
}
