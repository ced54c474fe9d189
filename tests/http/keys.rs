//! Whose a limit is.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use axum::{Router, response::IntoResponse, routing::get};
use ratelimit_runtime::{Key, Limit, Policy, RateLimiter};

use crate::{
    builder,
    support::{Call, Client, MINUTE, logs, ok, per_minute},
};

#[derive(Clone)]
struct User(&'static str);

fn user() -> Key {
    Key::extension(|user: &User| user.0)
}

fn serve(policy: Policy) -> (RateLimiter, Router) {
    let limiter = builder!().policy("p", policy).build().unwrap();
    let routes = Router::new().route("/", get(ok)).route("/a/{id}", get(ok)).route("/b/{id}", get(ok));
    let app = routes.route_layer(limiter.policy_layer("p").unwrap());
    (limiter, app)
}

fn once_per(key: Key) -> Router {
    serve(Limit::fixed_window(1, MINUTE).per(key)).1
}

/// Each group of requests is one key, and no two groups are.
async fn assert_keys<const N: usize>(groups: [Vec<Call>; N]) {
    for (number, group) in groups.into_iter().enumerate() {
        let first = group[0].clone();
        for (position, call) in group.into_iter().chain([first]).enumerate() {
            assert_eq!(
                call.status().await,
                if position == 0 { 200 } else { 429 },
                "group {number}, request {position}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_header_falls_back_to_the_address_in_a_namespace_of_its_own() {
    let app = once_per(Key::header("X-Api-Key"));
    let with = |value: &[u8]| app.get("/").header("x-api-key", value);
    assert_keys([
        vec![with(b"a"), with(b"a").from("203.0.113.2"), with(b"a").header("x-api-key", "other")],
        vec![with(b"A")],
        vec![with(b"\xff\xfe")],
        vec![with(b"203.0.113.1")],
        vec![app.get("/"), with(b"")],
        vec![app.get("/").from("203.0.113.2")],
        vec![with(&[[b'x'; 8000].as_slice(), b"1"].concat())],
        vec![with(&[[b'x'; 8000].as_slice(), b"2"].concat())],
    ])
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_path_parameter_is_one_key_however_it_is_encoded() {
    let app = once_per(Key::path_param("id"));
    assert_keys([vec![app.get("/a/ab"), app.get("/b/a%62")], vec![app.get("/a/ac")], vec![app.get("/")]])
        .await;
}

#[tokio::test(start_paused = true)]
async fn keys_combine_without_running_into_each_other() {
    let app = once_per(Key::route().and(Key::ip()));
    assert_keys([
        vec![app.get("/a/1"), app.get("/a/2")],
        vec![app.get("/b/1")],
        vec![app.get("/a/1").from("203.0.113.2")],
    ])
    .await;

    let app = once_per(Key::header("one").and(Key::header("two")));
    let with = |one, two| app.get("/").header("one", one).header("two", two);
    assert_keys([vec![with("ab", "c")], vec![with("a", "bc")], vec![with("a", ""), with("", "z")]]).await;
}

#[tokio::test(start_paused = true)]
async fn a_fallback_of_another_kind_never_shares_a_counter() {
    let query = Key::from_fn(|request| request.uri.query().map(String::from));
    let app = once_per(user().or(Key::header("key")).or(query));
    assert_keys([
        vec![app.get("/").with(User("7")), app.get("/?9").with(User("7")).header("key", "8")],
        vec![app.get("/").header("key", "7"), app.get("/?9").header("key", "7")],
        vec![app.get("/?7")],
        vec![app.get("/")],
    ])
    .await;
}

#[tokio::test(start_paused = true)]
async fn in_a_plan_extensions_of_two_types_are_two_keys() {
    #[derive(Clone)]
    struct Team(&'static str);

    let (_, app) = serve(Policy::plan(|request| {
        let is_team = request.extensions.get::<Team>().is_some();
        Limit::fixed_window(1, MINUTE).per(if is_team {
            Key::extension(|team: &Team| team.0)
        } else {
            user()
        })
    }));
    assert_keys([vec![app.get("/").with(User("7"))], vec![app.get("/").with(Team("7"))]]).await;
}

#[tokio::test(start_paused = true)]
async fn everyone_is_one_key_and_needs_no_address() {
    let (_, app) = serve(Limit::fixed_window(1, MINUTE).for_everyone());
    assert_keys([vec![app.get("/").without_peer(), app.get("/").from("2001:db8::1")]]).await;
}

#[tokio::test(start_paused = true)]
async fn an_async_plan_may_combine_limits_on_one_key() {
    let (_, app) = serve(Policy::plan_async(|request| {
        let user = request.extensions.get::<User>().map(|user| user.0);
        async move {
            tokio::task::yield_now().await;
            let key = Key::value("user", user.unwrap_or_default());
            Limit::fixed_window(2, MINUTE).per(key.clone()).and(Limit::fixed_window(3, 60 * MINUTE).per(key))
        }
    }));
    assert_eq!(app.get("/").with(User("ada")).passes_of(5).await, 2);
    tokio::time::advance(MINUTE).await;
    assert_eq!(app.get("/").with(User("ada")).passes_of(5).await, 1);
    assert_eq!(app.get("/").with(User("bob")).passes_of(5).await, 2);
}

#[tokio::test(start_paused = true)]
async fn by_hand_an_address_is_the_requests_key_and_text_never_is() {
    let (limiter, app) = serve(per_minute(1).and(Limit::fixed_window(4, MINUTE).for_everyone()));
    let handle = limiter.handle("p").unwrap();
    let address: IpAddr = "::ffff:203.0.113.1".parse().unwrap();
    assert_eq!(app.get("/").status().await, 200);
    assert!(handle.acquire("203.0.113.1").await.is_ok());
    let response = handle.acquire(address).await.unwrap_err().into_response();
    assert_eq!((response.status().as_u16(), &response.headers()["retry-after"]), (429, &60.into()));
    for _ in 0..2 {
        handle.reset(address).await.unwrap();
        assert_eq!(app.get("/").status().await, 200);
    }
    handle.reset(address).await.unwrap();
    assert_eq!(app.get("/").status().await, 429, "a reset leaves the limit for everyone alone");
}

#[test]
fn a_plan_that_reads_the_request_cannot_be_used_by_hand() {
    let limiter =
        RateLimiter::builder().check_only(module_path!()).policy("p", Policy::plan(|_| Policy::unlimited()));
    assert!(limiter.build().unwrap().handle("p").unwrap_err().to_string().contains("cannot be used by hand"));
}

#[tokio::test(start_paused = true)]
async fn by_hand_a_pair_of_text_and_address_needs_both() {
    let pair = Limit::fixed_window(1, MINUTE).per(Key::manual().and(Key::ip()));
    let handle_on = |policy| builder!().policy("p", policy).build().unwrap().handle("p").unwrap();
    let handle = handle_on(pair.clone());
    let passes = async |name, address: &str| handle.acquire((name, address.parse().unwrap())).await.is_ok();
    assert!(passes("ada", "2001:db8::1").await && !passes("ada", "2001:db8::2").await);
    assert!(passes("ada", "192.0.2.1").await && passes("bob", "192.0.2.1").await);
    assert_eq!(handle.acquire("ada").await.unwrap_err().status(), 500);

    assert!(handle_on(pair.report_only()).acquire("ada").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_misspelt_path_parameter_is_warned_of_once() {
    let logs = logs::capture();
    let app = once_per(Key::header("key").and(Key::path_param("id")));
    assert_eq!(app.get("/a/1").times(2).await, [200, 429]);
    assert_eq!(logs.containing("WARN"), [""; 0], "it is the header that is missing");
    assert_eq!(once_per(Key::path_param("di")).get("/a/1").times(3).await, [200, 429, 429]);
    assert!(logs.only("WARN").contains("path parameter's name"));
}

#[tokio::test(start_paused = true)]
async fn each_plan_is_asked_once_whether_or_not_the_request_needs_a_future() {
    let limit = Limit::fixed_window(1, MINUTE);
    for (chosen, second) in [(limit.per_ip(), 429), (limit.queue(1).per_ip(), 200)] {
        let asked = Arc::new(AtomicUsize::new(0));
        let plan = |chosen: Policy| {
            let asked = asked.clone();
            Policy::plan(move |_| {
                asked.fetch_add(1, Relaxed);
                chosen.clone()
            })
        };
        let (_, app) = serve(plan(per_minute(9)).and(plan(chosen)).and(plan(per_minute(8))));
        assert_eq!(app.get("/").times(2).await, [200, second]);
        assert_eq!(asked.load(Relaxed), 6);
    }
}

#[tokio::test(start_paused = true)]
async fn the_spellings_of_a_number_or_a_uuid_are_one_key() {
    let app = once_per(Key::path_param("id"));
    let uuid = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    let (braced, urn) = (format!("%7B{uuid}%7D"), format!("urn:uuid:{uuid}"));
    let groups = [
        &["7", "007", "+7", "%2B%37", "00000000000000000000000000000007"][..],
        &["-7", "-07"],
        &["0", "-0", "000"],
        &["70"],
        &[uuid, &uuid.to_uppercase(), &uuid.replace('-', ""), &braced, &urn],
        &["ada"],
        &["Ada"],
        &["+"],
    ];
    assert_keys(groups.map(|ids| ids.iter().map(|id| app.get(&format!("/a/{id}"))).collect())).await;
}

#[tokio::test(start_paused = true)]
async fn the_spellings_of_an_authorization_scheme_are_one_key() {
    let app = once_per(Key::header("Authorization"));
    let groups = [
        &["Bearer x", "bearer x", "BEARER  x", "Bearer\tx "][..],
        &["Bearer X"],
        &["Basic x"],
        &["x"],
        &[" x"],
    ];
    assert_keys(
        groups.map(|values| values.iter().map(|it| app.get("/").header("authorization", it)).collect()),
    )
    .await;
}
