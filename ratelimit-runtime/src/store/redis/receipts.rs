//! The receipts of calls that have been answered, which are deleted many at a time.

use redis::Cmd;

use crate::store::decision::Partition;

const PER_DELETE: usize = 256;

#[derive(Default)]
pub(super) struct SpentReceipts(Vec<(Partition, String)>);

impl SpentReceipts {
    /// Says whether it is time to delete them.
    pub fn add(&mut self, slot: Partition, key: String) -> bool {
        self.0.push((slot, key));
        self.0.len() >= PER_DELETE
    }

    pub fn take_deletes(&mut self, spans_slots: bool) -> Vec<Cmd> {
        let mut receipts = std::mem::take(&mut self.0);
        receipts.sort_unstable_by_key(|(slot, _)| *slot);
        let delete = |together: &[(_, String)]| {
            together.iter().fold(&mut redis::cmd("DEL"), |command, (_, key)| command.arg(key)).take()
        };
        receipts.chunk_by(|one, other| spans_slots || one.0 == other.0).map(delete).collect()
    }
}
