//! Configs, and reloading them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::{Router, routing::get};
use ratelimit_runtime::{Builder, Config, Key, Limit, Policy, RateLimiter, enable_rate_limiting};

use crate::{
    builder,
    support::{Client, MINUTE, SECOND, logs, ok, pass_seconds, passes, per_minute},
};

const FULL: &str = r#"
status = 420
ipv6_prefix = 64
quota_headers = "ietf_draft_10"
allow = ["192.0.2.0/24"]

[proxy]
header = "X-Forwarded-For"
trusted = ["10.0.0.0/8", "unix"]

[global]
algorithm = "token_bucket"
limit = 60
window = "1m"
burst = 120
per = "ip"

[policies.login]
algorithm = "sliding_window"
limit = 1
window = "15m"
segments = 3
per = "ip"
count_statuses = [200]

[[policies.api]]
algorithm = "fixed_window"
limit = 1_000
window = "1 hour"
per = "header:x-api-key + route | path:id"
max_keys = 500
local = true

[[policies.api]]
algorithm = "concurrency"
limit = 4
queue = 10
queue_order = "newest_first"
max_wait = "90s"
per = "everyone"
report_only = true

[policies.spare]
unlimited = true
"#;

#[enable_rate_limiting("login")]
async fn login() {}

fn config(text: &str) -> Config {
    Config::from_toml(text).unwrap()
}

fn app(limiter: &RateLimiter) -> Router {
    Router::new().route("/", get(ok)).route("/login", get(login)).layer(limiter.layer())
}

fn limits(builder: Builder) -> Vec<String> {
    let policies = builder.build().unwrap().policies().policies;
    policies.iter().map(|policy| format!("{}: {}", policy.name, policy.limits.join("; "))).collect()
}

fn login_limit(numbers: &str) -> Config {
    config(&format!("[policies.login]\nalgorithm = 'fixed_window'\nper = 'ip'\n{numbers}"))
}

#[tokio::test(start_paused = true)]
async fn a_file_declares_everything_however_it_was_saved() {
    for text in [FULL.into(), format!("\u{feff}{}", FULL.replace('\n', "\r\n"))] {
        assert_eq!(
            limits(builder!().config(config(&text))),
            [
                "global: token bucket 60/1m, burst 120, per ip",
                "api: fixed window 1000/1h, per ((header:x-api-key + route) | path:id) (local); \
                 4 at once, queue 10, for everyone (report only)",
                "login: sliding window 1/15m, per ip (some outcomes)",
                "spare: ",
            ]
        );
        let app = app(&builder!().config(config(&text)).build().unwrap());
        let as_client = |client| app.get("/login").from("10.0.0.1").header("x-forwarded-for", client);
        assert_eq!(as_client("2001:db8::1").times(2).await, [200, 420]);
        assert_eq!(as_client("2001:db8:0:1::1").await.header("ratelimit"), Some(r#""login";r=0;t=900"#));
        assert_eq!(as_client("192.0.2.1").passes_of(3).await, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_changes_only_what_it_names_of_a_policy_in_code() {
    let in_code = || {
        let by_user = Limit::token_bucket(5, MINUTE).burst(9).per(Key::from_fn(|_| Some(1)));
        builder!()
            .policy("login", by_user.and(per_minute(50)))
            .policy("plans", Policy::plan(|_| Policy::unlimited()))
    };
    let cases = [
        ("limit = 2", "token bucket 2/1m, burst 9, per closure; fixed window 50/1m, per ip"),
        ("algorithm = 'sliding_window'", "sliding window 5/1m, per closure; fixed window 50/1m, per ip"),
        ("algorithm = 'concurrency'\nper = 'ip'", "5 at once, per ip; fixed window 50/1m, per ip"),
        (
            "[[policies.login]]\nwindow = '2h 30min'",
            "token bucket 5/1m, burst 9, per closure; fixed window 50/2h 30m, per ip",
        ),
        ("unlimited = true", "fixed window 50/1m, per ip"),
    ];
    for (change, expected) in cases {
        let text = format!("[policies.plans]\nreport_only = true\n[[policies.login]]\n{change}");
        assert_eq!(
            limits(in_code().config(config(&text))),
            [&format!("login: {expected}"), "plans: chosen for each request (report only)"]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_config_is_laid_over_the_first() {
    let limits = limits(builder!().config(config(FULL)).config(config("policies.login.limit = 3")));
    assert_eq!((limits.len(), &*limits[2]), (4, "login: sliding window 3/15m, per ip (some outcomes)"));
}

#[test]
fn a_mistake_in_a_file_is_named_with_its_line() {
    let cases = [
        ("burst = 120", "brust = 120", "unknown field `brust`"),
        ("max_keys = 500", "maxkeys = 500", "unknown field `maxkeys`"),
        ("[proxy]", "[proxies]", "unknown field `proxies`"),
        ("limit = 60", "limit = 'many'", "\"many\", expected a whole number"),
        ("limit = 60", "limit = -1", "invalid value: integer `-1`"),
        ("window = \"1m\"", "window = 60", "a time with its unit"),
        ("window = \"1m\"", "window = \"60\"", "a time with its unit"),
        (
            "trusted = [\"10.0.0.0/8\", \"unix\"]",
            "trusted = [\"10.0.0.0/33\"]",
            "\"10.0.0.0/33\", expected an address",
        ),
        ("allow = [\"192.0.2.0/24\"]", "allow = [\"office\"]", "\"office\", expected an address"),
        ("per = \"everyone\"", "per = \"user\"", "\"user\", expected \"ip\""),
        ("per = \"everyone\"", "per = \"header:\"", "expected \"ip\""),
        ("per = \"everyone\"", "per = \"ip+ip+ip+ip+ip+ip+ip+ip+ip\"", "up to 8"),
        ("algorithm = \"concurrency\"", "algorithm = \"leaky\"", "\"leaky\", expected \"fixed_window\""),
        ("count_statuses = [200]", "count_statuses = [20]", "`20`, expected an HTTP status"),
        ("max_keys = 500", "methods = ['PSOT']", "expected a method"),
    ];
    for (right, wrong, expected) in cases {
        let line = FULL.lines().position(|line| line == right).unwrap() + 1;
        let error = Config::from_toml(&FULL.replace(right, wrong)).unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains(&format!("line {line},")), "{wrong}: {error}");
    }
    assert!(
        Config::from_toml(&FULL.replace("[proxy]", "[proxy]\nhops = 1"))
            .unwrap_err()
            .to_string()
            .contains("either `trusted` or `hops`")
    );
    assert!(Config::from_toml(&" ".repeat(5 << 20)).unwrap_err().to_string().contains("the most is 4 MiB"));
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_a_file_leaves_incomplete_or_impossible_fails_the_build() {
    let cases = [
        ("[policies.login]\nlimit = 5", "the config lacks `algorithm`, `window`, `per`"),
        ("[policies]\nlogin = []", "its list of limits is empty"),
        (
            "[policies.login]\nalgorithm = 'concurrency'\nlimit = 1\nwindow = '1s'\nper = 'ip'",
            "`window` applies only to",
        ),
        ("[policies.login]\ncount_statuses = []", "nothing would be counted"),
        ("[policies.login]\nunlimited = true\nlimit = 5", "`unlimited` cannot be combined"),
        ("status = 200\n[policies.login]\nunlimited = true", "200 is not from 400 to 599"),
    ];
    for (text, expected) in cases {
        let error = builder!().config(config(text)).build().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_is_invalid_or_drops_what_is_in_use_changes_nothing() {
    let limiter = builder!().config(config(FULL)).build().unwrap();
    let _group = limiter.policy_layer("spare").unwrap();
    let before = limiter.policies();
    let without_global = format!(
        "{}{}",
        &FULL[..FULL.find("[global]").unwrap()],
        &FULL[FULL.find("[policies.login]").unwrap()..]
    );
    let cases = [
        (FULL.replace("burst = 120", "burst = 0").replace("limit = 1\n", "limit = 9\n"), "`burst` is 0"),
        (FULL.replace("policies.login", "policies.signin"), r#"uses the policy "login""#),
        (FULL.replace("policies.spare", "policies.other"), r#"a group or a handle uses the policy "spare""#),
        (without_global, r#""global": the new config drops it"#),
        (FULL[FULL.find("[global]").unwrap()..].into(), "`proxy`: the new config drops it"),
    ];
    for (text, expected) in cases {
        let error = limiter.reload(config(&text)).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert_eq!(limiter.policies(), before);
    }
    assert_eq!(app(&limiter).get("/login").passes_of(3).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_longer_window_holds_usage_that_the_old_one_would_have_let_go() {
    let limiter = builder!().config(login_limit("limit = 1\nwindow = '1m'")).build().unwrap();
    let app = app(&limiter);
    assert_eq!(app.get("/login").status().await, 200);
    limiter.reload(login_limit("limit = 1\nwindow = '1h'")).unwrap();
    tokio::time::sleep(10 * MINUTE).await;
    assert_eq!(app.get("/login").await.retry_after(), Some(3000));
}

#[tokio::test(start_paused = true)]
async fn a_reload_reaches_requests_that_are_waiting() {
    let limiter = builder!().config(login_limit("limit = 1\nwindow = '50s'\nqueue = 1")).build().unwrap();
    let app = app(&limiter);
    assert_eq!(app.get("/login").status().await, 200);
    let waiter = tokio::spawn(app.get("/login").status());
    tokio::time::sleep(SECOND).await;
    limiter.reload(login_limit("limit = 1\nwindow = '5s'\nqueue = 1")).unwrap();
    assert_eq!(tokio::time::timeout(5 * SECOND, waiter).await.unwrap().unwrap(), 200);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn reloading_under_load_loses_no_usage() {
    let numbers = ["limit = 500\nwindow = '1h'", "limit = 500\nwindow = '2h'"];
    let limiter = builder!().config(login_limit(numbers[0])).build().unwrap();
    let (app, done) = (app(&limiter), AtomicBool::new(false));
    let runtime = tokio::runtime::Handle::current();
    let statuses = tokio::task::block_in_place(|| {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for numbers in numbers.iter().cycle().take(100_000).take_while(|_| !done.load(Relaxed)) {
                    limiter.reload(login_limit(numbers)).unwrap();
                }
            });
            let statuses = runtime.block_on(app.get("/login").at_once(2000));
            done.store(true, Relaxed);
            statuses
        })
    });
    assert_eq!(passes(&statuses), 500);
}

#[tokio::test(start_paused = true)]
async fn one_switch_turns_limiting_off_and_says_so() {
    let logs = logs::capture();
    let limiter = builder!()
        .global(per_minute(2))
        .policy("login", per_minute(1))
        .config(config("enabled = false"))
        .build()
        .unwrap();
    let app = app(&limiter);
    assert_eq!(app.get("/login").without_peer().passes_of(5).await, 5);
    logs.only("rate limiting is switched off");
    assert!(limiter.policies().to_string().contains("switched off"));
    limiter.reload(Config::default()).unwrap();
    pass_seconds(1).await;
    assert_eq!(app.get("/login").passes_of(5).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_lone_table_of_options_changes_every_limit_of_its_policy() {
    let described = |text| {
        let in_code = per_minute(1).and(per_minute(2)).report_only();
        limits(builder!().policy("login", in_code).config(config(text))).remove(0)
    };
    assert_eq!(described("policies.login.unlimited = true"), "login: ");
    assert_eq!(described("policies.login.report_only = false").matches("report only").count(), 0);
    assert_eq!(described("[[policies.login]]\nreport_only = false").matches("report only").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_reload_cannot_give_a_handle_a_plan_that_reads_the_request() {
    let builder = builder!().policy("login", Policy::plan(|_| per_minute(1)));
    let limiter = builder.config(login_limit("limit = 1\nwindow = '1m'")).build().unwrap();
    let handle = limiter.handle("login").unwrap();
    assert!(limiter.reload(Config::default()).unwrap_err().to_string().contains("cannot be used by hand"));
    assert!(handle.acquire("ada").await.is_ok());
}
