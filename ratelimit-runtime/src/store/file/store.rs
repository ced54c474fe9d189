use std::{fmt, path::Path, sync::Arc};

use super::{
    database::{Contents, Database},
    error::FileError,
    format::{Batch, Listing, Place},
    writer::{Kept, Role, Writer},
};
use crate::store::{
    counter::{Counter, in_memory},
    decision::Partition,
    memory::{Access, Table},
    rulings::Rulings,
};

/// A file in which one process keeps its usage across restarts. Feature `file`.
///
/// Requests are decided in memory, and a thread saves what has changed four times a second. The rest is
/// saved when the last of the limiter, its layers, handles and reservations is dropped. Concurrency limits and [local](crate::Policy::local) ones are not kept.
///
/// ```no_run
/// # use ratelimit_runtime::{FileStore, RateLimiter};
/// let limiter = RateLimiter::builder().store(FileStore::open("usage.db")?).build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct FileStore {
    database: Database,
    contents: Contents,
}

impl FileStore {
    /// Opens the file, or creates it, and locks it.
    ///
    /// # Errors
    /// If it is damaged, another limiter has it, or it cannot be written.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, FileError> {
        Database::open(path.as_ref()).map(|(database, contents)| Self { database, contents })
    }

    /// What keys must be digested with, to find their usage again.
    pub(crate) fn secret(&self) -> [u64; 2] {
        self.contents.secret
    }

    /// Fills counters from `create` with what was saved. The writer tells `on_change` whether it can save.
    pub(crate) fn load(
        self,
        rulings: &Arc<Rulings>,
        create: impl Fn(&Arc<str>) -> Arc<Counter>,
        on_change: impl Fn(bool) + Send + 'static,
    ) -> Result<(Vec<Kept>, Writer), FileError> {
        let mut all = Vec::new();
        for bytes in self.contents.batches {
            postcard::from_bytes(&bytes)
                .ok()
                .and_then(|batch| apply(batch, &mut all, rulings, &create))
                .ok_or_else(|| FileError::Damaged {
                    path: self.database.path.clone(),
                    cause: "a batch makes no sense".into(),
                })?;
        }
        Ok((all, Writer::start(self.database, rulings.clone(), on_change)?))
    }
}

fn apply(
    batch: Batch,
    all: &mut Vec<Kept>,
    rulings: &Rulings,
    create: &impl Fn(&Arc<str>) -> Arc<Counter>,
) -> Option<()> {
    match batch {
        Batch::Catalogue(listings) => {
            for Listing { family, max_keys, place } in listings {
                let role = match place {
                    Place::Limit { rule, is_retired } => Role::Limit { rule: rule.rule()?, is_retired },
                    Place::PlanSlot(slot) => Role::PlanSlot(slot),
                };
                let counter = create(&family.into());
                counter.settings.cap(max_keys);
                all.push(Kept { counter, role });
            }
        }
        Batch::Rulings(all) => all.into_iter().for_each(|(whose, ruling)| rulings.hear(&whose, ruling, 0)),
        Batch::Keys { counter, saved_at, entries } => {
            let Kept { counter, role } = all.get(counter)?;
            let now = counter.settings.clock.now();
            for ([high, low], entry) in entries {
                let key = Partition { high, low };
                if let Some(entry) = entry {
                    let (rule, usage, past) = entry.read(role.rule(), saved_at, now)?;
                    in_memory!(counter, key, &rule, |key| key.restore(usage, past));
                } else {
                    counter.reset(key, role.any_rule());
                }
            }
        }
    }
    Some(())
}

impl fmt::Debug for FileStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FileStore").field(&self.database.path).finish()
    }
}
