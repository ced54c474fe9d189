//! What `build` finds, and the policy table.

use std::time::Duration;

use axum::{Router, routing::get};
use ratelimit_runtime::{Key, Limit, Policy, Problem, RateLimiter};

use crate::support::{Client, MINUTE, logs, per_minute};

mod first_app {
    use ratelimit_runtime::{disable_rate_limiting, enable_rate_limiting};

    pub const LINE: u32 = line!() + 2;
    #[enable_rate_limiting("Typo")]
    pub async fn login() {}

    #[disable_rate_limiting]
    pub async fn health() {}
}

mod first_app_too {
    #[ratelimit_runtime::enable_rate_limiting("queued", "also-queued", cost = 5)]
    pub async fn export() {}
}

const FIRST_APP: &str = "attributes::names::first_app";
const SECOND_APP: &str = "attributes::names::first_app_too";

#[test]
fn an_unknown_name_is_reported_with_its_handler_place_and_nearest_name() {
    let builder = RateLimiter::builder().policy("typo", per_minute(1)).policy("other", per_minute(1));
    let error = builder.check_only(FIRST_APP).build().unwrap_err();
    let expected = format!(
        "the rate limiter has a problem:\n  - `attributes::names::first_app::login` (tests/attributes/names.rs:{}) \
         uses the policy \"Typo\", which is not declared; the nearest declared name is \"typo\"",
        first_app::LINE
    );
    assert_eq!(error.to_string(), expected);
    assert_eq!(format!("{:?}", Box::<dyn std::error::Error>::from(error)), expected, "as `main` prints it");
}

#[test]
fn every_problem_is_reported_at_once() {
    let error = RateLimiter::builder()
        .global(Limit::fixed_window(1 << 40, Duration::ZERO).per_ip())
        .global(Limit::fixed_window(1 << 40, Duration::ZERO).per_ip())
        .policy("once", per_minute(1))
        .policy("once", per_minute(2))
        .policy("two words", per_minute(1))
        .policy("global", per_minute(1))
        .policy("queued", Limit::fixed_window(4, MINUTE).queue(1).per(Key::header("no spaces")))
        .policy(
            "also-queued",
            Limit::concurrency(1).queue(1).per_ip().and(Limit::concurrency(1).queue(1).for_everyone()),
        )
        .ipv6_prefix(0)
        .allow(["10.0.0.0/33"])
        .build()
        .unwrap_err();
    let text = error.to_string();
    for expected in [
        r#"the policy "global" is declared more than once"#,
        r#"the policy "once" is declared more than once"#,
        r#""two words" cannot name a policy"#,
        r#""global" cannot name a policy"#,
        r#"policy "global": `limit` is 1099511627776, and must be from 0 to 1000000000000"#,
        r#"policy "global": `window` is 0s, and must be from 1 ms to 366 days"#,
        r#"the key "header:no spaces" does not name a header"#,
        r#"policy "also-queued": only one of its limits may have a queue"#,
        r#"costs 5, but the policy "queued" never has more than 4"#,
        r#"has a queue in each of the policies ["queued", "also-queued"]"#,
        r#"lists "twice", which is not declared"#,
        r#"uses the policy "Typo""#,
        "`ipv6_prefix`: 0 is not from 32 to 128",
        r#"`allow`: "10.0.0.0/33" is neither an address nor a range"#,
    ] {
        assert!(text.contains(expected), "{expected}\nis not in\n{text}");
    }
}

#[tokio::test]
async fn two_apps_in_one_binary_each_check_their_own_handlers() {
    let first = RateLimiter::builder().policy("Typo", per_minute(1)).check_only(FIRST_APP).build().unwrap();
    let second =
        RateLimiter::builder().policy("queued", per_minute(10)).policy("also-queued", Policy::unlimited());
    let second = second.check_only(SECOND_APP).build().unwrap();
    let first = Router::new().route("/", get(first_app::login)).layer(first.layer());
    let second = Router::new().route("/", get(first_app_too::export)).layer(second.layer());
    assert_eq!(first.get("/").times(2).await, [200, 429]);
    assert_eq!(second.get("/").times(3).await, [200, 200, 429]);
}

#[tokio::test]
async fn with_nothing_registered_limits_hold_and_an_unknown_name_fails_loudly() {
    let logs = logs::capture();
    let limiter = RateLimiter::builder().policy("Typo", per_minute(1)).check_only("nowhere").build().unwrap();
    assert_eq!(limiter.policies().policies[0].handlers, []);
    let app =
        Router::new().route("/known", get(first_app::login)).route("/unknown", get(first_app_too::export));
    let app = app.layer(limiter.layer());
    assert_eq!(app.get("/known").times(2).await, [200, 429]);
    assert_eq!(app.get("/unknown").status().await, 500);
    assert!(logs.only("first_app_too::export").contains(r#".policy("queued", …)"#));
}

#[test]
fn a_group_or_a_handle_with_an_unknown_name_fails_at_startup() {
    let limiter = RateLimiter::builder().policy("api", per_minute(1)).check_only("nowhere").build().unwrap();
    for error in [limiter.policy_layer("apj").unwrap_err(), limiter.handle("apj").unwrap_err()] {
        assert!(
            matches!(error.problems(), [Problem::UnknownPolicy { name, nearest: Some(nearest), .. }] if name == "apj" && nearest == "api")
        );
    }
}

#[test]
fn the_table_shows_each_policy_with_its_limits_and_handlers() {
    let limiter = RateLimiter::builder()
        .global(Limit::token_bucket(60, MINUTE).burst(120).per_ip())
        .policy(
            "Typo",
            Limit::sliding_window(5, 15 * MINUTE)
                .per(Key::header("X-Key"))
                .and(Limit::concurrency(4).queue(9).for_everyone().report_only()),
        )
        .policy("spare", Policy::unlimited())
        .check_only(FIRST_APP)
        .build()
        .unwrap();
    let table = limiter.policies();
    assert_eq!(table.policies[1].handlers[0].line, first_app::LINE);
    assert_eq!(
        table.to_string(),
        "\
POLICY    LIMITS                                          HANDLERS
global    token bucket 60/1m, burst 120, per ip
Typo      sliding window 5/15m, per header:x-key          attributes::names::first_app::login
          4 at once, queue 9, for everyone (report only)
spare     no limit
(exempt)  no limit                                        attributes::names::first_app::health
"
    );
    let _ = first_app::health;
}
