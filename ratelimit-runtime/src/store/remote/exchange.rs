//! How fresh this process's rulings are, and the means to have the backend bring them up to date.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::sync::{Notify, watch};

use crate::{algorithm::Micros, lock::Lock, store::rulings::Rulings};

/// After this a request has them refreshed in the background...
const FRESH_FOR: Micros = 400_000;
/// ...and after this, one that they concern waits for that.
const GOOD_FOR: Micros = 800_000;

/// Times are by the link's clock.
pub(crate) struct Exchange {
    pub rulings: Arc<Rulings>,
    /// The backend's mark of the rulings that this process has.
    pub mark: Lock<Vec<u8>>,
    pub heard_at: AtomicU64,
    /// Rounds are numbered. One serves all who asked before it began.
    pub asked: AtomicU64,
    pub is_asked: Notify,
    pub done: watch::Sender<u64>,
    patience: Duration,
}

impl Exchange {
    pub fn new(rulings: Arc<Rulings>, patience: Duration) -> Self {
        rulings.is_stored.store(true, SeqCst);
        let (mark, is_asked, done) = (Lock::default(), Notify::new(), watch::Sender::new(0));
        Self { rulings, mark, heard_at: 0.into(), asked: 0.into(), is_asked, done, patience }
    }

    pub fn ask(&self) {
        self.asked.fetch_add(1, SeqCst);
        self.is_asked.notify_one();
    }

    /// Asks if that is due, and says whether the rulings are too old to go by meanwhile.
    pub fn refresh(&self, now: Micros) -> bool {
        let age = now.saturating_sub(self.heard_at.load(SeqCst));
        if age > FRESH_FOR && !self.is_under_way() {
            self.ask();
        }
        age > GOOD_FOR
    }

    /// Takes in the mark that came with some other answer.
    pub fn hear(&self, mark: &[u8], now: Micros) {
        if **self.mark.lock() == *mark {
            self.heard_at.fetch_max(now, SeqCst);
        } else {
            self.ask();
        }
    }

    pub fn is_under_way(&self) -> bool {
        *self.done.borrow() < self.asked.load(SeqCst)
    }

    /// Waits for the rounds that have been asked for, and says whether they ended in time.
    pub async fn catch_up(&self) -> bool {
        let (asked, mut done) = (self.asked.load(SeqCst), self.done.subscribe());
        *done.borrow() >= asked
            || tokio::time::timeout(self.patience, done.wait_for(|done| *done >= asked)).await.is_ok()
    }
}
