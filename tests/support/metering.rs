//! What every store must do for an API that is paid for. It is included like `behaviour.rs`.

use std::time::{Duration, SystemTime};

use axum::{Extension, Router, extract::Path, http::StatusCode, routing::get};
use ratelimit_runtime::{
    Builder, Config, Key, Limit, ManualKey, Period, Policy, PolicyHandle, QuotaHeaders, RateLimiter,
    Reservation, enable_rate_limiting,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::builder;
use crate::support::{Call, Client, DAY, MINUTE, timed};

const TRILLION: u64 = 1_000_000_000_000;

/// Hands its reservation to the test, as it might to a stream or a task.
#[enable_rate_limiting("requests")]
#[enable_rate_limiting("tokens", cost = estimate)]
async fn complete(
    reservation: Reservation,
    Extension(outbox): Extension<UnboundedSender<Reservation>>,
    Path((estimate, status)): Path<(u64, u16)>,
) -> StatusCode {
    outbox.send(reservation).unwrap();
    StatusCode::from_u16(status).unwrap()
}

#[enable_rate_limiting("tokens", cost = 10)]
async fn at_once(reservation: Reservation, Path((used, status)): Path<(u64, u16)>) -> StatusCode {
    reservation.settle(used);
    StatusCode::from_u16(status).unwrap()
}

struct Gateway {
    limiter: RateLimiter,
    app: Router,
    inbox: UnboundedReceiver<Reservation>,
}

impl Gateway {
    fn new(builder: Builder, requests: Policy, tokens: Policy) -> Self {
        let builder =
            builder.check_only(module_path!()).policy("requests", requests).policy("tokens", tokens);
        let (limiter, (outbox, inbox)) = (builder.build().unwrap(), unbounded_channel::<Reservation>());
        let app = Router::new()
            .route("/{estimate}/{status}", get(complete))
            .route("/now/{used}/{status}", get(at_once));
        Self { app: app.layer(Extension(outbox)).layer(limiter.layer()), limiter, inbox }
    }

    fn get(&self, path: &str) -> Call {
        self.app.get(path).header("key", "ada")
    }

    async fn reserve(&mut self, estimate: u64) -> Reservation {
        assert_eq!(self.get(&format!("/{estimate}/200")).status().await, 200);
        self.inbox.recv().await.unwrap()
    }

    fn handle(&self, policy: &str) -> PolicyHandle {
        self.limiter.handle(policy).unwrap()
    }

    async fn used(&self, policy: &str) -> u64 {
        self.handle(policy).usage("ada").await.unwrap()[0].used
    }
}

fn key() -> Key {
    Key::header("key")
}

/// Nothing comes back while a test runs, unless a year begins just then.
fn slow(count: u64) -> [Limit; 4] {
    let [fixed, sliding, _] = timed(count, 300 * DAY);
    [
        fixed,
        sliding,
        Limit::token_bucket(count.min(200), 300 * DAY).burst(count),
        Limit::calendar(count, Period::Year),
    ]
}

#[tokio::test]
async fn an_estimate_is_held_until_it_is_settled_for_less_or_for_more() {
    for limit in slow(100) {
        let mut gateway = Gateway::new(builder().await, slow(9)[0].per(key()), limit.per(key()));
        let (first, second) = (gateway.reserve(60).await, gateway.reserve(30).await);
        assert_eq!(gateway.get("/11/200").status().await, 429, "{limit}");
        first.settle(5);
        drop(second);
        assert_eq!(gateway.used("tokens").await, 35, "{limit}");
        gateway.reserve(1).await.settle(200);
        assert_eq!((gateway.used("tokens").await, gateway.used("requests").await), (235, 3), "{limit}");
        assert!(gateway.get("/1/200").await.retry_after().is_some(), "{limit}");
    }
}

#[tokio::test]
async fn under_count_if_it_is_settled_only_if_the_response_counts() {
    let served = slow(100)[0].per(key()).count_if(|response| response.status() == 200);
    let mut gateway = Gateway::new(builder().await, Policy::unlimited(), served);
    assert_eq!(
        (gateway.get("/now/7/200").status().await, gateway.get("/now/50/502").status().await),
        (200, 502)
    );
    gateway.reserve(40).await.settle(20);
    assert_eq!(gateway.get("/40/502").status().await, 502);
    gateway.inbox.recv().await.unwrap().settle(30);
    assert_eq!(gateway.used("tokens").await, 27);
}

#[tokio::test]
async fn a_reservation_keeps_its_concurrency_permits_past_the_response() {
    let one = || Limit::concurrency(1).per(key());
    for (global, own) in [(one(), Policy::unlimited()), (Policy::unlimited(), one())] {
        let mut gateway = Gateway::new(builder().await.global(global), own, Policy::unlimited());
        let socket = gateway.reserve(1).await;
        assert_eq!(gateway.get("/1/200").await.retry_after(), None);
        drop(socket);
        drop(gateway.reserve(1).await);
    }
}

#[tokio::test]
async fn a_trillion_is_counted_exactly() {
    let [fixed, sliding, _, calendar] = slow(TRILLION);
    for limit in [fixed, sliding, calendar] {
        let mut gateway = Gateway::new(builder().await, Policy::unlimited(), limit.per(key()));
        gateway.reserve(TRILLION).await.settle(TRILLION - 2);
        assert_eq!(
            (gateway.get("/3/200").status().await, gateway.get("/1/200").passes_of(3).await),
            (429, 2),
            "{limit}"
        );
        assert_eq!(gateway.used("tokens").await, TRILLION, "{limit}");
    }
}

#[tokio::test]
async fn a_limit_of_zero_suspends_a_customer_and_keeps_their_usage() {
    for (place, limit) in slow(100).into_iter().chain([Limit::concurrency(9)]).enumerate() {
        let mut gateway = Gateway::new(builder().await, Policy::unlimited(), limit.queue(5).per(key()));
        drop(gateway.reserve(30).await);
        gateway.limiter.reload(Config::from_toml("policies.tokens.limit = 0").unwrap()).unwrap();
        assert_eq!(gateway.get("/1/200").await.retry_after(), None, "{limit}");
        gateway.limiter.reload(Config::default()).unwrap();
        assert_eq!(gateway.used("tokens").await, if place < 4 { 30 } else { 0 }, "{limit}");
    }
    for limit in [Limit::token_bucket(0, MINUTE).burst(9), Limit::calendar(0, Period::Month)] {
        let builder = builder().await.quota_headers(QuotaHeaders::IetfDraft10);
        let answer = Gateway::new(builder, Policy::plan(move |_| limit.per(key())), Policy::unlimited())
            .get("/1/200")
            .await;
        assert_eq!(
            (answer.retry_after(), answer.header("ratelimit")),
            (None, Some(r#""requests";r=0"#)),
            "{limit}"
        );
    }
}

#[tokio::test]
async fn usage_lists_every_limit_as_it_was_declared_and_spends_nothing() {
    let own = |limit: Limit| limit.per(key());
    let plan = Policy::plan_for(move |(): &()| Limit::concurrency(3).named("chosen").for_everyone());
    let policy = own(slow(9)[3].named("yearly"))
        .and(own(Limit::concurrency(2).queue(1)))
        .and(own(slow(5)[0].named("short")));
    let mut gateway = Gateway::new(builder().await, policy, plan.anonymous(Policy::unlimited()));
    let _held = gateway.reserve(1).await;
    for _ in 0..2 {
        let usage = gateway.handle("requests").usage("ada").await.unwrap();
        let seen: Vec<_> =
            usage.iter().map(|it| (&*it.name, it.limit, it.remaining, it.resets_in.is_some())).collect();
        assert_eq!(seen, [("yearly", 9, 8, true), ("requests", 2, 1, false), ("short", 5, 4, true)]);
        assert!(usage[2].resets_in.unwrap().abs_diff(300 * DAY) < MINUTE);
        assert!(usage[2].resets_at.unwrap() > SystemTime::now() + 300 * DAY - Duration::from_secs(60));
        let json = serde_json::to_value(&usage).unwrap();
        assert!(
            json[0]["used"] == 1 && json[0]["resets_at"].is_u64() && json[1]["resets_in"].is_null(),
            "{json}"
        );
    }
    let chosen = gateway.handle("tokens").usage(ManualKey::of(&())).await.unwrap();
    assert_eq!((&*chosen[0].name, chosen[0].remaining), ("chosen", 3));
}

#[tokio::test]
async fn a_calendar_quota_keeps_its_usage_through_another_zone_count_or_period() {
    let mut gateway = Gateway::new(builder().await, Policy::unlimited(), slow(100)[3].per(key()));
    let earlier = gateway.reserve(60).await;
    for change in ["time_zone = 'Asia/Tokyo'", "limit = 70", "starting_at = 2020-02-29", "period = 'month'"] {
        gateway.limiter.reload(Config::from_toml(&format!("policies.tokens.{change}")).unwrap()).unwrap();
        assert_eq!(gateway.used("tokens").await, 60, "{change}");
    }
    earlier.settle(10);
    assert_eq!(gateway.used("tokens").await, 10);
}

#[tokio::test]
async fn a_settlement_reaches_the_limit_that_a_new_plan_has_in_place_of_the_old() {
    let [fixed, _, bucket, calendar] = slow(1000);
    let changes = [
        (Limit::calendar(1000, Period::Month), calendar),
        (Limit::fixed_window(1000, DAY), fixed),
        (fixed, bucket),
    ];
    for ((old, new), used) in changes.into_iter().flat_map(|change| [(change, 10), (change, 900)]) {
        let plan =
            Policy::plan_for(move |is_new: &bool| if *is_new { new } else { old }.per(Key::value("user", 7)));
        let handle = Gateway::new(builder().await, Policy::unlimited(), plan).handle("tokens");
        let reservation = handle.acquire_with_cost(ManualKey::of(&false), 500).await.unwrap();
        drop(handle.acquire(ManualKey::of(&true)).await.unwrap());
        reservation.settle(used);
        assert_eq!(handle.usage(ManualKey::of(&true)).await.unwrap()[0].used, used + 1, "{old} to {new}");
    }
}

#[tokio::test]
async fn it_never_reaches_an_unrelated_limit() {
    let (brief, long) = (Limit::fixed_window(1000, MINUTE / 600), slow(1000)[3]);
    let plan =
        Policy::plan_for(move |is_new: &bool| if *is_new { long } else { brief }.per(Key::value("user", 7)));
    let handle = Gateway::new(builder().await, Policy::unlimited(), plan).handle("tokens");
    let reservation = handle.acquire_with_cost(ManualKey::of(&false), 500).await.unwrap();
    tokio::time::sleep(MINUTE / 300).await;
    drop(handle.acquire_with_cost(ManualKey::of(&true), 700).await.unwrap());
    reservation.refund();
    assert_eq!(handle.usage(ManualKey::of(&true)).await.unwrap()[0].used, 700);
}

#[tokio::test]
async fn it_holds_when_a_reload_is_taken_back() {
    let mut gateway = Gateway::new(builder().await, Policy::unlimited(), slow(1000)[3].per(key()));
    let reservation = gateway.reserve(500).await;
    gateway.limiter.reload(Config::from_toml("policies.tokens.period = 'month'").unwrap()).unwrap();
    assert_eq!(gateway.used("tokens").await, 500);
    reservation.settle(10);
    gateway.limiter.reload(Config::default()).unwrap();
    assert_eq!(gateway.used("tokens").await, 10);
}

#[tokio::test]
async fn a_buckets_debt_outlasts_a_change_of_its_count() {
    let mut gateway =
        Gateway::new(builder().await, Policy::unlimited(), Limit::token_bucket(100, DAY).per(key()));
    gateway.reserve(1).await.settle(5000);
    for (count, used) in [(101, 5000), (50, 4949)] {
        gateway
            .limiter
            .reload(Config::from_toml(&format!("policies.tokens.limit = {count}")).unwrap())
            .unwrap();
        assert_eq!(gateway.used("tokens").await, used);
    }
}

#[tokio::test]
async fn the_wait_is_for_the_requests_whole_cost() {
    let mut gateway =
        Gateway::new(builder().await, Policy::unlimited(), Limit::token_bucket(24, DAY).per(key()));
    drop(gateway.reserve(24).await);
    assert!((43_190..=43_200).contains(&gateway.get("/12/200").await.retry_after().unwrap()));
    assert_eq!(gateway.get("/25/200").await.retry_after(), None);
}
