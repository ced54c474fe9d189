//! A lock for sections of a few nanoseconds, and stripes that keep threads off each other's.

use std::{
    ops::DerefMut,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Threads beyond this many share.
const STRIPES: usize = 64;

#[repr(align(64))]
pub(crate) struct OwnLine<T>(pub T);

/// One value for each thread.
pub(crate) struct Striped<T>([OwnLine<T>; STRIPES]);

impl<T> Striped<T> {
    pub fn new(make: impl Fn() -> T) -> Self {
        Self(std::array::from_fn(|_| OwnLine(make())))
    }

    #[inline]
    pub fn own(&self) -> &T {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        &self.0[THREAD.with(|number| number % STRIPES)].0
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|line| &line.0)
    }
}

impl<T: Default> Default for Striped<T> {
    fn default() -> Self {
        Self::new(T::default)
    }
}

#[cfg(not(shuttle))]
#[derive(Default)]
pub(crate) struct Lock<T>(spin::mutex::SpinMutex<T>);

#[cfg(not(shuttle))]
impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }

    /// Unlocking is a plain store, which makes this half the cost of a parking mutex.
    #[inline]
    pub fn lock(&self) -> impl DerefMut<Target = T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    /// Spins, then yields, then sleeps: a holder that lost its processor always gets it back.
    #[cold]
    fn wait(&self) -> spin::mutex::SpinMutexGuard<'_, T> {
        let mut round = 0_u32;
        loop {
            match round {
                0..6 => (0..4 << round).for_each(|_| std::hint::spin_loop()),
                6..256 => std::thread::yield_now(),
                _ => std::thread::sleep(std::time::Duration::from_micros(50)),
            }
            if let Some(guard) = self.0.try_lock() {
                return guard;
            }
            round = round.saturating_add(1);
        }
    }
}

/// Lets shuttle choose the order in which threads take the lock.
#[cfg(shuttle)]
#[derive(Default)]
pub(crate) struct Lock<T>(shuttle::sync::Mutex<T>);

#[cfg(shuttle)]
impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> impl DerefMut<Target = T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
