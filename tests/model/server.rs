//! Serves an app with the real limiter, and notes what becomes of each request.

use std::{
    fmt::Write,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use axum::{
    Extension, Router,
    extract::Request,
    http::{StatusCode, header::CACHE_CONTROL, request::Parts},
    middleware::{Next, from_fn},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use ratelimit_runtime::{
    Clock, Config, Event, Key, Limit, Observer, Period, Policy, QuotaHeaders, RateLimiter, Reservation,
    disable_rate_limiting, enable_rate_limiting,
};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    app::{
        self, Algorithm, App, Checkpoint, Counts, Declaration, HOUR, METERED, Numbers, Owner, PAST_THE_HOUR,
        POLICIES, QUEUE_WAIT,
    },
    support::Client,
};

#[derive(Clone, Copy, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Intent {
    pub client: usize,
    pub route: usize,
    pub is_forged: bool,
    pub is_heavy: bool,
    /// The handler answers 401.
    pub is_wrong: bool,
    pub is_cacheable: bool,
    pub work: u64,
    /// What the metered handler settles at, after its work.
    pub used: Option<u64>,
    pub patience: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Visit {
    pub intent: Intent,
    /// For each checkpoint that it got to, and for each that it got past: when.
    pub arrived: Vec<u64>,
    pub passed: Vec<u64>,
    pub plans_asked: Vec<usize>,
    pub ended: u64,
    /// `None` if the client hung up.
    pub status: Option<u16>,
    pub retry_after: Option<u64>,
    /// From the quota headers: the permits left, and the seconds until there are more.
    pub quota: Option<(u64, Option<u64>)>,
}

#[derive(Clone)]
struct Trace(Arc<Mutex<Visit>>, Instant);

/// Permits held, waiters, and keys in memory.
#[derive(Clone, Default)]
struct Gauges(Arc<Mutex<[isize; 3]>>);

pub struct Server {
    pub app: App,
    router: Router,
    limiters: [RateLimiter; 2],
    start: Instant,
    traces: Mutex<Vec<Trace>>,
    gauges: Gauges,
}

pub async fn pause(millis: u64) {
    if millis > 0 {
        sleep(Duration::from_millis(millis)).await;
    }
}

fn millis_since(start: Instant) -> u64 {
    start.elapsed().as_millis().try_into().unwrap()
}

impl Trace {
    fn of(request: &Parts) -> &Self {
        request.extensions.get().unwrap()
    }

    fn note(&self, list: impl FnOnce(&mut Visit) -> &mut Vec<u64>) -> Intent {
        let mut visit = self.0.lock().unwrap();
        list(&mut visit).push(millis_since(self.1));
        visit.intent
    }
}

impl Observer for Gauges {
    fn observe(&self, event: &Event<'_>) {
        let (gauge, change) = match event {
            Event::PermitTaken { .. } => (0, 1),
            Event::PermitReleased { .. } => (0, -1),
            Event::Queued { .. } => (1, 1),
            Event::Dequeued { .. } => (1, -1),
            Event::Keys { growth, .. } => (2, *growth),
            _ => return,
        };
        self.0.lock().unwrap()[gauge] += change;
    }
}

async fn handle(Extension(trace): Extension<Trace>) -> Response {
    let intent = trace.note(|visit| &mut visit.passed);
    pause(intent.work).await;
    let status = if intent.is_wrong { StatusCode::UNAUTHORIZED } else { StatusCode::OK };
    (status, [(CACHE_CONTROL, if intent.is_cacheable { "s-maxage=9" } else { "private" })]).into_response()
}

macro_rules! handlers {
    ($(#[$attribute:meta] $name:ident;)*) => {$(
        #[$attribute]
        async fn $name(trace: Extension<Trace>) -> Response {
            handle(trace).await
        }
    )*};
}

handlers! {
    #[enable_rate_limiting("a")] only_a;
    #[enable_rate_limiting("b", cost = 2)] only_b;
    #[enable_rate_limiting("a", "b")] both;
    #[disable_rate_limiting] exempt;
}

#[enable_rate_limiting("a")]
#[enable_rate_limiting("b", cost = estimate(trace))]
async fn metered(trace: Extension<Trace>, reservation: Reservation) -> Response {
    let response = handle(trace.clone()).await;
    if let Some(used) = trace.0.0.lock().unwrap().intent.used {
        reservation.settle(used);
    }
    response
}

fn estimate(_: &Trace) -> u64 {
    METERED[1].1
}

fn declare(limit: &app::Limit) -> Policy {
    let Numbers { count, window, .. } = limit.numbers[0];
    let window = Duration::from_millis(window);
    let mut declared = match limit.algorithm {
        Algorithm::Fixed => Limit::fixed_window(count, window),
        Algorithm::Sliding => Limit::sliding_window(count, window),
        Algorithm::Bucket => Limit::token_bucket(count, window),
        Algorithm::Concurrency => Limit::concurrency(count),
        Algorithm::Calendar => Limit::calendar(count, Period::Hour),
    };
    if limit.queue > 0 {
        declared = declared.queue(limit.queue).max_wait(Duration::from_millis(QUEUE_WAIT));
    }
    let policy = match limit.owner {
        Owner::Address => declared.per_ip(),
        Owner::ApiKey => declared.per(Key::header("key")),
        Owner::Everyone => declared.for_everyone(),
    };
    let policy = match limit.counts {
        Counts::All => policy,
        Counts::Unauthorized => policy.count_if(|response| response.status() == 401),
        Counts::Failures => policy.count_if(|response| response.status() != 200),
    };
    let cost = |request: &Parts| 1 + u64::from(Trace::of(request).0.lock().unwrap().intent.is_heavy);
    if limit.is_weighted { policy.cost(cost) } else { policy }
}

fn policy(app: &App, number: usize) -> Policy {
    let limits = app.policies[number].limits.iter().map(declare).fold(Policy::unlimited(), Policy::and);
    let choose = move |request: &Parts, limits: &Policy| {
        Trace::of(request).0.lock().unwrap().plans_asked.push(number);
        limits.clone()
    };
    match app.policies[number].plan {
        None => limits,
        Some(0) => Policy::plan(move |request| choose(request, &limits)),
        Some(delay) => Policy::plan_async(move |request| {
            let chosen = choose(request, &limits);
            async move {
                pause(delay).await;
                chosen
            }
        }),
    }
}

fn route(checkpoints: &[Checkpoint], limiters: &[RateLimiter; 2]) -> MethodRouter {
    let mut route = get(handle);
    for (level, &Checkpoint { delay, guards, ref declaration }) in checkpoints.iter().enumerate().rev() {
        route = match declaration {
            Declaration::Global(limiter) => route.layer(limiters[*limiter].layer()),
            Declaration::Group(policy) => route.layer(limiters[1].policy_layer(POLICIES[*policy]).unwrap()),
            Declaration::ExemptGroup => route.layer(limiters[1].exempt_layer()),
            Declaration::Handler([(4, _)]) => get(only_a),
            Declaration::Handler([_]) => get(only_b),
            Declaration::Handler(METERED) => get(metered),
            Declaration::Handler(_) => get(both),
            Declaration::ExemptHandler => get(exempt),
            Declaration::PlainHandler => route,
        };
        route = route.layer(from_fn(
            move |Extension(trace): Extension<Trace>, request: Request, next: Next| async move {
                let is_forged = level > 0 && trace.note(|visit| &mut visit.passed).is_forged;
                pause(delay).await;
                if guards && is_forged {
                    return StatusCode::UNAUTHORIZED.into_response();
                }
                trace.note(|visit| &mut visit.arrived);
                next.run(request).await
            },
        ));
    }
    route
}

impl Server {
    pub fn start(app: App) -> Self {
        let gauges = Gauges::default();
        let limiters = [0, 1].map(|limiter| {
            let start = SystemTime::UNIX_EPOCH + Duration::from_millis(500_000 * HOUR + PAST_THE_HOUR);
            let builder = RateLimiter::builder().clock(Clock::tokio_at(start)).check_only("nowhere");
            let builder = builder.observer(gauges.clone()).quota_headers(QuotaHeaders::IetfDraft10);
            let named = (2..POLICIES.len()).filter(|_| limiter == 1);
            let builder =
                named.fold(builder, |builder, number| builder.policy(POLICIES[number], policy(&app, number)));
            builder.global(policy(&app, limiter)).build().unwrap()
        });
        let numbered = app.routes.iter().enumerate();
        let router = numbered.fold(Router::new(), |router, (number, checkpoints)| {
            router.route(&format!("/{number}"), route(checkpoints, &limiters))
        });
        Self {
            app,
            router: router.with_state(()),
            limiters,
            start: Instant::now(),
            traces: Mutex::default(),
            gauges,
        }
    }

    pub fn now(&self) -> u64 {
        millis_since(self.start)
    }

    /// Has the limiters take on the app's latest numbers.
    pub fn reload(&self) {
        let mut configs = [String::new(), String::new()];
        for (number, policy) in
            self.app.policies.iter().enumerate().filter(|(_, policy)| policy.plan.is_none())
        {
            let config = &mut configs[number.min(1)];
            let table = if number < 2 { "global".into() } else { format!("policies.{}", POLICIES[number]) };
            for limit in &policy.limits {
                let Numbers { count, window, .. } = limit.numbers.last().unwrap();
                writeln!(config, "[[{table}]]\nlimit = {count}").unwrap();
                if !matches!(limit.algorithm, Algorithm::Concurrency | Algorithm::Calendar) {
                    writeln!(config, "window = '{window}ms'").unwrap();
                }
            }
        }
        for (limiter, config) in self.limiters.iter().zip(configs) {
            limiter.reload(Config::from_toml(&config).unwrap()).unwrap();
        }
    }

    pub fn send(&self, intent: Intent) -> impl Future<Output = Visit> + use<> {
        let trace = Trace(Arc::new(Mutex::new(Visit { intent, ..Visit::default() })), self.start);
        self.traces.lock().unwrap().push(trace.clone());
        let call = self.router.get(&format!("/{}", intent.route)).from(&format!("192.0.2.{}", intent.client));
        let call = call.header("key", (intent.client / 2).to_string()).with(trace.clone());
        async move {
            let answer = timeout(Duration::from_millis(intent.patience.unwrap_or(1 << 30)), call).await.ok();
            let mut visit = trace.0.lock().unwrap();
            visit.ended = millis_since(trace.1);
            if let Some(answer) = answer {
                let parameter = |name: &str| {
                    answer
                        .header("ratelimit")?
                        .split(';')
                        .find_map(|parameter| parameter.strip_prefix(name)?.parse().ok())
                };
                visit.status = Some(answer.status);
                visit.retry_after = answer.header("retry-after").map(|seconds| seconds.parse().unwrap());
                visit.quota = parameter("r=").map(|remaining| (remaining, parameter("t=")));
            }
            visit.clone()
        }
    }

    pub fn visits(&self) -> Vec<Visit> {
        self.traces.lock().unwrap().iter().map(|trace| trace.0.lock().unwrap().clone()).collect()
    }

    pub fn left_over(&self) -> [isize; 3] {
        *self.gauges.0.lock().unwrap()
    }
}
