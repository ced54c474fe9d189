//! The thread that saves what has changed.

use std::{
    mem,
    sync::{
        Arc, LazyLock,
        atomic::Ordering::Relaxed,
        mpsc::{Receiver, RecvTimeoutError, Sender, channel},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::runtime::Handle;
use tracing::{Dispatch, subscriber::NoSubscriber};

use super::{
    database::Database,
    error::FileError,
    format::{Batch, Entry, Listing, Place, StoredRule},
};
use crate::{
    algorithm::{Meter, Micros, Rule},
    store::{
        counter::{Counter, in_memory},
        decision::Partition,
        memory::{Access, Cell, Table},
        rulings::Rulings,
    },
    warning,
};

const SAVE_EVERY: Duration = Duration::from_millis(250);
const ENTRIES_PER_BATCH: usize = 4096;
/// The log starts anew once it has grown by its first size, and by this.
const SLACK_BYTES: usize = 1 << 20;

/// A counter that is saved.
pub(crate) struct Kept {
    pub counter: Arc<Counter>,
    pub role: Role,
}

pub(crate) enum Role {
    Limit {
        rule: Rule,
        is_retired: bool,
    },
    /// Each of its keys has its own rule.
    PlanSlot(usize),
}

impl Role {
    pub(super) fn rule(&self) -> Option<&Rule> {
        if let Self::Limit { rule, .. } = self { Some(rule) } else { None }
    }

    /// For visiting a key that may not be there.
    pub(super) fn any_rule(&self) -> &Rule {
        static ANY: LazyLock<Rule> = LazyLock::new(|| Rule::fixed_window(1, 1));
        self.rule().unwrap_or(&ANY)
    }
}

/// Dropping it waits until all is saved and the file is closed.
pub(crate) struct Writer(Option<(Sender<Vec<Kept>>, JoinHandle<()>)>);

impl Writer {
    pub(super) fn start(
        database: Database,
        rulings: Arc<Rulings>,
        on_change: impl Fn(bool) + Send + 'static,
    ) -> Result<Self, FileError> {
        let ((catalogues, inbox), path) = (channel(), database.path.clone());
        rulings.is_stored.store(true, Relaxed);
        let (runtime, logs) = (Handle::try_current(), tracing::dispatcher::get_default(Dispatch::clone));
        let run = move || {
            // A test clock can be read only inside its runtime. A global subscriber may yet be set.
            let _clock = runtime.as_ref().map(Handle::enter);
            let _logs = (!logs.is::<NoSubscriber>()).then(|| tracing::dispatcher::set_default(&logs));
            Log { database, rulings, all: Vec::new(), room: None }.keep_saving(&inbox, on_change);
        };
        let thread = thread::Builder::new().name("ratelimit-file".into()).spawn(run);
        Ok(Self(Some((
            catalogues,
            thread.map_err(|error| FileError::Io { path, cause: error.to_string() })?,
        ))))
    }

    /// Saves these counters from now on, and no others. Until the first call the file is left as it is.
    pub fn keep(&self, all: Vec<Kept>) {
        self.0.as_ref().map(|(catalogues, _)| catalogues.send(all));
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // The thread is done once the sender is gone.
        let thread = self.0.take().map(|(_, thread)| thread);
        thread.map(JoinHandle::join);
    }
}

struct Log {
    database: Database,
    rulings: Arc<Rulings>,
    all: Vec<Kept>,
    /// How many more bytes may be appended. `None` if the log must start anew.
    room: Option<usize>,
}

impl Log {
    fn keep_saving(mut self, inbox: &Receiver<Vec<Kept>>, on_change: impl Fn(bool)) {
        let (mut message, mut was_saved) = (inbox.recv().map_err(RecvTimeoutError::from), None);
        while was_saved.is_some() || message.is_ok() {
            let is_last = matches!(message, Err(RecvTimeoutError::Disconnected));
            if let Ok(all) = message {
                self.replace_counters(all);
            }
            let outcome = self.save();
            let has_changed = was_saved.replace(outcome.is_ok()) != Some(outcome.is_ok());
            if has_changed {
                on_change(outcome.is_ok());
            }
            match outcome {
                Err(error) if is_last => {
                    warning::error(format_args!("{error}. The usage since the last save is lost"));
                }
                Err(error) if has_changed => warning::error(format_args!(
                    "{error}. Limits go on in memory, and are saved once that is mended"
                )),
                _ => {}
            }
            if is_last {
                return;
            }
            message = inbox.recv_timeout(SAVE_EVERY);
        }
    }

    fn replace_counters(&mut self, all: Vec<Kept>) {
        self.all.iter().for_each(|kept| kept.counter.journal.keep(false));
        self.all = all;
        self.all.iter().for_each(|kept| kept.counter.journal.keep(true));
        self.room = None;
    }

    /// If the save fails, the next has them all.
    fn rulings_to_save(&self, is_whole: bool) -> Option<Vec<u8>> {
        let mut changed = Vec::new();
        for unsaved in self.rulings.take_unsaved(usize::MAX) {
            changed.push((unsaved.whose.clone(), unsaved.ruling.clone()));
            self.rulings.report(unsaved, true);
        }
        let all = if is_whole { self.rulings.list() } else { changed };
        (!all.is_empty()).then(|| encode(&Batch::Rulings(all)))
    }

    fn save(&mut self) -> Result<(), FileError> {
        let (room, mut batches) = (self.room.take(), Vec::new());
        if room.is_none() {
            batches.push(encode(&Batch::Catalogue(self.all.iter().map(listing).collect())));
        }
        for (index, Kept { counter, role }) in self.all.iter().enumerate() {
            let (changed, mut entries) = (counter.journal.take(), Vec::new());
            let mut flush = |entries: &mut Vec<_>| {
                let (saved_at, entries) = (counter.settings.clock.now(), mem::take(entries));
                batches.push(encode(&Batch::Keys { counter: index, saved_at, entries }));
            };
            let mut add = |Partition { high, low }, entry| {
                entries.push(([high, low], entry));
                if entries.len() == ENTRIES_PER_BATCH {
                    flush(&mut entries);
                }
            };
            let entry = |cell: &Cell, now: Micros| Entry::of(cell, role.rule(), now);
            if room.is_some() {
                changed.for_each(|key| {
                    add(key, in_memory!(counter, key, role.any_rule(), |key| key.inspect(entry)));
                });
            } else {
                changed.for_each(drop);
                let current = |cell: &mut Cell, now| {
                    cell.usage.expire(&cell.rule, now);
                    entry(cell, now)
                };
                counter.for_each(current, |key, entry| entry.into_iter().for_each(|it| add(key, Some(it))));
            }
            if !entries.is_empty() {
                flush(&mut entries);
            }
        }
        batches.extend(self.rulings_to_save(room.is_none()));
        if !batches.is_empty() {
            self.database.write(&batches, room.is_none())?;
        }
        let size: usize = batches.iter().map(Vec::len).sum();
        self.room = room.map_or(Some(size + SLACK_BYTES), |room| room.checked_sub(size));
        Ok(())
    }
}

fn listing(Kept { counter, role }: &Kept) -> Listing {
    let place = match role {
        Role::Limit { rule, is_retired } => {
            Place::Limit { rule: StoredRule::of(rule), is_retired: *is_retired }
        }
        Role::PlanSlot(slot) => Place::PlanSlot(*slot),
    };
    Listing { family: counter.family.to_string(), max_keys: counter.settings.max_keys(), place }
}

/// Only a type that postcard cannot represent would fail.
fn encode(batch: &Batch) -> Vec<u8> {
    postcard::to_allocvec(batch).unwrap_or_default()
}
