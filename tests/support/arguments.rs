//! What every store must do with limits on a handler's arguments. It is included like `behaviour.rs`.

use std::time::Duration;

use axum::{
    Json, Router,
    extract::{FromRequestParts, OptionalFromRequestParts, Path},
    http::{StatusCode, request::Parts},
    routing::{get, post},
};
use ratelimit_runtime::{
    Builder, Key, Limit, ManualKey, Policy, QuotaHeaders, RateLimiter, enable_rate_limiting,
};
use tokio::time::sleep;

use super::builder;
use crate::support::{Client, HOUR, MINUTE, SECOND, ok, per_minute};

/// From the header `user`. It is not `Clone`, as no extension could be.
struct User(u64);

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = StatusCode;

    /// It takes the header, so a second run would fail.
    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        let id = request.headers.remove("user").and_then(|id| id.to_str().ok()?.parse().ok());
        id.map(Self).ok_or(StatusCode::UNAUTHORIZED)
    }
}

impl<S: Sync> OptionalFromRequestParts<S> for User {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, state: &S) -> Result<Option<Self>, StatusCode> {
        Ok(<Self as FromRequestParts<S>>::from_request_parts(request, state).await.ok())
    }
}

#[derive(serde::Deserialize)]
struct Chat {
    email: String,
    max_tokens: i32,
}

#[enable_rate_limiting("user")]
async fn profile(User(id): User) -> String {
    id.to_string()
}

#[enable_rate_limiting("user")]
async fn feed(_: Option<User>) {}

#[enable_rate_limiting("address", "manual", key = id)]
async fn code(Path(id): Path<u64>) -> StatusCode {
    sleep(Duration::from_millis(20)).await;
    if id == 401 { StatusCode::UNAUTHORIZED } else { StatusCode::OK }
}

#[enable_rate_limiting("address")]
#[enable_rate_limiting("manual", key = chat.email.to_lowercase(), cost = chat.max_tokens)]
async fn complete(Json(mut chat): Json<Chat>) -> String {
    chat.email.push('!');
    chat.email
}

/// Any policy that is not given is unlimited.
fn serve(
    builder: Builder,
    policies: impl IntoIterator<Item = (&'static str, Policy)>,
) -> (RateLimiter, Router) {
    let mut all = std::collections::BTreeMap::from(
        ["user", "address", "manual"].map(|name| (name, Policy::unlimited())),
    );
    all.extend(policies);
    let limiter = all.into_iter().fold(builder, |builder, (name, policy)| builder.policy(name, policy));
    let limiter = limiter.check_only(module_path!()).build().unwrap();
    let app = Router::new().route("/", get(ok)).route("/profile", get(profile)).route("/feed", get(feed));
    let app = app.route("/code/{id}", get(code)).route("/complete", post(complete)).layer(limiter.layer());
    (limiter, app)
}

fn by_user() -> Key {
    Key::extension(|user: &User| user.0)
}

/// A user's id is their allowance.
fn plan(user: &User) -> Policy {
    Limit::fixed_window(user.0, MINUTE).per(Key::value("user", user.0))
}

#[tokio::test]
async fn a_user_that_an_extractor_finds_has_one_limit_from_any_address() {
    let twice = Limit::fixed_window(2, MINUTE);
    let policies = [
        twice.per(by_user()),
        twice.per(Key::header("absent").or(by_user())),
        Policy::plan(move |_| twice.per(by_user())),
        Policy::plan_async(move |_| async move { twice.per(by_user()) }),
        Policy::plan_for(move |_: &User| twice.per(by_user())).anonymous(twice.per_ip()),
        Policy::plan_for_async(move |_: &User| async move { twice.per(by_user()) }).anonymous(twice.per_ip()),
    ];
    for policy in policies {
        let (_, app) = serve(builder().await, [("user", policy)]);
        assert_eq!(app.get("/profile").header("user", "7").await.body, "7");
        assert_eq!(app.get("/feed").header("user", "7").from("192.0.2.9").times(2).await, [200, 429]);
        assert_eq!(app.get("/profile").header("user", "8").passes_of(3).await, 2);
        assert_eq!(app.get("/profile").times(3).await, [401; 3]);
        assert_eq!(app.get("/feed").passes_of(3).await, 2);
    }
}

#[tokio::test]
async fn a_plan_that_lacks_its_type_and_has_nothing_for_anonymous_callers_answers_500() {
    let (_, app) = serve(builder().await, [("user", Policy::plan_for(plan))]);
    assert_eq!(app.get("/feed").header("user", "3").passes_of(5).await, 3);
    assert_eq!(app.get("/feed").status().await, 500);
}

#[tokio::test]
async fn a_key_and_a_cost_come_from_the_body_which_the_handler_keeps() {
    let tokens = Limit::fixed_window(100, HOUR).per(Key::manual());
    let (limiter, app) = serve(builder().await.quota_headers(QuotaHeaders::XRateLimit), [("manual", tokens)]);
    let chat = |email, tokens| {
        app.post("/complete").json(&format!(r#"{{"email":"{email}","max_tokens":{tokens}}}"#))
    };
    let answer = chat("Ada", 60).await;
    assert_eq!((&*answer.body, answer.header("x-ratelimit-remaining")), ("Ada!", Some("40")));
    assert_eq!(chat("ADA", 41).await.retry_after(), Some(3600));
    assert_eq!((chat("ada", -1).await.retry_after(), chat("bob", 100).status().await), (None, 200));
    limiter.handle("manual").unwrap().reset("ada").await.unwrap();
    assert_eq!(chat("ada", 100).status().await, 200);
}

#[tokio::test]
async fn limits_before_and_after_the_extractors_pass_or_refuse_together() {
    let once = Limit::fixed_window(1, HOUR).per(Key::manual().and(Key::ip()));
    let (_, app) = serve(builder().await, [("address", per_minute(3)), ("manual", once)]);
    assert_eq!(app.get("/code/7").status().await, 200);
    for spelling in ["7", "007", "+7", "7"] {
        assert_eq!(app.get(&format!("/code/{spelling}")).await.retry_after(), Some(3600));
    }
    // A request that an extractor turns away has met the address's limit, which then comes first.
    assert_eq!(app.get("/code/x").times(3).await, [400, 400, 429]);
    assert_eq!(app.get("/code/7").from("192.0.2.9").status().await, 200);
}

#[tokio::test]
async fn parallel_guesses_at_one_key_cannot_pass_its_limit() {
    let failures = Limit::sliding_window(3, HOUR).per(Key::manual()).count_if(|it| it.status() == 401);
    let (_, app) = serve(builder().await, [("address", per_minute(24)), ("manual", failures)]);
    assert_eq!(app.get("/code/7").at_once(8).await, [200; 8]);
    assert_eq!(app.get("/code/401").at_once(12).await.iter().filter(|it| **it == 401).count(), 3);
    assert_eq!(app.get("/code/8").passes_of(20).await, 13);
}

#[tokio::test]
async fn a_wait_after_the_extractors_holds_nothing_that_is_everyones() {
    let queue = Limit::fixed_window(1, SECOND).queue(5).per(Key::manual());
    let common = || Limit::concurrency(1).for_everyone();
    let (_, app) = serve(builder().await.global(common()), [("address", common()), ("manual", queue)]);
    assert_eq!(app.get("/code/7").status().await, 200);
    let waiter = tokio::spawn(app.get("/code/7").status());
    sleep(SECOND / 5).await;
    assert_eq!((app.get("/code/8").status().await, waiter.await.unwrap()), (200, 200));
}

#[tokio::test]
async fn a_plan_by_hand_reaches_the_counters_of_requests() {
    let plans =
        [Policy::plan_for(plan), Policy::plan_for_async(|user: &User| std::future::ready(plan(user)))];
    for policy in plans.into_iter().chain([Limit::fixed_window(3, MINUTE).per(by_user())]) {
        let (limiter, app) = serve(builder().await, [("user", policy)]);
        let (handle, user) = (limiter.handle("user").unwrap(), ManualKey::of(&User(3)));
        drop(handle.acquire_with_cost(user, 2).await.unwrap());
        assert_eq!(handle.peek(user).await.unwrap().unwrap().remaining, 1);
        assert_eq!(app.get("/profile").header("user", "3").passes_of(3).await, 1);
        handle.reset(user).await.unwrap();
        assert_eq!(app.get("/profile").header("user", "3").passes_of(5).await, 3);
        assert_eq!(handle.acquire(ManualKey::of(&3)).await.unwrap_err().status(), 500);
    }
}

#[tokio::test]
async fn requests_that_never_meet_their_own_limit_use_up_nothing_that_is_everyones() {
    let own = Limit::fixed_window(2, MINUTE).per(Key::manual());
    let (_, app) =
        serve(builder().await, [("address", Limit::fixed_window(3, MINUTE).for_everyone()), ("manual", own)]);
    assert_eq!(app.get("/code/x").times(5).await, [400; 5]);
    assert_eq!((app.get("/code/7").passes_of(5).await, app.get("/code/8").passes_of(5).await), (2, 1));
    assert_eq!(app.get("/code/x").status().await, 429);

    let malformed =
        Limit::fixed_window(3, MINUTE).for_everyone().count_if(|response| response.status() == 400);
    let (_, app) = serve(
        builder().await,
        [("address", malformed), ("manual", Limit::concurrency(1).per(Key::manual()))],
    );
    assert_eq!(app.get("/code/x").times(4).await, [400, 400, 400, 429]);
}

#[tokio::test]
async fn a_limit_whose_key_is_known_counts_what_an_extractor_turns_away() {
    let pair = || per_minute(10).and(Limit::fixed_window(99, HOUR).per(Key::manual()));
    for policy in [pair(), Policy::plan(move |_| pair())] {
        let (_, app) = serve(builder().await, [("manual", policy)]);
        assert_eq!(app.post("/complete").json(r#"{"email":"a","max_tokens":8}"#).times(2).await, [200, 429]);
        assert_eq!(app.post("/complete").json("{").times(3).await, [400, 400, 429]);
    }
}
