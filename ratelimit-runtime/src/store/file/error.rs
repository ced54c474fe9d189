use std::{fmt, path::PathBuf};

/// Why a [`FileStore`](crate::FileStore) cannot use its file. Feature `file`.
///
/// Its `Debug` form is its `Display` form, so that it reads well when `main` returns it.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum FileError {
    /// Another process has it open, or another store of this one.
    #[error("the usage file {path:?} is in use by another limiter; stop that one, or give each its own file")]
    #[non_exhaustive]
    InUse { path: PathBuf },
    /// It is damaged, or some other kind of file.
    #[error(
        "the usage file {path:?} is damaged, or is no usage file ({cause}); restore it, or delete it to start with no usage"
    )]
    #[non_exhaustive]
    Damaged { path: PathBuf, cause: String },
    /// A later release wrote it.
    #[error("the usage file {path:?} is in format {version}, which is of a later release")]
    #[non_exhaustive]
    LaterFormat { path: PathBuf, version: u8 },
    /// The system refused, for want of space, a folder or permission.
    #[error("the usage file {path:?} cannot be read or written: {cause}")]
    #[non_exhaustive]
    Io { path: PathBuf, cause: String },
}

impl fmt::Debug for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
