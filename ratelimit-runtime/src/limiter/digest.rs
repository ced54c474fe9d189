//! Makes 16 bytes of a list of fields.
//!
//! Stored counters are named by these bytes, so they may change only with the format's version.

use std::{fmt, hash::Hasher};

use ahash::RandomState;
use siphasher::sip128::{Hasher128, SipHasher13};

use crate::store::Partition;

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Tag {
    Kind = b'k',
    Text = b't',
    Value = b'v',
    Address = b'a',
    Choice = b'c',
    Fallback = b'f',
}

/// Each field is followed by its length and its tag, so no two lists of fields read alike.
#[derive(Clone)]
pub(super) struct Digest {
    function: HashFunction,
    /// Of the field that is being written.
    length: u64,
}

#[derive(Clone)]
enum HashFunction {
    /// Keyed with a secret of this limiter's, so that no client can aim at another's counter.
    Private(SipHasher13),
    /// The same in every process.
    #[cfg(feature = "redis")]
    Shared(sha2::Sha256),
}

impl Default for Digest {
    fn default() -> Self {
        Self::keyed([0, 1].map(|half| RandomState::new().hash_one(half)))
    }
}

impl Digest {
    pub fn keyed([first, second]: [u64; 2]) -> Self {
        Self { function: HashFunction::Private(SipHasher13::new_with_keys(first, second)), length: 0 }
    }

    #[cfg(feature = "redis")]
    pub fn shared() -> Self {
        Self { function: HashFunction::Shared(sha2::Sha256::default()), length: 0 }
    }
}

/// Takes a key's fields. Text that is written is one field, until it is closed.
pub(super) trait Fields: Clone + fmt::Write {
    fn push(&mut self, tag: Tag, bytes: &[u8]);
    fn close(&mut self, tag: Tag);
}

impl Fields for Digest {
    #[inline]
    fn push(&mut self, tag: Tag, bytes: &[u8]) {
        self.write(bytes);
        self.close(tag);
    }

    #[inline]
    fn close(&mut self, tag: Tag) {
        let trailer = std::mem::take(&mut self.length) << 8 | tag as u64;
        match &mut self.function {
            HashFunction::Private(hasher) => hasher.write_u64(trailer),
            #[cfg(feature = "redis")]
            HashFunction::Shared(hasher) => sha2::Digest::update(hasher, trailer.to_be_bytes()),
        }
    }
}

impl Digest {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        match &mut self.function {
            HashFunction::Private(hasher) => hasher.write(bytes),
            #[cfg(feature = "redis")]
            HashFunction::Shared(hasher) => sha2::Digest::update(hasher, bytes),
        }
    }

    #[inline]
    pub fn finish(self) -> Partition {
        match self.function {
            HashFunction::Private(hasher) => hasher.finish128().as_u128().into(),
            #[cfg(feature = "redis")]
            HashFunction::Shared(hasher) => {
                let first_half = sha2::Digest::finalize(hasher).into_iter().take(16);
                first_half.fold(0, |bits, byte| bits << 8 | u128::from(byte)).into()
            }
        }
    }
}

impl fmt::Write for Digest {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.write(text.as_bytes());
        Ok(())
    }
}
