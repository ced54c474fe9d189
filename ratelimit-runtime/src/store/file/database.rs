//! The file: a redb database with a head, and a log of batches that is changed atomically.

use std::{
    fs::{File, OpenOptions},
    io::ErrorKind,
    panic::catch_unwind,
    path::{Path, PathBuf},
};

use ahash::RandomState;
use redb::{ReadableTable, TableDefinition};

use super::error::FileError;
use crate::warning::warn;

/// Any change to this file's tables or to `format.rs` needs a new one, and a migration.
const VERSION: u8 = 1;
/// From the version to the secret that keys are digested with.
const HEAD: TableDefinition<'_, u8, [u64; 2]> = TableDefinition::new("ratelimit head");
const LOG: TableDefinition<'_, u64, &[u8]> = TableDefinition::new("ratelimit log");

pub(super) struct Database {
    pub path: PathBuf,
    /// `None` after a failure, from which redb recovers only by opening the file again.
    open: Option<redb::Database>,
}

pub(super) struct Contents {
    pub secret: [u64; 2],
    pub batches: Vec<Vec<u8>>,
}

/// It is large, and seldom made.
struct Failure(Box<redb::Error>);

impl<E: Into<redb::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Box::new(error.into()))
    }
}

impl Database {
    pub fn open(path: &Path) -> Result<(Self, Contents), FileError> {
        let damaged = |cause: &str| FileError::Damaged { path: path.into(), cause: cause.into() };
        if path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
            warn(format_args!(
                "the usage file {} is empty, so all clients start with no usage",
                path.display()
            ));
        }
        // redb panics at some kinds of damage.
        let opened =
            catch_unwind(|| open_and_read(path)).map_err(|_| damaged("it does not hold together"))?;
        match opened.map_err(|failure| failure.at(path))? {
            (open, VERSION, contents) => Ok((Self { path: path.into(), open: Some(open) }, contents)),
            (_, version, _) => Err(FileError::LaterFormat { path: path.into(), version }),
        }
    }

    /// Appends batches, all or none. If they are `whole`, they replace the log.
    pub fn write(&mut self, batches: &[Vec<u8>], is_whole: bool) -> Result<(), FileError> {
        let mut write = || -> Result<(), Failure> {
            let open = self.open.take().map_or_else(|| connect(file(&self.path, false)?), Ok)?;
            let transaction = open.begin_write()?;
            if is_whole {
                transaction.delete_table(LOG)?;
            }
            let mut log = transaction.open_table(LOG)?;
            let next = log.last()?.map_or(0, |(number, _)| number.value() + 1);
            for (number, batch) in (next..).zip(batches) {
                log.insert(number, &batch[..])?;
            }
            drop(log);
            transaction.commit()?;
            self.open = Some(open);
            Ok(())
        };
        write().map_err(|failure| failure.at(&self.path))
    }
}

fn file(path: &Path, may_be_new: bool) -> std::io::Result<File> {
    let mut options = OpenOptions::new();
    // It has clients' addresses, and the secret.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.read(true).write(true).create(may_be_new).open(path)
}

/// It is read once, so a cache would only take memory.
fn connect(file: File) -> Result<redb::Database, Failure> {
    Ok(redb::Builder::new().set_cache_size(4 << 20).create_with_file_format_v3(true).create_file(file)?)
}

fn open_and_read(path: &Path) -> Result<(redb::Database, u8, Contents), Failure> {
    let mut open = connect(file(path, true)?)?;
    if !open.check_integrity()? {
        return Err(redb::Error::Corrupted("a checksum is wrong".into()).into());
    }
    // Writing now finds a disk that is full or read-only before any request does.
    let transaction = open.begin_write()?;
    let is_new = transaction.list_tables()?.next().is_none();
    let (mut head, mut batches) = (transaction.open_table(HEAD)?, Vec::new());
    if is_new {
        head.insert(VERSION, [0, 1].map(|half| RandomState::new().hash_one(half)))?;
    }
    let (version, secret) = (head.last()?.map(|(version, secret)| (version.value(), secret.value())))
        .ok_or_else(|| redb::Error::Corrupted("it has another program's tables".into()))?;
    drop(head);
    if version == VERSION {
        for batch in transaction.open_table(LOG)?.iter()? {
            batches.push(batch?.1.value().to_vec());
        }
        transaction.commit()?;
    } else {
        transaction.abort()?;
    }
    Ok((open, version, Contents { secret, batches }))
}

impl Failure {
    fn at(self, path: &Path) -> FileError {
        let path = path.into();
        match *self.0 {
            redb::Error::DatabaseAlreadyOpen => FileError::InUse { path },
            redb::Error::Io(error)
                if !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) =>
            {
                FileError::Io { path, cause: error.to_string() }
            }
            other => FileError::Damaged { path, cause: other.to_string() },
        }
    }
}
