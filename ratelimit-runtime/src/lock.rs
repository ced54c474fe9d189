//! A lock for sections of a few nanoseconds.

use std::ops::DerefMut;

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
