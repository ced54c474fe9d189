use std::{
    sync::LazyLock,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
    thread,
    time::Instant,
};

use tokio::runtime::{Builder, Handle};

use crate::algorithm::Micros;

/// Where a limiter gets the time. The default is the system's monotonic clock.
#[derive(Clone, Copy, Debug)]
pub struct Clock(TimeSource);

#[derive(Clone, Copy, Debug)]
enum TimeSource {
    System(&'static SystemClock),
    Tokio { start: tokio::time::Instant },
}

impl Default for Clock {
    fn default() -> Self {
        static SYSTEM: LazyLock<SystemClock> = LazyLock::new(SystemClock::start);
        Self(TimeSource::System(&SYSTEM))
    }
}

impl Clock {
    /// A clock for tests, which follows `tokio::time::pause` and `tokio::time::advance`.
    #[must_use]
    pub fn tokio() -> Self {
        Self(TimeSource::Tokio { start: tokio::time::Instant::now() })
    }

    /// The time since an arbitrary start. Two readings may be a few microseconds out of order.
    #[inline]
    pub(crate) fn now(&self) -> Micros {
        match &self.0 {
            TimeSource::System(clock) => clock.now(),
            TimeSource::Tokio { start } => tokio_now(*start),
        }
    }

    /// Runs a task whose timers agree with this clock, or drops it if there is nowhere to run it.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // A thread of our own serves programs without a runtime, and keeps clean-up off the
        // threads that serve requests.
        static BACKGROUND: LazyLock<Option<Handle>> = LazyLock::new(|| {
            let runtime = Builder::new_current_thread().enable_time().build().ok()?;
            let handle = runtime.handle().clone();
            let run = move || runtime.block_on(std::future::pending::<()>());
            thread::Builder::new().name("ratelimit-sweep".into()).spawn(run).ok()?;
            Some(handle)
        });
        let runtime = match self.0 {
            TimeSource::System(_) => BACKGROUND.clone(),
            TimeSource::Tokio { .. } => Handle::try_current().ok(),
        };
        if let Some(runtime) = runtime {
            runtime.spawn(task);
        }
    }
}

#[cold]
fn tokio_now(start: tokio::time::Instant) -> Micros {
    start.elapsed().as_micros().try_into().unwrap_or(Micros::MAX)
}

/// The processor's cycle counter, which is cheap to read, kept in step with the system's clock.
///
/// Left alone the counter drifts by some parts in a hundred thousand, enough to make a long
/// `Retry-After` untrue.
#[derive(Debug)]
struct SystemClock {
    counter: quanta::Clock,
    /// Microseconds in 2^64 counts.
    scale: u64,
    start: Instant,
    /// The counter's time when it was last set right.
    corrected_at: AtomicU64,
    /// From the counter's time to ours, wrapping.
    correction: AtomicU64,
}

impl SystemClock {
    const CORRECT_EVERY: Micros = 100_000;

    fn start() -> Self {
        let counter = quanta::Clock::new();
        let scale = (u128::from(counter.delta_as_nanos(0, 1 << 40)) << 24) / 1000;
        let scale = scale.try_into().unwrap_or(u64::MAX);
        let clock =
            Self { counter, scale, start: Instant::now(), corrected_at: 0.into(), correction: 0.into() };
        clock.correct();
        clock
    }

    #[inline]
    fn counted(&self) -> Micros {
        ((u128::from(self.counter.raw()) * u128::from(self.scale)) >> 64) as u64
    }

    #[inline]
    fn now(&self) -> Micros {
        let counted = self.counted();
        // Wrapping also catches a counter that went back, as it can after a suspend.
        if counted.wrapping_sub(self.corrected_at.load(Acquire)) > Self::CORRECT_EVERY {
            return self.correct();
        }
        counted.wrapping_add(self.correction.load(Relaxed))
    }

    #[cold]
    fn correct(&self) -> Micros {
        // In this order, a pause between the two readings cannot put the clock ahead.
        let now = self.start.elapsed().as_micros().try_into().unwrap_or(Micros::MAX);
        let counted = self.counted();
        // The second added keeps a reading from just before this one from wrapping below zero.
        let now = now.saturating_add(1_000_000);
        self.correction.store(now.wrapping_sub(counted), Relaxed);
        self.corrected_at.store(counted, Release);
        now
    }
}
