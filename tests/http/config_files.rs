//! Configs as operators write them.

use axum::{Router, routing::any};
use figment::{
    Figment,
    providers::{Env, Format, Toml},
};
use ratelimit_runtime::{BuildError, Config, Limit, RateLimiter, disable_rate_limiting};

use crate::{
    builder,
    support::{Client, DAY, logs, ok, per_minute},
};

const API: &str = "
[[policies.api]]
name = 'burst'
algorithm = 'fixed_window'
limit = 10
window = '1s'
per = 'ip'

[[policies.api]]
name = 'each-day'
algorithm = 'fixed_window'
limit = 1000
window = '1d'
per = 'ip'
";

#[disable_rate_limiting]
async fn health() {}

fn config(text: &str) -> Config {
    Config::from_toml(text).unwrap()
}

fn app(text: &str) -> Router {
    let limiter = builder!().config(config(text)).build().unwrap();
    Router::new().route("/", any(ok)).route("/health", any(health)).layer(limiter.layer())
}

fn limits(config: Config) -> Result<Vec<String>, BuildError> {
    let limiter = RateLimiter::builder().check_only(module_path!()).config(config).build()?;
    Ok(limiter.policies().policies.into_iter().flat_map(|policy| policy.limits).collect())
}

const ONCE: &str = "[[global]]\nalgorithm = 'fixed_window'\nlimit = 1\nwindow = '1m'\n";

#[tokio::test(start_paused = true)]
async fn a_limit_can_be_for_some_methods() {
    let app =
        app(&format!("{ONCE}per = 'ip'\nmethods = ['post', 'PUT']\n{ONCE}per = 'ip'\nmethods = ['GET']"));
    assert_eq!(app.call("DELETE", "/").passes_of(3).await, 3);
    assert_eq!((app.post("/").status().await, app.call("PUT", "/").status().await), (200, 429));
    assert_eq!((app.get("/").status().await, app.call("HEAD", "/").status().await), (200, 429));
}

#[tokio::test(start_paused = true)]
async fn the_method_can_be_a_key_and_inventing_one_gains_nothing() {
    let app = app(&format!("{ONCE}per = 'ip + method'"));
    for (method, status) in [("GET", 200), ("POST", 200), ("HEAD", 429), ("ONE", 200), ("TWO", 429)] {
        assert_eq!(app.call(method, "/").status().await, status, "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_denied_client_gets_403_everywhere_unless_it_is_allowed() {
    let app = app("deny = ['203.0.113.0/24']\nallow = ['203.0.113.9']");
    for path in ["/", "/health", "/missing"] {
        let answer = app.get(path).await;
        assert_eq!((answer.status, answer.header("retry-after")), (403, None), "{path}");
    }
    for client in ["203.0.113.9", "192.0.2.1"] {
        assert_eq!(app.get("/").from(client).status().await, 200);
    }
    assert_eq!(app.get("/").without_peer().status().await, 500);
}

#[test]
fn quotes_and_case_do_not_matter() {
    let typed = "enabled = 'True'\nstatus = '429'\n[global]\nalgorithm = 'Token-Bucket'\nlimit = ' 60'\nwindow = '1m'\n\
                 burst = '2000'\nper = 'IP + Header:X-Key'\nlocal = 'true'\ncount_statuses = ['401']";
    assert_eq!(
        limits(config(typed)).unwrap(),
        ["token bucket 60/1m, burst 2000, per (ip + header:x-key) (some outcomes) (local)"]
    );
}

#[test]
fn a_name_picks_the_limit_that_an_entry_changes() {
    let over = |text| limits(config(API).merge(config(text)));
    let changed = ["burst: fixed window 10/1s, per ip", "each-day: fixed window 7/1day, per ip"];
    assert_eq!(over("policies.api.named.each-day.limit = 7").unwrap(), changed);
    assert_eq!(over("[[policies.api]]\nname = 'each-day'\nlimit = 7").unwrap(), changed);
    assert_eq!(over("policies.api.named.each-day.unlimited = true").unwrap(), changed[..1]);
    for text in [
        "policies.api.named.daily.limit = 7",
        "policies.api.named.daily.unlimited = true",
        "[[policies.api]]\nname = 'daily'\nlimit = 7",
    ] {
        let error = over(text).unwrap_err().to_string();
        assert!(error.contains(r#""daily" is not among its limits' names ["burst", "each-day"]"#), "{error}");
    }
}

#[test]
#[expect(clippy::result_large_err, reason = "figment's own error")]
fn one_variable_changes_one_number_and_a_missing_file_is_an_error() {
    figment::Jail::expect_with(|jail| {
        let read = || -> figment::Result<Config> {
            let file: Config = Figment::from(Toml::file_exact("limits.toml")).extract()?;
            Ok(file.merge(Figment::from(Env::prefixed("LIMITS_").split("__")).extract()?))
        };
        assert!(read().is_err());
        jail.create_file("limits.toml", API)?;
        jail.set_env("LIMITS_POLICIES__API__NAMED__EACH_DAY__LIMIT", "7");
        jail.set_env("LIMITS_POLICIES__API__WINDOW", "2s");
        let changed = ["burst: fixed window 10/2s, per ip", "each-day: fixed window 7/1day, per ip"];
        assert_eq!(limits(read()?).unwrap(), changed);
        Ok(())
    });
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_was_meant_to_change_another_is_found() {
    let build = |name: &str| {
        let text = API.replace("policies.api", &format!("policies.{name}"));
        builder!()
            .policy("log-in", per_minute(1))
            .policy("pages", Limit::fixed_window(1, DAY).per_ip())
            .config(config(&text))
            .build()
    };
    for name in ["Log-In", "log_in", "Global"] {
        let error = build(name).unwrap_err().to_string();
        assert!(
            error.contains(&format!("{name:?}"))
                && error.contains(&format!("{:?}", name.to_lowercase().replace('_', "-"))),
            "{error}"
        );
    }
    let logs = logs::capture();
    assert!(
        build("page").unwrap().policy_layer("page").is_ok()
            && build("uploads").unwrap().handle("uploads").is_ok()
    );
    assert!(logs.only("WARN").contains(r#"Was "pages" meant?"#));
}
