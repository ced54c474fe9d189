//! What every store must do for bans, blocks, overrides and the admin API. It is included like `behaviour.rs`.

use std::time::{Duration, SystemTime};

use axum::{
    Router,
    http::{Method, StatusCode, request::Parts},
    routing::get,
};
use ratelimit_runtime::{
    Builder, Config, Key, Limit, ManualKey, Override, OverrideError, Policy, PolicyHandle, RateLimiter,
    Reason,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::builder;
use crate::support::{Admin, Call, Client, DAY, HOUR, MINUTE, SECOND, ok, passes, timed};

struct Shop {
    app: Router,
    handle: PolicyHandle,
    limiter: RateLimiter,
}

impl Shop {
    async fn new(policy: Policy) -> Self {
        Self::of(builder().await.global(policy))
    }

    fn of(builder: Builder) -> Self {
        let limiter = builder.check_only(module_path!()).build().unwrap();
        let app = Router::new()
            .route("/", get(ok))
            .route("/wrong", get(async || StatusCode::UNAUTHORIZED))
            .nest("/admin", limiter.admin(|_| Some("olga".into())));
        Self { app: app.layer(limiter.layer()), handle: limiter.handle("global").unwrap(), limiter }
    }

    fn by(&self, user: &str) -> Call {
        self.app.get("/").header("user", user)
    }
}

fn by_user(limit: Limit) -> Policy {
    limit.per(Key::header("user"))
}

/// The same limit, declared and from a plan.
fn both_ways(limit: Limit) -> [Policy; 2] {
    let plan = move |request: &Parts| {
        limit.per(Key::value("user", request.headers.get("user").map_or("", |it| it.to_str().unwrap())))
    };
    [by_user(limit), Policy::plan(plan)]
}

#[tokio::test]
async fn bans_escalate_outlast_the_window_and_ignore_retries() {
    let shop = Shop::new(by_user(Limit::sliding_window(1, SECOND / 5)).ban([SECOND, HOUR])).await;
    assert_eq!(shop.by("ann").times(2).await, [200, 429]);
    sleep(SECOND * 2 / 5).await;
    assert_eq!(shop.by("ann").passes_of(5).await, 0);
    assert_eq!(shop.by("ann").await.retry_after(), Some(1));
    assert_eq!(shop.by("bob").status().await, 200);
    sleep(SECOND * 7 / 10).await;
    assert_eq!(shop.by("ann").status().await, 200);
    assert_eq!(shop.by("ann").await.retry_after(), Some(3600));
    assert_eq!(shop.handle.acquire("ann").await.unwrap_err().reason(), Reason::Banned);

    shop.handle.reset("ann").await.unwrap();
    assert_eq!(shop.by("ann").status().await, 200);
    assert_eq!(shop.by("ann").await.retry_after(), Some(1));
}

#[tokio::test]
async fn offences_are_forgotten_after_a_quiet_spell() {
    let shop =
        Shop::new(by_user(Limit::sliding_window(1, SECOND / 5)).ban([SECOND / 4, SECOND * 6 / 5])).await;
    assert_eq!(shop.by("ann").times(2).await, [200, 429]);
    sleep(SECOND * 3 / 2).await;
    assert_eq!(shop.by("ann").status().await, 200);
    assert_eq!(shop.by("ann").await.retry_after(), Some(1));
}

#[tokio::test]
async fn a_parallel_burst_is_one_offence_and_a_longer_window_is_still_told() {
    for (window, wait) in [(MINUTE, 600), (HOUR, 3600)] {
        let shop = Shop::new(by_user(Limit::fixed_window(3, window)).ban([10 * MINUTE, DAY])).await;
        assert_eq!(passes(&shop.by("ann").at_once(50).await), 3);
        let told = shop.by("ann").await.retry_after().unwrap();
        assert!((wait - 10..=wait).contains(&told), "{told}");
    }
}

#[tokio::test]
async fn only_failed_logins_lead_to_a_ban() {
    let policy = Limit::sliding_window(2, MINUTE).per_ip().count_if(|it| it.status() == 401).ban([HOUR]);
    let shop = Shop::new(policy).await;
    assert_eq!(passes(&shop.app.get("/").at_once(10).await), 10);
    assert_eq!(shop.app.get("/wrong").times(2).await, [401, 401]);
    assert_eq!(shop.app.get("/").await.retry_after(), Some(3600));
}

#[tokio::test]
async fn a_block_is_told_spends_nothing_and_ends() {
    let shop = Shop::new(by_user(Limit::fixed_window(2, DAY))).await;
    shop.handle.block("ann", HOUR).await.unwrap();
    shop.handle.block("ann", SECOND).await.unwrap();
    shop.handle.block("bob", SECOND / 2).await.unwrap();
    assert_eq!(shop.by("ann").await.retry_after(), Some(3600));
    assert_eq!(shop.handle.usage("ann").await.unwrap()[0].remaining, 0);
    assert_eq!(shop.by("bob").passes_of(3).await, 0);
    sleep(SECOND * 3 / 5).await;
    assert_eq!(shop.by("bob").passes_of(3).await, 2);
    shop.handle.reset("ann").await.unwrap();
    assert_eq!(shop.by("ann").passes_of(3).await, 2);
}

#[tokio::test]
async fn a_queue_waits_out_a_block_on_an_outbound_limit() {
    let shop = Shop::new(Limit::token_bucket(100, SECOND).queue(5).for_everyone()).await;
    let start = tokio::time::Instant::now();
    shop.handle.block("", SECOND / 2).await.unwrap();
    drop(shop.handle.acquire("").await.unwrap());
    assert!(start.elapsed() >= Duration::from_millis(480));
}

#[tokio::test]
async fn overrides_keep_usage_apply_over_plans_and_touch_nobody_else() {
    for policy in timed(3, DAY).into_iter().flat_map(both_ways) {
        let limiter = builder().await.check_only(module_path!()).global(policy).build().unwrap();
        let app = Router::new().route("/", get(ok)).nest("/admin", limiter.admin(|_| Some("olga".into())));
        let app = app.layer(limiter.layer());
        let passes = |user, count| app.get("/").header("user", user).passes_of(count);
        let order = async |action, mut order: Value| {
            (order["policy"], order["key"]) = ("global".into(), "ann".into());
            assert_eq!(app.order(action, &order).await.0, 204);
        };
        assert_eq!(passes("ann", 4).await, 3);
        order("override", json!({ "limit": 5 })).await;
        assert_eq!((passes("ann", 4).await, passes("bob", 4).await), (2, 3));
        order("override", json!({ "unlimited": true })).await;
        assert_eq!(passes("ann", 20).await, 20);
        order("clear-overrides", json!({})).await;
        assert_eq!(passes("ann", 1).await, 0);
        order("reset", json!({})).await;
        assert_eq!((passes("ann", 4).await, passes("bob", 1).await), (3, 0));
    }
}

#[tokio::test]
async fn an_override_names_a_limit_and_ends_on_time() {
    let daily = by_user(Limit::fixed_window(2, DAY).named("daily"));
    let shop = Shop::new(by_user(Limit::sliding_window(9, HOUR)).and(daily)).await;
    let set = |numbers| shop.handle.set_override("ann", numbers);
    assert_eq!(set(Override::limit(5).named("weekly")).await, Err(OverrideError::NoSuchLimit));
    assert_eq!(set(Override::limit(5).burst(2)).await, Err(OverrideError::Impossible));
    set(Override::limit(5).named("daily").until(SystemTime::now() + SECOND)).await.unwrap();
    assert_eq!(shop.by("ann").passes_of(4).await, 4);
    sleep(SECOND * 6 / 5).await;
    assert_eq!(shop.by("ann").status().await, 429);
    let usage = shop.handle.usage("ann").await.unwrap();
    assert_eq!(usage.iter().map(|it| (it.limit, it.used)).collect::<Vec<_>>(), [(9, 4), (2, 4)]);
}

#[tokio::test]
async fn a_config_bans_and_overrides() {
    let text = r#"
        [global]
        ban = ["2d"]
        [[overrides]]
        policy = "global"
        key = "ann"
        limit = 4
    "#;
    let builder = builder().await.global(by_user(Limit::fixed_window(1, DAY)));
    let shop = Shop::of(builder.config(Config::from_toml(text).unwrap()));
    assert_eq!((shop.by("ann").passes_of(4).await, shop.by("bob").passes_of(1).await), (4, 1));
    assert_eq!(shop.by("ann").await.retry_after(), Some(2 * 86_400));
    let rulings = &shop.app.overview().await["rulings"];
    assert_eq!((&rulings[0]["type"], &rulings[1]["in_config"]), (&json!("ban"), &json!(true)));
}

#[tokio::test]
async fn a_secret_key_is_never_shown_yet_is_found_and_acted_on() {
    for policy in both_ways(Limit::fixed_window(2, DAY)) {
        let limiter = builder().await.check_only(module_path!()).global(policy).build().unwrap();
        let app = Router::new().route("/", get(ok)).nest("/admin", limiter.admin(|_| Some("olga".into())));
        let app = app.layer(limiter.layer());
        let call = app.get("/").header("user", "sk-secret");
        assert_eq!(call.clone().passes_of(5).await, 2);
        let overview = app.overview().await;
        let listed = &overview["most_refused"][0];
        assert_eq!((&listed["admitted"], &listed["refused"]), (&json!(2), &json!(3)));
        let (_, found) = app.order("lookup", &json!({ "policy": "global", "key": "sk-secret" })).await;
        assert_eq!(found[0]["id"], listed["id"]);
        assert!(!format!("{overview}{found}").contains("secret"));

        let order = json!({ "policy": "global", "id": listed["id"], "kind": listed["kind"] });
        assert_eq!(app.order("reset", &order).await.0, 204);
        assert_eq!(call.passes_of(5).await, 2);
    }
}

#[tokio::test]
async fn a_secret_given_by_hand_is_not_shown_as_another_limits_readable_key() {
    let text = "[[overrides]]\npolicy = 'global'\nkey = 'sk-secret-1'\nlimit = 4";
    let by_team = Limit::fixed_window(99, DAY).per(Key::header("team").readable());
    let builder = builder().await.global(by_user(Limit::fixed_window(1, DAY)).and(by_team));
    let shop = Shop::of(builder.config(Config::from_toml(text).unwrap()));
    shop.handle.block("sk-secret-2", HOUR).await.unwrap();
    drop(shop.handle.acquire("sk-secret-3").await.unwrap());
    let overview = shop.app.overview().await;
    assert!(overview["ruled_keys"] == 2 && !overview.to_string().contains("secret"), "{overview}");
}

#[tokio::test]
async fn a_block_prevails_over_an_override_that_lifts_every_limit() {
    let shop = Shop::new(by_user(Limit::fixed_window(2, DAY))).await;
    shop.handle.set_override("ann", Override::unlimited()).await.unwrap();
    shop.handle.block("ann", HOUR).await.unwrap();
    assert_eq!(shop.by("ann").status().await, 429);
}

#[tokio::test]
async fn a_ruling_on_one_caller_never_falls_on_everyone() {
    #[derive(Clone)]
    struct Partner;
    let common = || Limit::fixed_window(3, DAY).for_everyone();
    let shop = Shop::new(common().and(Policy::plan_for(|_: &Partner| Policy::unlimited()))).await;
    assert!(shop.handle.block(ManualKey::of(&Partner), HOUR).await.is_err());
    let lifted = shop.handle.set_override(ManualKey::of(&Partner), Override::unlimited()).await;
    assert_eq!(lifted, Err(OverrideError::NoSuchLimit));
    assert_eq!(shop.app.get("/").with(Partner).passes_of(9).await, 3);

    let shop = Shop::new(common()).await;
    for (key, status, passes) in [("acme", 404, 1), ("everyone", 204, 0)] {
        let order = json!({ "policy": "global", "key": key, "seconds": 60 });
        assert_eq!(
            (shop.app.order("block", &order).await.0, shop.by("ann").passes_of(1).await),
            (status, passes)
        );
    }
}

#[tokio::test]
async fn an_unnamed_override_is_for_the_first_limit_on_its_key_whatever_the_request() {
    let writes = by_user(Limit::fixed_window(1, HOUR)).methods([Method::POST]);
    let policy = Limit::fixed_window(99, DAY).per_ip().and(writes).and(by_user(Limit::fixed_window(10, DAY)));
    let shop = Shop::new(policy).await;
    shop.handle.set_override("ann", Override::limit(2)).await.unwrap();
    assert_eq!(shop.app.post("/").header("user", "ann").times(3).await, [405, 405, 429]);
    assert_eq!(shop.by("ann").passes_of(12).await, 8);
}

#[tokio::test]
async fn a_reload_keeps_an_overridden_keys_usage_and_rate() {
    let slowed = (Limit::token_bucket(100, SECOND), Override::limit(1).burst(20));
    for (limit, numbers) in timed(2, DAY).map(|it| (it, Override::limit(20))).into_iter().chain([slowed]) {
        let shop = Shop::new(by_user(limit)).await;
        shop.handle.set_override("ann", numbers).await.unwrap();
        assert_eq!(shop.by("ann").passes_of(15).await, 15);
        shop.limiter.reload(Config::from_toml("[global]\nlimit = 300").unwrap()).unwrap();
        sleep(SECOND / 10).await;
        assert!((5..=6).contains(&shop.by("ann").passes_of(30).await), "{limit}");
    }
}

#[tokio::test]
async fn an_override_of_zero_keeps_usage() {
    for limit in timed(5, DAY) {
        let shop = Shop::new(by_user(limit)).await;
        shop.by("ann").times(3).await;
        shop.handle.set_override("ann", Override::limit(0)).await.unwrap();
        assert_eq!(shop.by("ann").passes_of(2).await, 0);
        shop.handle.clear_overrides("ann").await.unwrap();
        assert_eq!(shop.by("ann").passes_of(9).await, 2, "{limit}");
    }
}

#[tokio::test]
async fn a_full_queue_is_an_offence_and_a_request_that_would_have_queued_is_not() {
    let own = || by_user(Limit::token_bucket(1, SECOND).queue(2)).ban([HOUR]);
    let shop = Shop::new(own().and(Limit::fixed_window(1, MINUTE).per_ip())).await;
    assert_eq!(shop.by("ann").status().await, 200);
    assert!(shop.by("ann").await.retry_after() <= Some(60));

    let shop = Shop::new(own()).await;
    shop.by("ann").at_once(9).await;
    assert!(shop.by("ann").await.retry_after() > Some(3000));
}

#[tokio::test]
async fn no_more_wait_out_a_block_than_the_queue_holds() {
    let shop = Shop::new(by_user(Limit::token_bucket(100, SECOND).queue(2))).await;
    shop.handle.block("ann", SECOND).await.unwrap();
    assert_eq!(passes(&shop.by("ann").at_once(30).await), 2);
}
