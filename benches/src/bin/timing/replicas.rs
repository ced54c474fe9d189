//! Busy API keys on several replicas, with Redis a millisecond away, beside trypema's hybrid limiter.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode},
    middleware::{Next, from_fn_with_state},
    response::IntoResponse,
};
use futures_util::{FutureExt, future::try_join_all};
use ratelimit_benches::*;
use ratelimit_runtime::{Key, Limit, OnOutage, RedisStore};
use tower::Service;
use trypema::{
    RateLimit, RateLimitDecision, RateLimiterBuilder, WindowSize, hybrid::HybridRateLimiterProvider,
    redis::RedisKey,
};

use crate::servers::{Server, url};

const IN_FLIGHT: usize = 16;

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    replicas: usize,
    keys: usize,
    /// Whether the nth key gets an nth of the first one's requests.
    is_skewed: bool,
    per_minute: u32,
    requests: usize,
    /// Between one sender's requests. With none, they go flat out.
    pause: Option<Duration>,
}

struct Sample {
    took: Duration,
    waited: bool,
    passed: bool,
}

async fn ours(port: u16, per_minute: u32) -> Router {
    // An outage then fails the run, rather than being timed.
    let store = RedisStore::connect(url(port)).await.unwrap().on_outage(OnOutage::Refuse);
    under_global(
        builder().store(store),
        Limit::sliding_window(per_minute.into(), HOUR / 60).per(Key::header("key")),
    )
}

async fn peer(port: u16, per_minute: u32) -> Router {
    let connection = trypema_redis::Client::open(url(port)).unwrap().get_connection_manager().await.unwrap();
    let provider = HybridRateLimiterProvider::builder(connection)
        .window_size(WindowSize::minutes_or_panic(1))
        .build()
        .unwrap();
    let rate = RateLimit::per_minute_or_panic(per_minute.into());
    let limit = move |State(provider): State<Arc<HybridRateLimiterProvider>>,
                      request: Request,
                      next: Next| async move {
        let key = RedisKey::try_from(request.headers()["key"].to_str().unwrap()).unwrap();
        match provider.absolute().inc(&key, &rate, 1).await.unwrap() {
            RateLimitDecision::Allowed => next.run(request).await,
            _ => StatusCode::TOO_MANY_REQUESTS.into_response(),
        }
    };
    routes().layer(from_fn_with_state(provider, limit)).with_state(())
}

async fn sender(mut apps: Vec<Router>, case: Case, seed: u64) -> Vec<Sample> {
    let (mut random, mut samples) = (fastrand::Rng::with_seed(seed), Vec::new());
    let keys: Vec<_> =
        (0..case.keys).map(|key| HeaderValue::try_from(format!("key-{key}")).unwrap()).collect();
    let mut pace = case.pause.map(tokio::time::interval);
    for _ in 0..case.requests / IN_FLIGHT {
        match &mut pace {
            Some(pace) => drop(pace.tick().await),
            None => tokio::task::consume_budget().await,
        }
        let key = if case.is_skewed {
            (case.keys as f64 + 1.0).powf(random.f64()) as usize - 1
        } else {
            random.usize(..case.keys)
        };
        let (mut request, start) = (request(0), Instant::now());
        request.headers_mut().insert("key", keys[key].clone());
        let mut response = apps[random.usize(..case.replicas)].call(request);
        let at_once = tokio::task::unconstrained(&mut response).now_or_never();
        let waited = at_once.is_none();
        let status = if let Some(response) = at_once { response } else { response.await }.unwrap().status();
        assert!(status == 200 || status == 429, "{status}");
        samples.push(Sample { took: start.elapsed(), waited, passed: status == 200 });
    }
    samples
}

/// Requests a second, the share that waited, two latencies, Redis's time for each, and how many passed.
fn measure(server: &Server, port: u16, case: Case, is_ours: bool) -> [f64; 6] {
    server.run(&["FLUSHALL"]);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut apps = Vec::new();
        for _ in 0..case.replicas {
            apps.push(if is_ours {
                ours(port, case.per_minute).await
            } else {
                peer(port, case.per_minute).await
            });
        }
        let (busy, start) = (server.busy(), Instant::now());
        let senders = (0..IN_FLIGHT as u64).map(|seed| tokio::spawn(sender(apps.clone(), case, seed)));
        let mut samples: Vec<_> = try_join_all(senders).await.unwrap().into_iter().flatten().collect();
        let (took, count) = (start.elapsed(), samples.len() as f64);
        let busy = server.busy() - busy;
        samples.sort_by_key(|sample| sample.took);
        let micros = |share: f64| samples[(count * share) as usize].took.as_secs_f64() * 1e6;
        let number = |wanted: fn(&Sample) -> bool| samples.iter().filter(|it| wanted(it)).count() as f64;
        [
            count / took.as_secs_f64(),
            100.0 * number(|it| it.waited) / count,
            micros(0.5),
            micros(0.99),
            busy.as_secs_f64() * 1e6 / count,
            number(|it| it.passed),
        ]
    })
}

pub fn run() {
    let server = Server::start(&[]);
    let port = server.far_away();
    let flat_out = Case {
        name: "Flat out",
        replicas: 3,
        keys: 40,
        is_skewed: false,
        per_minute: PLENTY,
        requests: 400_000,
        pause: None,
    };
    let paced = Case {
        name: "100 a second a key",
        per_minute: 60_000,
        requests: 20_000,
        pause: Some(Duration::from_millis(4)),
        ..flat_out
    };
    let over = Case {
        name: "30,000 to one key, limit 5,000",
        keys: 1,
        per_minute: 5000,
        requests: 30_000,
        ..flat_out
    };
    let columns = [
        "Work",
        "Replicas",
        "Limiter",
        "Requests a second",
        "Waited",
        "Median (µs)",
        "99% (µs)",
        "Redis (µs a request)",
        "Passed",
    ];
    heading("Busy keys", &columns);
    for case in [
        flat_out,
        Case { name: "Flat out, skewed", is_skewed: true, ..flat_out },
        Case { replicas: 30, ..flat_out },
        paced,
        Case { name: "The same, skewed", is_skewed: true, per_minute: 600_000, ..paced },
        Case { replicas: 30, ..paced },
        over,
        Case { replicas: 30, ..over },
    ] {
        let rounds = if case.pause.is_some() { 1 } else { 3 };
        let rounds: Vec<_> =
            (0..rounds).map(|_| [false, true].map(|is_ours| measure(&server, port, case, is_ours))).collect();
        for (contender, limiter) in ["trypema", "Ours"].into_iter().enumerate() {
            let mut results: Vec<_> = rounds.iter().map(|round| round[contender]).collect();
            results.sort_by(|one, other| one[0].total_cmp(&other[0]));
            let [rate, waited, median, slow, redis, passed] = results[results.len() / 2];
            let Case { name, replicas, .. } = case;
            println!(
                "| {name} | {replicas} | {limiter} | {rate:.0} | {waited:.1}% | {median:.1} | {slow:.0} | {redis:.2} | {passed} |"
            );
        }
    }
}
