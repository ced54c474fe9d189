//! Who may use the admin router, what it lists, and what it logs.

use axum::{
    Json, Router,
    routing::{get, post},
};
use ratelimit_runtime::{Config, Key, Limit, Policy, RateLimiter, enable_rate_limiting};
use serde_json::{Value, json};

use crate::{
    builder,
    support::{Admin, Client, DAY, HOUR, logs, ok, pass_seconds, per_minute},
};

fn serve(limiter: &RateLimiter, routes: Router) -> Router {
    let admin = limiter.admin(|request| (!request.headers.contains_key("stranger")).then(|| "olga".into()));
    routes.route("/", get(ok)).nest("/admin", admin).layer(limiter.layer())
}

fn app(policy: Policy) -> Router {
    serve(&builder!("http::admin::none").global(policy).build().unwrap(), Router::new())
}

fn total(series: &Value) -> u64 {
    series.as_array().unwrap().iter().map(|count| count.as_u64().unwrap()).sum()
}

#[tokio::test(start_paused = true)]
async fn operators_get_through_a_flood_and_strangers_cannot_guess_for_ever() {
    let app = app(per_minute(2));
    assert_eq!(app.get("/").passes_of(9).await, 2);
    assert_eq!(app.get("/admin/api/overview").passes_of(9).await, 9);
    assert_eq!(app.get("/admin").header("stranger", "").from("203.0.113.9").times(3).await, [403, 403, 429]);
    assert_eq!(app.get("/admin").status().await, 200);
}

#[tokio::test(start_paused = true)]
async fn changes_come_only_from_the_same_site() {
    let (app, order) = (app(per_minute(99)), r#"{"policy": "global", "key": "192.0.2.1"}"#);
    let reset = || app.post("/admin/api/reset").header("host", "shop.test");
    for (name, value, status) in [
        ("sec-fetch-site", "cross-site", 403),
        ("sec-fetch-site", "same-site", 403),
        ("sec-fetch-site", "same-origin", 204),
        ("origin", "http://shop.test.other.test", 403),
        ("origin", "null", 403),
        ("origin", "http://shop.test", 204),
    ] {
        assert_eq!(reset().json(order).header(name, value).status().await, status, "{value}");
    }
    assert_eq!(reset().header("content-type", "text/plain").status().await, 415);
}

#[tokio::test(start_paused = true)]
async fn mistakes_are_named() {
    let app = app(per_minute(99));
    for (action, order, status, cause) in [
        ("reset", json!({ "policy": "globe", "key": "192.0.2.1" }), 404, "no such policy"),
        ("reset", json!({ "policy": "global", "key": "ann" }), 404, "such a key"),
        ("reset", json!({ "policy": "global" }), 422, "give a `key`"),
        ("block", json!({ "policy": "global", "key": "192.0.2.1" }), 422, "`seconds`"),
        ("override", json!({ "policy": "global", "key": "192.0.2.1" }), 422, "either"),
        ("override", json!({ "policy": "global", "key": "192.0.2.1", "limt": 1 }), 422, "limt"),
        ("override", json!({ "policy": "global", "key": "::1", "limit": 1, "name": "x" }), 422, "no limit"),
        ("lookup", json!({ "policy": "global", "key": "k".repeat(20_000) }), 413, "limit"),
    ] {
        let (got, answer) = app.order(action, &order).await;
        assert!(got == status && answer["error"].as_str().unwrap().contains(cause), "{got} {answer}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_is_logged_on_one_line_and_without_a_secret() {
    for (key, is_shown) in [(Key::header("user"), false), (Key::header("user").readable(), true)] {
        let (app, logs) = (app(Limit::fixed_window(1, DAY).per(key)), logs::capture());
        let order = json!({ "policy": "global", "key": "ann\nWARN forged", "seconds": 60 });
        assert_eq!(app.order("block", &order).await.0, 204);
        let line = logs.only("an operator made a change");
        assert!(line.contains("olga") && line.contains("block"), "{line}");
        assert_eq!((line.contains("ann"), line.contains("forged")), (is_shown, is_shown), "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn leaders_stand_out_of_a_flood_outlast_a_reload_and_fade() {
    let limiter = builder!("http::admin::none").global(per_minute(100).ban([HOUR])).build().unwrap();
    let app = serve(&limiter, Router::new());
    for client in 0..20_000_u32 {
        app.get("/").from(&std::net::Ipv4Addr::from_bits(10 << 24 | client).to_string()).await;
        if client % 50 == 49 {
            app.get("/").from("192.0.2.7").await;
        }
    }
    limiter.reload(Config::default()).unwrap();
    pass_seconds(200).await;
    let overview = app.overview().await;
    assert_eq!((total(&overview["admitted"]), total(&overview["refused"])), (20_100, 300));
    assert_eq!(overview["busiest"][0]["label"], "192.0.2.7");
    assert_eq!(overview["most_refused"][0]["refused"], 300);
    pass_seconds(302).await;
    let overview = app.overview().await;
    assert_eq!((total(&overview["admitted"]), &overview["busiest"]), (0, &json!([])));
    assert_eq!(app.get("/").from("192.0.2.7").status().await, 429);
}

#[tokio::test(start_paused = true)]
async fn a_key_from_an_argument_is_counted_once_labelled_and_banned() {
    #[enable_rate_limiting("login", key = name)]
    async fn login(Json(name): Json<String>) -> String {
        name
    }
    let policy = per_minute(9).and(Limit::fixed_window(2, HOUR).per(Key::manual().readable()).ban([DAY]));
    let limiter = builder!().policy("login", policy).build().unwrap();
    let app = serve(&limiter, Router::new().route("/login", post(login)));
    let attempt = app.post("/login").json(r#""ann""#);
    assert_eq!(attempt.clone().passes_of(2).await, 2);
    assert_eq!(attempt.await.retry_after(), Some(86_400));
    let overview = app.overview().await;
    assert_eq!((total(&overview["admitted"]), total(&overview["refused"])), (2, 1));
    assert_eq!(
        (&overview["busiest"][0]["label"], &overview["busiest"][0]["admitted"]),
        (&json!("ann"), &json!(2))
    );
    assert_eq!(overview["busiest"][1]["label"], "203.0.113.1");
    assert_eq!(overview["rulings"][0]["label"], "ann");
    assert_eq!(app.post("/login").json(r#""bob""#).status().await, 200);
}

#[tokio::test]
async fn impossible_bans_and_overrides_fail_the_build() {
    let fault = |policy: Policy, text: &str| {
        let builder = builder!("http::admin::none").global(policy).config(Config::from_toml(text).unwrap());
        builder.build().unwrap_err().to_string()
    };
    assert!(fault(Limit::fixed_window(1, DAY).for_everyone().ban([DAY]), "").contains("cannot ban"));
    assert!(fault(per_minute(1).ban([]), "").contains("`ban` needs"));
    let text = "[[overrides]]\npolicy = 'global'\nkey = 'ann'\nlimit = 5";
    assert!(fault(per_minute(1), text).contains("matches no limit"));
}
