//! Replays recordings of .NET's limiters through `KeyedLimiter`. `TRACES` names another file.

use std::{
    collections::BTreeMap,
    env, fs,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use ratelimit_runtime::{Clock, KeyedLimiter, Limit, Permit, QueueOrder, Refusal};
use serde::Deserialize;

const TICK: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scenario {
    name: String,
    limiter: Recorded,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recorded {
    algorithm: String,
    limit: u64,
    queue_limit: u64,
    queue_order: QueueOrder,
    segments: Option<u32>,
    tokens_per_period: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Step {
    op: String,
    id: u64,
    permits: u64,
    outcome: Option<String>,
    available: u64,
    granted: Vec<u64>,
    rejected: Vec<u64>,
}

impl Recorded {
    fn limit(&self) -> Limit {
        let limit = match (self.algorithm.as_str(), self.segments, self.tokens_per_period) {
            ("fixed_window", ..) => Limit::fixed_window(self.limit, TICK),
            ("sliding_window", Some(segments), _) => {
                Limit::sliding_window(self.limit, segments * TICK).segments(segments.into())
            }
            ("token_bucket", _, Some(tokens)) => Limit::token_bucket(tokens, TICK).burst(self.limit),
            ("concurrency", ..) => Limit::concurrency(self.limit),
            (other, ..) => panic!("unknown or incomplete algorithm {other}"),
        };
        // No waiter times out in .NET.
        limit.queue(self.queue_limit).queue_order(self.queue_order).max_wait(TICK * 86_400 * 366)
    }
}

/// Polled only when woken, so that a missing wake-up fails the replay.
struct Waiter {
    future: Pin<Box<dyn Future<Output = Result<Permit, Refusal>>>>,
    woken: Arc<Woken>,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl Waiter {
    fn poll(&mut self) -> Poll<Result<Permit, Refusal>> {
        self.woken.0.store(false, SeqCst);
        self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.woken.clone())))
    }
}

struct Replay {
    limiter: KeyedLimiter<()>,
    permits: BTreeMap<u64, Permit>,
    waiters: BTreeMap<u64, Waiter>,
}

impl Replay {
    /// Does what a step did, and returns the step as it went here.
    async fn step(&mut self, &Step { ref op, id, permits, .. }: &Step) -> Step {
        let mut step = Step { op: op.clone(), id, permits, ..Step::default() };
        match op.as_str() {
            "try" => step.outcome = Some(self.settle(id, self.limiter.try_acquire_many(&(), permits)).into()),
            "wait" => step.outcome = Some(self.wait(id, permits).into()),
            "tick" => tokio::time::advance(TICK).await,
            "release" => drop(self.permits.remove(&id).expect("a permit to release")),
            "cancel" => drop(self.waiters.remove(&id).expect("a waiter to cancel")),
            other => panic!("unknown op {other}"),
        }
        tokio::task::yield_now().await;
        while let Some((&id, waiter)) =
            self.waiters.iter_mut().find(|(_, waiter)| waiter.woken.0.load(SeqCst))
        {
            if let Poll::Ready(result) = waiter.poll() {
                self.waiters.remove(&id);
                if result.is_ok() { &mut step.granted } else { &mut step.rejected }.push(id);
                self.settle(id, result);
            }
        }
        step.granted.sort_unstable();
        step.rejected.sort_unstable();
        step.available = self.limiter.peek(&()).remaining;
        step
    }

    fn wait(&mut self, id: u64, permits: u64) -> &'static str {
        let limiter = self.limiter.clone();
        let future = async move { limiter.acquire_many(&(), permits).await };
        let future = Box::pin(tokio::task::unconstrained(future));
        let mut waiter = Waiter { future, woken: Arc::new(Woken(AtomicBool::new(false))) };
        if let Poll::Ready(result) = waiter.poll() {
            return self.settle(id, result);
        }
        self.waiters.insert(id, waiter);
        "queued"
    }

    fn settle(&mut self, id: u64, result: Result<Permit, Refusal>) -> &'static str {
        result.map_or("rejected", |permit| {
            self.permits.insert(id, permit);
            "granted"
        })
    }
}

#[tokio::test(start_paused = true)]
async fn every_step_agrees_with_dotnet() {
    let other = env::var("TRACES").ok();
    let path =
        other.as_deref().unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/dotnet-traces.jsonl"));
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"));
    let mut replayed = 0;
    for scenario in serde_json::Deserializer::from_str(&text).into_iter::<Scenario>() {
        let Scenario { name, limiter, steps } = scenario.unwrap();
        let limiter = KeyedLimiter::with_clock(limiter.limit(), Clock::tokio()).unwrap();
        let mut replay = Replay { limiter, permits: BTreeMap::new(), waiters: BTreeMap::new() };
        for (number, recorded) in steps.iter().enumerate() {
            assert_eq!(&replay.step(recorded).await, recorded, "{name}, step {number}");
        }
        replayed += 1;
    }
    assert!(if other.is_some() { replayed > 0 } else { replayed == 201 }, "replayed {replayed} scenarios");
}
