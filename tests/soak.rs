//! Every feature at once over real sockets, while clients vanish, user code panics, the config is
//! reloaded and Redis restarts. `SOAK_SECONDS` sets how long it runs.
#![allow(dead_code, reason = "it uses only part of the shared modules")]

#[path = "external/process.rs"]
mod process;
#[path = "external/redis.rs"]
mod redis;
mod support;

use std::{
    alloc::System,
    env, io,
    net::SocketAddr,
    sync::atomic::{AtomicIsize, Ordering::SeqCst},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    http::{Uri, request::Parts},
    routing::get,
};
use futures_util::{StreamExt, future::join_all, stream};
use ratelimit_runtime::{
    Clock, Config, Event, Key, Limit, Observer, Policy, Proxy, QueueOrder, QuotaHeaders, RateLimiter,
    RedisStore, disable_rate_limiting, enable_rate_limiting,
};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    runtime::Handle,
    time::{Instant, sleep, timeout},
};

use crate::{
    process::eventually,
    redis::Redis,
    support::{MINUTE, SECOND},
};

const CONNECTIONS: u64 = 2000;
const SLOTS: isize = 8;
const QUOTA: isize = 50;
const PATHS: [&str; 7] = ["/slots", "/slots?handler", "/stream", "/plan", "/quota", "/health", "/missing"];
const FAULTS: [&str; 12] = ["key", "cost", "plan", "count", "rejected", "", "", "", "", "", "", ""];

static RUNNING: AtomicIsize = AtomicIsize::new(0);
static MOST_RUNNING: AtomicIsize = AtomicIsize::new(0);
static QUOTA_USED: AtomicIsize = AtomicIsize::new(0);
/// Permits, waiters and keys that the observer has seen come and not yet go.
static OUTSTANDING: [AtomicIsize; 3] = [const { AtomicIsize::new(0) }; 3];
static QUEUED: AtomicIsize = AtomicIsize::new(0);

struct Tally;

impl Observer for Tally {
    fn observe(&self, event: &Event<'_>) {
        let (what, change) = match event {
            Event::PermitTaken { .. } => (0, 1),
            Event::PermitReleased { .. } => (0, -1),
            Event::Queued { .. } => (1, 1),
            Event::Dequeued { .. } => (1, -1),
            Event::Keys { growth, .. } => (2, *growth),
            _ => return,
        };
        QUEUED.fetch_add(isize::from((what, change) == (1, 1)), SeqCst);
        OUTSTANDING[what].fetch_add(change, SeqCst);
    }
}

/// Unwinds like a panic, without printing.
fn fail_if(is_asked: bool) {
    if is_asked {
        std::panic::resume_unwind(Box::new(()));
    }
}

fn fail_in(place: &str, request: &Parts) {
    fail_if(request.headers["fault"] == place);
}

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, SeqCst);
    }
}

#[enable_rate_limiting("slots", "rate")]
async fn slots(uri: Uri) {
    MOST_RUNNING.fetch_max(RUNNING.fetch_add(1, SeqCst) + 1, SeqCst);
    let _running = Running;
    sleep(Duration::from_millis(5)).await;
    fail_if(uri.query().is_some());
}

#[enable_rate_limiting("streams", "rate")]
async fn endless() -> Body {
    Body::from_stream(stream::iter([io::Result::Ok("start")]).chain(stream::pending()))
}

#[enable_rate_limiting("plan")]
async fn planned(request: Parts) -> [(&'static str, String); 1] {
    [("fault", request.headers["fault"].to_str().unwrap().into())]
}

#[enable_rate_limiting("quota")]
async fn quota() {
    QUOTA_USED.fetch_add(1, SeqCst);
}

#[disable_rate_limiting]
async fn health() {}

fn limiter(store: RedisStore) -> RateLimiter {
    let key = Key::from_fn(|request| {
        fail_in("key", request);
        request.headers["x-forwarded-for"].to_str().ok().map(String::from)
    });
    let rate = Limit::sliding_window(50, SECOND).per(key).cost(|request| {
        fail_in("cost", request);
        2
    });
    let plan = Policy::plan(|request| {
        fail_in("plan", request);
        Limit::token_bucket(200, SECOND).queue(100).for_everyone().and(Limit::concurrency(2).per_ip())
    });
    let counts = |response: &axum::response::Response| {
        fail_if(response.headers().get("fault").is_some_and(|fault| fault == "count"));
        response.headers().get("fault").is_some_and(axum::http::HeaderValue::is_empty)
    };
    let streams = Limit::concurrency(20).queue(100).queue_order(QueueOrder::NewestFirst);
    RateLimiter::builder()
        .global(Limit::token_bucket(100, SECOND).max_keys(500).per_ip().local())
        .policy("slots", Limit::concurrency(SLOTS as u64).queue(200).max_wait(SECOND).for_everyone().local())
        .policy("streams", streams.for_everyone())
        .policy("rate", rate.and(Limit::fixed_window(1, SECOND).per_ip().report_only()))
        .policy("plan", plan.count_if(counts))
        .policy("quota", Limit::fixed_window(QUOTA as u64, 60 * MINUTE).for_everyone())
        .proxy(Proxy::hops("x-forwarded-for", 1))
        .quota_headers(QuotaHeaders::IetfDraft12)
        .on_rejected(async |rejection, request| {
            fail_in("rejected", &request);
            rejection
        })
        .observer(Tally)
        // So that its sweeps are among the tasks that are counted.
        .clock(Clock::tokio())
        .store(store.lease(SECOND))
        .build()
        .unwrap()
}

/// Sends requests until `end`, and hangs up on each after its first bytes or a random time.
async fn client(seed: u64, server: SocketAddr, end: Instant) {
    let mut random = fastrand::Rng::with_seed(seed);
    while Instant::now() < end {
        sleep(Duration::from_millis(random.u64(..1000))).await;
        let (path, fault, client) =
            (random.choice(PATHS).unwrap(), random.choice(FAULTS).unwrap(), random.u16(..5000));
        let request = format!(
            "GET {path} HTTP/1.1\r\nhost: test\r\nfault: {fault}\r\nx-forwarded-for: 2001:db8:{client}::1\r\n\r\n"
        );
        let mut socket = TcpStream::connect(server).await.unwrap();
        // So that a long run does not use up the ports.
        socket.set_zero_linger().unwrap();
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut status = [0; 12];
        if let Ok(Ok(_)) =
            timeout(Duration::from_millis(random.u64(..600)), socket.read_exact(&mut status)).await
        {
            let expected: &[&str] = if path == "/health" { &["200"] } else { &["200", "404", "429"] };
            assert!(
                expected.iter().any(|code| status.ends_with(code.as_bytes())),
                "{path}: {}",
                status.escape_ascii()
            );
            sleep(Duration::from_millis(random.u64(..100))).await;
        }
    }
}

/// Returns how many times it restarted Redis.
async fn disturb(limiter: &RateLimiter, redis: &mut Redis, end: Instant) -> isize {
    let (mut restarts, mut round) = (0, 0);
    while Instant::now() < end {
        sleep(SECOND / 4).await;
        round += 1;
        let algorithm = ["fixed_window", "sliding_window", "token_bucket"][round % 3];
        let config = format!(
            "global.algorithm = '{algorithm}'\npolicies.rate.algorithm = '{algorithm}'\npolicies.streams.limit = {}",
            10 + round % 20
        );
        limiter.reload(Config::from_toml(&config).unwrap()).unwrap();
        if round % 7 == 0 {
            redis.restart();
            restarts += 1;
        }
    }
    restarts
}

#[test]
fn nothing_leaks_and_nothing_passes_beyond_the_stated_bounds() {
    let seconds = env::var("SOAK_SECONDS").map_or(8, |seconds| seconds.parse().unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _entered = runtime.enter();
    let mut redis = Redis::start(&[]);
    let limiter = limiter(runtime.block_on(RedisStore::connect(redis.url())).unwrap());
    let routes =
        Router::new().route("/slots", get(slots)).route("/stream", get(endless)).route("/plan", get(planned));
    let app = routes.route("/quota", get(quota)).route("/health", get(health)).layer(limiter.layer());
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let server = socket.local_addr().unwrap();
    runtime.spawn(axum::serve(socket.listen(4096).unwrap(), app.into_make_service()).into_future());
    let tasks = Handle::current().metrics().num_alive_tasks();

    let mut restarts = 0;
    let mut half = || {
        runtime.block_on(async {
            let end = Instant::now() + Duration::from_secs(seconds) / 2;
            let clients = join_all((0..CONNECTIONS).map(|seed| client(seed, server, end)));
            restarts += tokio::join!(clients, disturb(&limiter, &mut redis, end)).1;
            let outstanding = || OUTSTANDING.each_ref().map(|count| count.load(SeqCst));
            // The quota's one key may be in memory, with a task to sweep it.
            let is_quiet = || {
                matches!(outstanding(), [0, 0, 0 | 1])
                    && Handle::current().metrics().num_alive_tasks() <= tasks + 1
            };
            eventually("every permit, waiter, key and task is gone", async || is_quiet()).await;
            eventually("Redis holds only the quota", async || {
                redis.keys().iter().all(|key| key.contains(":quota:"))
            })
            .await;
        });
    };
    // Of all threads, since the store's own frees much that this one allocates.
    let heap = || HEAP.stats().bytes_allocated.saturating_sub(HEAP.stats().bytes_deallocated);
    let mut heap_after_half = || {
        half();
        // Idle views go every five seconds.
        runtime.block_on(sleep(6 * SECOND));
        heap()
    };
    let (first, second) = (heap_after_half(), heap_after_half());

    assert!(second < first + 500_000, "the first half left {first} bytes in use, and the second {second}");
    assert_eq!(MOST_RUNNING.load(SeqCst), SLOTS);
    assert!(restarts > 0 && QUEUED.load(SeqCst) > 100);
    // Once in Redis, once more for each time that it forgot, and once locally.
    assert!((QUOTA..=QUOTA * (restarts + 2)).contains(&QUOTA_USED.load(SeqCst)));
    for name in ["slots", "streams"] {
        let free = runtime.block_on(limiter.handle(name).unwrap().peek("")).unwrap().unwrap();
        assert_eq!(free.remaining, free.limit, "{name}");
    }
    println!("{restarts} restarts, {QUEUED:?} waits, {first} and then {second} bytes in use");
}
