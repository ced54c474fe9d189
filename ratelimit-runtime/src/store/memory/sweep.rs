//! Counts a table's keys, and has idle ones dropped in the background while there are any.

use std::{
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

use crate::{algorithm::Micros, store::Clock};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// What happened to a table's keys since the last report.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Census {
    pub growth: isize,
    pub evictions: u64,
}

pub(crate) type CensusReport = Arc<dyn Fn(Census) + Send + Sync>;

pub(super) trait Sweep: Send + Sync + 'static {
    fn sweeper(&self) -> &Sweeper;
    /// Drops idle keys, and says how long it is until the next one is idle.
    fn sweep(&self) -> Option<Micros>;
}

/// Aligned so that new keys do not disturb the cache line that every request reads.
#[repr(align(128))]
pub(super) struct Sweeper {
    keys: AtomicUsize,
    evictions: AtomicU64,
    running: AtomicBool,
    reported_keys: AtomicUsize,
    report: Option<CensusReport>,
}

impl Sweeper {
    pub fn new(report: Option<CensusReport>) -> Self {
        Self {
            keys: AtomicUsize::new(0),
            evictions: AtomicU64::new(0),
            running: AtomicBool::new(false),
            reported_keys: AtomicUsize::new(0),
            report,
        }
    }

    pub fn keys(&self) -> usize {
        self.keys.load(SeqCst)
    }

    /// Counts one more key, unless there are `max` already.
    pub fn count_key_within(&self, max: usize) -> bool {
        self.keys.fetch_update(SeqCst, SeqCst, |keys| (keys < max).then(|| keys + 1)).is_ok()
    }

    pub fn uncount_keys(&self, keys: usize) {
        self.keys.fetch_sub(keys, SeqCst);
    }

    pub fn count_eviction(&self) {
        self.evictions.fetch_add(1, Relaxed);
    }

    /// Starts sweeping `table`, unless that is under way.
    pub fn start<T: Sweep>(&self, table: &Arc<T>, clock: Clock) {
        if !self.running.load(SeqCst) && !self.running.swap(true, SeqCst) {
            let shift = Shift(Arc::downgrade(table));
            clock.spawn(shift.run(clock));
        }
    }

    fn report(&self, keys: usize) {
        if let Some(report) = &self.report {
            report(Census {
                growth: keys.wrapping_sub(self.reported_keys.swap(keys, Relaxed)).cast_signed(),
                evictions: self.evictions.swap(0, Relaxed),
            });
        }
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        self.report(0);
    }
}

/// The duty to sweep one table. However it ends, the next new key starts another.
struct Shift<T: Sweep>(Weak<T>);

impl<T: Sweep> Shift<T> {
    async fn run(self, clock: Clock) {
        let mut pause = SHORTEST_PAUSE;
        let emptied = loop {
            tokio::time::sleep(pause).await;
            let Some(table) = self.0.upgrade() else { return };
            let next_idle = table.sweep().map_or(LONGEST_PAUSE, Duration::from_micros);
            let keys = table.sweeper().keys();
            table.sweeper().report(keys);
            if keys == 0 {
                break table;
            }
            pause = next_idle.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        };
        drop(self);
        // A key that arrived just now saw this shift still running.
        if emptied.sweeper().keys() > 0 {
            emptied.sweeper().start(&emptied, clock);
        }
    }
}

impl<T: Sweep> Drop for Shift<T> {
    fn drop(&mut self) {
        if let Some(table) = self.0.upgrade() {
            table.sweeper().running.store(false, SeqCst);
        }
    }
}
