//! Whether cost grows with waiters, routes or policies.

use std::time::Instant;

use axum::{Router, routing::get};
use futures_util::FutureExt;
use ratelimit_benches::*;
use ratelimit_runtime::{Config, KeyedLimiter, Limit};

fn row(name: &str, unit: &str, sizes: [usize; 2], mut measure: impl FnMut(usize) -> f64) {
    let [small, large] = sizes.map(|size| race(5, vec![Box::new(|| measure(size))])[0]);
    println!("| {name} | {}: {small:.0} {unit} | {}: {large:.0} {unit} |", sizes[0], sizes[1]);
}

/// A request joins a queue of `waiters`, and leaves it again.
fn join_and_leave(waiters: usize) -> f64 {
    let limiter =
        KeyedLimiter::new(Limit::token_bucket(1, HOUR / 60).queue(20_000).max_wait(1000 * HOUR)).unwrap();
    _ = limiter.try_acquire(&()).unwrap();
    let mut queued: Vec<_> = (0..waiters).map(|_| Box::pin(limiter.acquire(&()))).collect();
    assert!(queued.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
    nanos_each(50_000, |_| assert!(limiter.acquire(&()).now_or_never().is_none()))
}

/// Tasks pass one permit along a queue of `waiters`.
async fn hand_over(waiters: usize) -> f64 {
    let limiter = KeyedLimiter::new(Limit::concurrency(1).queue(20_000)).unwrap();
    let start = Instant::now();
    let tasks = (0..waiters).map(|_| {
        let limiter = limiter.clone();
        tokio::spawn(async move {
            for _ in 0..100_000 / waiters {
                let _permit = limiter.acquire(&()).await.unwrap();
                tokio::task::yield_now().await;
            }
        })
    });
    futures_util::future::try_join_all(tasks).await.unwrap();
    start.elapsed().as_nanos() as f64 / 100_000.0
}

fn added_among(routes: usize) -> f64 {
    let app = (1..routes).fold(Router::new().route("/", get(annotated)), |app, route| {
        app.route(&format!("/{route}"), get(annotated))
    });
    let under = |count| {
        let limiter = builder().policy("p", bucket(count).per_ip()).build().unwrap();
        app.clone().layer(limiter.layer()).with_state(())
    };
    let mut strict = under(1);
    assert_eq!([0; 2].map(|_| send(&mut strict, request(1))), [200, 429]);
    let limited = crate::layer::runner(under(PLENTY), 200, request);
    let times = race(3, vec![limited, crate::layer::runner(under_empty_layer(), 200, request)]);
    times[0] - times[1]
}

fn config(policies: usize, limit: usize) -> Config {
    let policy = |name| {
        format!(
            "[policies.p{name}]\nalgorithm = 'token_bucket'\nlimit = {limit}\nwindow = '1h'\nper = 'ip'\n"
        )
    };
    Config::from_toml(&(0..policies).map(policy).collect::<String>()).unwrap()
}

fn reload_with_keys(keys: usize) -> f64 {
    let global = |limit| Config::from_toml(&format!("global.limit = {limit}")).unwrap();
    let limiter = builder().global(Limit::token_bucket(1, HOUR).per_ip()).build().unwrap();
    let mut app = routes().layer(limiter.layer()).with_state(());
    assert!((0..keys).all(|key| send(&mut app, request(key)) == 200));
    nanos_each(2, |round| limiter.reload(global(2 + round)).unwrap()) / 1000.0
}

pub fn run() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    heading("Growth", &["Work", "Small", "Large"]);
    row("Join and leave a queue, by waiters", "ns", [10, 10_000], |waiters| {
        let _timers = runtime.enter();
        join_and_leave(waiters)
    });
    row("Hand a permit to the next task, by waiters", "ns", [10, 10_000], |waiters| {
        runtime.block_on(hand_over(waiters))
    });
    row("Time added by an attribute, by routes", "ns", [1, 1000], added_among);
    row("`build`, by policies", "µs", [10, 1000], |policies| {
        let config = config(policies, 1);
        nanos_each(5, |_| drop(builder().config(config.clone()).build().unwrap())) / 1000.0
    });
    row("`from_toml` and `reload`, by policies", "µs", [10, 1000], |policies| {
        let limiter = builder().config(config(policies, 1)).build().unwrap();
        nanos_each(5, |round| limiter.reload(config(policies, 2 + round)).unwrap()) / 1000.0
    });
    row("`reload` of a limit, by its keys", "µs", [1000, 1_000_000], reload_with_keys);
}
