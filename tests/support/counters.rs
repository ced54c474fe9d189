//! What every store must do with usage when limits change. It is included like `behaviour.rs`.

use std::time::Duration;

use axum::{
    Router,
    extract::Path,
    http::{StatusCode, request::Parts},
    routing::get,
};
use ratelimit_runtime::{Builder, Config, Key, Limit, Policy, QuotaHeaders, RateLimiter};
use tokio::time::sleep;

use super::builder;
use crate::support::{ALGORITHMS, Client, DAY, HOUR, MINUTE, SECOND, limits, ok, timed};

/// `/` and `/{status}/{milliseconds}`, under the global limit.
fn serve(builder: Builder) -> (RateLimiter, Router) {
    let limiter = builder.build().unwrap();
    let answer = async |Path((status, millis)): Path<(u16, u64)>| {
        sleep(Duration::from_millis(millis)).await;
        StatusCode::from_u16(status).unwrap()
    };
    let app =
        Router::new().route("/", get(ok)).route("/{status}/{millis}", get(answer)).layer(limiter.layer());
    (limiter, app)
}

#[tokio::test]
async fn a_limit_keeps_its_usage_whatever_is_put_around_it() {
    for algorithm in ALGORITHMS {
        let (limiter, app) = serve(builder().await.config(limits(algorithm, &["20/1d"])));
        assert_eq!(app.get("/").passes_of(12).await, 12);
        for (list, passes) in
            [(&["50/1s", "22/1d"][..], 10), (&["23/1d", "50/1s"], 1), (&["99/2d", "99/1h", "24/1d"], 1)]
        {
            limiter.reload(limits(algorithm, list)).unwrap();
            assert_eq!(app.get("/").passes_of(30).await, passes, "{algorithm} {list:?}");
        }
    }
}

#[tokio::test]
async fn nor_does_a_second_limit_with_the_same_window_take_its_usage() {
    let named = |name: &str, count| {
        format!(
            "[[global]]\nalgorithm = 'fixed_window'\nlimit = {count}\nwindow = '1d'\nper = 'ip'\n{name}\n"
        )
    };
    for (daily, abuse) in [("", ""), ("name = 'daily'", "name = 'abuse'"), ("name = 'daily'", "")] {
        let (daily, abuse) = (named(daily, 5), named(abuse, 1000));
        let (limiter, app) = serve(builder().await.config(Config::from_toml(&daily).unwrap()));
        assert_eq!(app.get("/").passes_of(9).await, 5);
        for text in [format!("{abuse}{daily}"), format!("{daily}{abuse}"), daily] {
            limiter.reload(Config::from_toml(&text).unwrap()).unwrap();
            assert_eq!(app.get("/").passes_of(9).await, 0, "{text}");
        }
    }
}

#[tokio::test]
async fn a_change_that_is_rolled_back_and_made_again_keeps_the_usage() {
    for algorithm in ALGORITHMS {
        let (limiter, app) = serve(builder().await.config(limits(algorithm, &["20/1d"])));
        for (numbers, requests, passes) in
            [("20/1d", 1, 1), ("20/2d", 1, 1), ("20/1d", 30, 18), ("20/2d", 30, 0)]
        {
            limiter.reload(limits(algorithm, &[numbers])).unwrap();
            assert_eq!(app.get("/").passes_of(requests).await, passes, "{algorithm}");
        }
    }
}

#[tokio::test]
async fn two_buckets_that_take_turns_go_on_refilling_and_lose_no_debt() {
    let bucket = |request: &Parts| {
        Limit::token_bucket(if request.uri.query().is_some() { 4 } else { 40 }, 2 * SECOND).per_ip()
    };
    let (_, app) = serve(builder().await.global(Policy::plan(bucket)));
    assert_eq!(app.get("/").passes_of(40).await, 40);
    let (start, mut passes) = (tokio::time::Instant::now(), 0);
    for _ in 0..20 {
        app.get("/?small").await;
        sleep(SECOND / 50).await;
        passes += app.get("/").passes_of(9).await;
        sleep(SECOND / 40).await;
    }
    assert!(passes >= 5, "{passes}");
    app.get("/?small").await;
    sleep(SECOND * 3 / 5).await;
    passes += app.get("/?small").passes_of(1).await + app.get("/").passes_of(40).await;
    assert!(passes as u128 <= start.elapsed().as_millis() / 50, "{passes}");
}

#[tokio::test]
async fn a_plan_that_works_out_a_new_window_each_time_still_limits() {
    let plan = Policy::plan(|request| {
        Limit::fixed_window(30, DAY + SECOND * request.uri.query().unwrap().parse().unwrap()).per_ip()
    });
    let (_, app) = serve(builder().await.global(plan));
    for number in 0..60 {
        assert_eq!(app.get(&format!("/?{number}")).status().await, if number < 30 { 200 } else { 429 });
    }
}

#[tokio::test]
async fn a_limit_that_a_half_saved_file_drops_has_its_usage_when_it_is_back() {
    let whole = ["50/200ms", "5/1d"];
    for (algorithm, first) in ALGORITHMS.into_iter().flat_map(|it| [(it, &whole[..]), (it, &whole[1..])]) {
        let (limiter, app) = serve(builder().await.config(limits(algorithm, first)));
        assert_eq!(app.get("/").passes_of(9).await, 5);
        for _ in 0..2 {
            limiter.reload(limits(algorithm, &whole[..1])).unwrap();
            assert_eq!(app.get("/").status().await, 200);
            sleep(SECOND / 4).await;
        }
        limiter.reload(limits(algorithm, &whole)).unwrap();
        assert_eq!(app.get("/").passes_of(9).await, 0, "{algorithm} {first:?}");
    }
}

#[tokio::test]
async fn a_new_window_starts_from_the_nearest_that_it_replaces() {
    for algorithm in ALGORITHMS {
        let (limiter, app) = serve(builder().await.config(limits(algorithm, &["9/200ms", "9/1d"])));
        assert_eq!(app.get("/").passes_of(6).await, 6);
        sleep(SECOND / 4).await;
        for (list, passes) in [(["9/2d", "9/300ms"], 3), (["9/1d", "99/1s"], 0), (["99/1s", "11/3d"], 2)] {
            limiter.reload(limits(algorithm, &list)).unwrap();
            assert_eq!(app.get("/").passes_of(9).await, passes, "{algorithm} {list:?}");
        }
    }
}

#[tokio::test]
async fn a_shorter_window_takes_the_usage_once_and_then_drains() {
    for (before, after) in ALGORITHMS.into_iter().flat_map(|before| ALGORITHMS.map(|after| (before, after))) {
        let (limiter, app) = serve(builder().await.config(limits(before, &["30/1d"])));
        assert_eq!(app.get("/").passes_of(40).await, 30);
        limiter.reload(limits(after, &["2/500ms"])).unwrap();
        app.get("/").await;
        for _ in 0..2 {
            sleep(SECOND * 11 / 20).await;
            assert_eq!(app.get("/").passes_of(2).await, 2, "{before} to {after}");
        }
    }
}

#[tokio::test]
async fn after_a_limit_shrinks_nobody_waits_longer_than_it_takes_to_refill() {
    for (algorithm, shrunk) in ALGORITHMS.into_iter().flat_map(|it| [(it, "5/1h"), (it, "5/1d")]) {
        let (limiter, app) = serve(builder().await.config(limits(algorithm, &["150/1d"])));
        assert_eq!(app.get("/").passes_of(151).await, 150);
        limiter.reload(limits("token_bucket", &[shrunk])).unwrap();
        let one_token = if shrunk == "5/1h" { HOUR / 5 } else { DAY / 5 };
        let wait = app.get("/").await.retry_after().unwrap();
        assert!(
            (one_token.as_secs() * 99 / 100..=one_token.as_secs()).contains(&wait),
            "{algorithm} to {shrunk}: {wait}"
        );
    }
}

#[tokio::test]
async fn the_refund_of_a_permit_that_had_run_out_before_a_reload_frees_no_other() {
    for limit in timed(3, SECOND / 4) {
        let failures = limit.per_ip().count_if(|response| response.status() == 401);
        let (limiter, app) = serve(builder().await.global(failures));
        let slow = tokio::spawn(app.get("/200/800").status());
        sleep(SECOND * 2 / 5).await;
        limiter.reload(Config::from_toml("global.window = '1h'").unwrap()).unwrap();
        assert_eq!(app.get("/401/0").times(3).await, [401; 3], "{limit}");
        assert_eq!(slow.await.unwrap(), 200);
        let passed = app.get("/401/0").times(3).await.iter().filter(|status| **status == 401).count();
        assert_eq!(passed, 0, "{limit}");
    }
}

#[tokio::test]
async fn limits_with_one_window_keep_their_own_usage_in_any_order() {
    let tokens = || Limit::fixed_window(1000, HOUR).per_ip().cost(|_| 100);
    let named = |name, status: u16, count| {
        Limit::fixed_window(count, HOUR).named(name).per_ip().count_if(move |it| it.status() == status)
    };
    let (_, app) = serve(builder().await.global(Policy::plan(move |request| {
        match request.uri.query() {
            None => tokens().and(named("wrong", 401, 3)).and(named("missing", 404, 5)),
            Some(_) => named("missing", 404, 5)
                .and(named("wrong", 401, 3))
                .and(Limit::fixed_window(9, HOUR).per_ip())
                .and(tokens()),
        }
    })));
    assert_eq!(app.get("/404/0").times(4).await, [404; 4]);
    assert_eq!(app.get("/401/0?reordered").times(4).await, [401, 401, 401, 429]);
}

#[tokio::test]
async fn a_plan_with_other_windows_keeps_the_usage_of_each() {
    for (daily, burst) in timed(6, DAY).into_iter().zip(timed(50, SECOND / 5)) {
        let user = || Key::value("user", 7);
        let (_, app) =
            serve(builder().await.global(Policy::plan(move |request| match request.uri.query() {
                Some("daily") => daily.per(user()),
                Some("both") => burst.per(user()).and(daily.per(user())),
                Some("burst") => burst.per(user()),
                _ => Limit::sliding_window(8, 2 * DAY).per(user()),
            })));
        assert_eq!(app.get("/?daily").passes_of(4).await, 4);
        assert_eq!(app.get("/?both").passes_of(9).await, 2, "{daily}");
        assert_eq!(app.get("/?burst").passes_of(9).await, 9, "{daily}");
        sleep(SECOND / 4).await;
        assert_eq!(app.get("/?both").passes_of(9).await, 0, "{daily}");
        assert_eq!(app.get("/?longer").passes_of(9).await, 2, "{daily}");
    }
}

mod teams {
    #[derive(Clone)]
    pub struct Caller(pub u64);
}

#[derive(Clone)]
struct Caller(u64, u64);

#[tokio::test]
async fn a_plans_branches_never_share_a_counter_between_different_keys() {
    fn header(request: &Parts, name: &str) -> Option<String> {
        Some(request.headers.get(name)?.to_str().ok()?.into())
    }
    type Branch = fn() -> Key;
    fn by_header(name: &'static str) -> Key {
        Key::from_fn(move |request| header(request, name))
    }
    fn by_id(id: u64) -> Key {
        Key::from_fn(move |_| Some(id))
    }
    let cases: [(Branch, Branch, u16); 7] = [
        (|| by_header("user"), || by_header("team"), 500),
        (|| by_id(7), || by_id(7), 429),
        (|| by_id(7), || by_id(8), 200),
        (|| Key::from_fn(|it| header(it, "user")), || Key::from_fn(|it| header(it, "team")), 500),
        (|| Key::extension(|it: &Caller| it.0), || Key::extension(|it: &teams::Caller| it.0), 500),
        (|| Key::extension(|it: &Caller| it.0), || Key::extension(|it: &Caller| it.1), 500),
        (|| Key::extension(|it: &Caller| it.0), || Key::extension(|same: &Caller| same.0), 429),
    ];
    for (user, team, expected) in cases {
        let choose = move |request: &Parts| {
            Limit::fixed_window(1, MINUTE).per(if request.uri.query().is_some() { team() } else { user() })
        };
        let (_, app) = serve(builder().await.global(Policy::plan(choose)));
        assert_eq!(app.get("/").header("user", "7").with(Caller(7, 1)).times(2).await, [200, 429]);
        let caller = if expected == 500 { Caller(2, 7) } else { Caller(7, 1) };
        assert_eq!(
            app.get("/?team").header("team", "7").with(caller).with(teams::Caller(7)).status().await,
            expected
        );
    }
}

#[tokio::test]
async fn quota_headers_call_a_limit_by_its_name() {
    let policy =
        Limit::fixed_window(9, MINUTE).per_ip().and(Limit::fixed_window(1, DAY).named("daily").per_ip());
    let (limiter, app) = serve(builder().await.quota_headers(QuotaHeaders::IetfDraft10).global(policy));
    for status in [200, 429] {
        let answer = app.get("/").await;
        assert_eq!((answer.status, answer.header("ratelimit")), (status, Some(r#""daily";r=0;t=86400"#)));
    }
    for name in ["two words", "\\\""] {
        let error =
            limiter.reload(Config::from_toml(&format!("global.name = \"{name}\"")).unwrap()).unwrap_err();
        assert!(error.to_string().contains("name"), "{error}");
    }
}

#[tokio::test]
async fn usage_goes_along_when_a_limit_becomes_local_or_shared() {
    for limit in timed(9, DAY) {
        let (limiter, app) = serve(builder().await.global(limit.per_ip()));
        for local in [true, false, true, false] {
            assert_eq!(app.get("/").passes_of(2).await, 2, "{limit}");
            limiter.reload(Config::from_toml(&format!("global.local = {local}")).unwrap()).unwrap();
        }
        assert_eq!(app.get("/").passes_of(9).await, 1, "{limit}");
    }
}

#[tokio::test]
async fn usage_that_was_reset_does_not_come_back_with_an_earlier_limit() {
    for change in ["window = '1h'", "local = true"] {
        let (limiter, _) = serve(builder().await.policy("p", Limit::fixed_window(3, DAY).per(Key::manual())));
        let handle = limiter.handle("p").unwrap();
        drop(handle.acquire_with_cost("ada", 3).await.unwrap());
        let changed = || Config::from_toml(&format!("policies.p.{change}")).unwrap();
        limiter.reload(changed()).unwrap();
        limiter.reload(Config::default()).unwrap();
        handle.reset("ada").await.unwrap();
        limiter.reload(changed()).unwrap();
        assert_eq!(handle.peek("ada").await.unwrap().unwrap().remaining, 3, "{change}");
    }
}
