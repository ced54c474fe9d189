use std::{borrow::Borrow, fmt, hash::Hash, sync::Arc};

use crate::{
    algorithm::{Quota, Receipt},
    error::{BuildError, Problem},
    policy::Limit,
    store::{Access, Clock, Lease, Mode, Refusal, Table, TableSettings, Terms},
};

/// One [`Limit`] applied to each key, in memory, for use outside HTTP.
///
/// It is the engine of the axum layer. Clones share their counters, and idle keys go away on
/// their own. Keys are stored as given, so bound the length of any that a client chooses.
///
/// ```
/// use std::time::Duration;
/// use ratelimit_runtime::{KeyedLimiter, Limit};
///
/// let emails = KeyedLimiter::<String>::new(Limit::fixed_window(1, Duration::from_secs(60)))?;
/// assert!(emails.try_acquire("ada").is_ok());
/// assert!(emails.try_acquire("ada").is_err());
/// assert!(emails.try_acquire("bob").is_ok());
/// # Ok::<(), ratelimit_runtime::BuildError>(())
/// ```
pub struct KeyedLimiter<K> {
    table: Arc<Table<K>>,
    terms: Terms,
}

/// Permits from a [`KeyedLimiter`]. Dropping it releases them if the limit is on concurrency.
#[derive(Debug)]
#[must_use = "a concurrency permit is released as soon as it is dropped"]
pub struct Permit {
    _lease: Option<Lease>,
}

impl<K: Hash + Eq + Send + 'static> KeyedLimiter<K> {
    /// A limiter on the system's clock.
    ///
    /// # Errors
    /// If the limit's numbers are impossible.
    pub fn new(limit: Limit) -> Result<Self, BuildError> {
        Self::with_clock(limit, Clock::default())
    }

    /// A limiter on another clock, such as [`Clock::tokio`] in a test.
    ///
    /// # Errors
    /// If the limit's numbers are impossible.
    pub fn with_clock(limit: Limit, clock: Clock) -> Result<Self, BuildError> {
        let terms = limit.terms().map_err(|errors| {
            BuildError::new(errors.into_iter().map(|error| Problem::Limit { policy: None, error }))
        })?;
        let table = Table::new(TableSettings::new(terms.max_keys, clock, None));
        Ok(Self { table, terms })
    }

    /// Takes one permit if it is there now.
    ///
    /// # Errors
    /// If it is not, or others are queued ahead for it.
    #[inline]
    pub fn try_acquire<Q>(&self, key: &Q) -> Result<Permit, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.try_acquire_many(key, 1)
    }

    /// Takes all of `permits` if they are there now, or none. Zero permits are always there.
    ///
    /// # Errors
    /// If they are not, or others are queued ahead for them.
    #[inline]
    pub fn try_acquire_many<Q>(&self, key: &Q, permits: u64) -> Result<Permit, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if permits == 0 {
            return Ok(Permit { _lease: None });
        }
        Access::new(&self.table, key, &self.terms.rule).take(permits, Mode::Spend).map(permit)
    }

    /// Takes one permit, and waits for it if the limit has a [queue](Limit::queue).
    ///
    /// Dropping the future frees its place and loses no permit.
    ///
    /// # Errors
    /// If the permit is not there and the queue is absent, full or too slow.
    pub async fn acquire<Q>(&self, key: &Q) -> Result<Permit, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.acquire_many(key, 1).await
    }

    /// [`acquire`](Self::acquire) for several permits, all or none.
    ///
    /// # Errors
    /// If the permits are not there and the queue is absent, full or too slow.
    pub async fn acquire_many<Q>(&self, key: &Q, permits: u64) -> Result<Permit, Refusal>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        match self.try_acquire_many(key, permits) {
            Err(refusal) if self.terms.waits_out(&refusal) => Access::new(&self.table, key, &self.terms.rule)
                .wait(&self.terms, permits, || ())
                .await
                .map(permit),
            outcome => outcome,
        }
    }

    /// Where a key stands, without spending anything.
    pub fn peek<Q>(&self, key: &Q) -> Quota
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        Access::new(&self.table, key, &self.terms.rule).outlook(1).quota
    }

    /// Gives a key its full allowance back. Concurrency permits stay with their holders.
    pub fn reset<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        Access::new(&self.table, key, &self.terms.rule).reset();
    }

    /// How many keys are in memory.
    #[must_use]
    pub fn tracked_keys(&self) -> usize {
        self.table.len()
    }
}

#[inline]
fn permit((_, lease): (Receipt, Option<Lease>)) -> Permit {
    Permit { _lease: lease }
}

impl<K> Clone for KeyedLimiter<K> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), terms: self.terms }
    }
}

impl<K> fmt::Debug for KeyedLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter").field("terms", &self.terms).finish_non_exhaustive()
    }
}
