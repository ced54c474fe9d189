//! Keys and plans that could never be what was meant.

use axum::{Router, extract::Path, routing::get};
use ratelimit_runtime::{Config, Key, Limit, Policy, enable_rate_limiting};

use crate::{
    builder,
    support::{Client, MINUTE, logs, per_minute},
};

#[enable_rate_limiting("keyed", key = id)]
async fn keyed(Path(id): Path<u64>) -> String {
    id.to_string()
}

#[enable_rate_limiting("bare")]
async fn bare() {}

fn once(key: Key) -> Policy {
    Limit::fixed_window(1, MINUTE).per(key)
}

#[test]
fn a_key_and_a_place_for_it_must_come_together() {
    let build =
        |keyed_policy, bare_policy| builder!().policy("keyed", keyed_policy).policy("bare", bare_policy);
    let sound = || build(once(Key::manual()), once(Key::manual().or(Key::ip())));
    let cases = [
        (build(per_minute(1), per_minute(1)), r#"but the policy "keyed" has no `Key::manual()`"#),
        (build(once(Key::manual()), once(Key::ip().and(Key::manual()))), "must give `key = …`"),
        (sound().global(once(Key::manual())), "nothing can supply"),
        (sound().global(per_minute(1).anonymous(per_minute(1))), "must follow a `plan_for`"),
        (
            sound().global(Policy::plan_for(|(): &()| per_minute(1)).anonymous(per_minute(u64::MAX))),
            "`limit`",
        ),
        (sound().global(per_minute(1).methods([])), "`methods` is empty"),
    ];
    for (builder, expected) in cases {
        let error = builder.build().unwrap_err();
        assert!(error.problems().iter().all(|problem| problem.to_string().contains(expected)), "{error}");
    }

    let limiter = sound().policy("group", per_minute(1)).build().unwrap();
    assert!(limiter.policy_layer("keyed").unwrap_err().to_string().contains("a group cannot supply"));
    limiter.policy_layer("group").unwrap();
    let reload = |text| limiter.reload(Config::from_toml(text).unwrap()).is_ok();
    assert!(!reload("policies.group.per = 'manual'") && !reload("policies.keyed.per = 'ip'"));
    assert!(reload("policies.keyed.unlimited = true"));
}

#[tokio::test(start_paused = true)]
async fn a_manual_key_that_a_plan_chooses_must_be_supplied_too() {
    let (plan, logs) = (Policy::plan(|_| once(Key::manual())), logs::capture());
    let limiter = builder!().policy("keyed", plan.clone()).policy("bare", plan).build().unwrap();
    let app = Router::new().route("/", get(bare)).route("/{id}", get(keyed)).layer(limiter.layer());
    assert_eq!((app.get("/7").times(2).await, app.get("/8").status().await), (vec![200, 429], 200));
    assert_eq!(app.get("/").status().await, 500);
    logs.only("add `key = …`");
}

#[tokio::test(start_paused = true)]
async fn a_type_that_a_handler_never_gets_is_warned_of() {
    let (by_id, logs) = (once(Key::extension(|id: &u8| *id)), logs::capture());
    let limiter = builder!().policy("keyed", Policy::unlimited()).policy("bare", by_id).build().unwrap();
    assert_eq!(Router::new().route("/", get(bare)).layer(limiter.layer()).get("/").passes_of(3).await, 1);
    logs.only("have middleware insert a `u8`");
}

#[tokio::test(start_paused = true)]
async fn a_body_is_never_taken_for_what_middleware_inserts() {
    #[enable_rate_limiting("bare")]
    async fn echo(body: String) -> String {
        body
    }

    let by_name = once(Key::extension(|name: &String| name.clone()));
    let limiter = builder!().policy("keyed", Policy::unlimited()).policy("bare", by_name).build().unwrap();
    let app = Router::new().route("/", get(echo)).layer(limiter.layer());
    assert_eq!(
        (app.get("/").json("ada").status().await, app.get("/").json("bob").status().await),
        (200, 429)
    );
}
