use std::{
    sync::LazyLock,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
    thread,
    time::{Instant, SystemTime},
};

use tokio::runtime::{Builder, Handle};

use crate::algorithm::{Micros, Quota, micros};

/// Where a test clock with no date starts: in 2052, at a multiple of every usual window and segment.
const UNDATED_START: Micros = 2_594_592_000_000_000;

/// Where a limiter gets the time. The default is the system's, except that it never goes back.
#[derive(Clone, Copy, Debug)]
pub struct Clock(TimeSource);

#[derive(Clone, Copy, Debug)]
enum TimeSource {
    System(&'static SystemClock),
    Tokio { start: tokio::time::Instant, date: Micros },
}

impl Default for Clock {
    fn default() -> Self {
        static SYSTEM: LazyLock<SystemClock> = LazyLock::new(|| SystemClock::start(true));
        Self(TimeSource::System(&SYSTEM))
    }
}

impl Clock {
    /// A clock for tests, which follows `tokio::time::pause` and `tokio::time::advance`.
    #[must_use]
    pub fn tokio() -> Self {
        Self(TimeSource::Tokio { start: tokio::time::Instant::now(), date: UNDATED_START })
    }

    /// A test clock that starts at `time`, for calendar quotas.
    #[must_use]
    pub fn tokio_at(time: SystemTime) -> Self {
        Self(TimeSource::Tokio { start: tokio::time::Instant::now(), date: unix(time) })
    }

    /// One that starts near zero, and that no change of the system's date moves.
    pub(super) fn steady() -> Self {
        static STEADY: LazyLock<SystemClock> = LazyLock::new(|| SystemClock::start(false));
        Self(TimeSource::System(&STEADY))
    }

    pub(crate) fn is_for_tests(&self) -> bool {
        matches!(self.0, TimeSource::Tokio { .. })
    }

    /// A date as this clock has it.
    pub(crate) fn time_of(&self, date: SystemTime) -> Micros {
        match self.0 {
            TimeSource::Tokio { date: UNDATED_START, .. } => {
                (self.now() + unix(date)).saturating_sub(unix(SystemTime::now()))
            }
            _ => unix(date),
        }
    }

    /// A test clock with no date tells clients the system's.
    #[inline]
    pub(super) fn dated(&self, quota: Quota) -> Quota {
        match self.0 {
            TimeSource::Tokio { date: UNDATED_START, .. } => {
                Quota { as_of: unix(SystemTime::now()), ..quota }
            }
            _ => quota,
        }
    }

    /// Two readings may be a few microseconds out of order.
    #[inline]
    pub(crate) fn now(&self) -> Micros {
        match &self.0 {
            TimeSource::System(clock) => clock.now(),
            TimeSource::Tokio { start, date } => date + tokio_now(*start),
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

fn unix(time: SystemTime) -> Micros {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, micros).min(1 << 53)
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
    /// The Unix time of `start`, if the clock tells the date. It follows the system's only forwards.
    date: Option<AtomicU64>,
    /// The counter's time when it was last set right.
    corrected_at: AtomicU64,
    /// From the counter's time to ours, wrapping.
    correction: AtomicU64,
}

impl SystemClock {
    const CORRECT_EVERY: Micros = 100_000;

    fn start(has_date: bool) -> Self {
        let counter = quanta::Clock::new();
        let scale = (u128::from(counter.delta_as_nanos(0, 1 << 40)) << 24) / 1000;
        let scale = scale.try_into().unwrap_or(u64::MAX);
        let clock = Self {
            counter,
            scale,
            start: Instant::now(),
            date: has_date.then(AtomicU64::default),
            corrected_at: 0.into(),
            correction: 0.into(),
        };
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
        // In this order, a pause between the readings cannot put the clock ahead.
        let today = unix(SystemTime::now());
        let elapsed = micros(self.start.elapsed());
        let counted = self.counted();
        let then = today.saturating_sub(elapsed);
        // With no date, a second keeps a reading from just before this one from wrapping below zero.
        let now =
            elapsed + self.date.as_ref().map_or(1_000_000, |date| date.fetch_max(then, Relaxed).max(then));
        self.correction.store(now.wrapping_sub(counted), Relaxed);
        self.corrected_at.store(counted, Release);
        now
    }
}
