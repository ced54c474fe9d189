//! Which limits apply.

use axum::{
    Extension, Json, Router,
    extract::Request,
    middleware::{Next, from_fn},
    routing::{any, get, post},
};
use ratelimit_runtime::{
    Builder, Key, Limit, Policy, RateLimiter, disable_rate_limiting, enable_rate_limiting,
};

use crate::{
    builder,
    support::{Client, MINUTE, SECOND, logs, ok, pass_seconds, per_minute},
};

#[enable_rate_limiting("one")]
async fn one() {}

#[enable_rate_limiting("one")]
async fn one_with_body(_: Json<u8>) {}

#[enable_rate_limiting("nine")]
async fn nine() {}

#[enable_rate_limiting("nine", "slots", cost = 4)]
async fn heavy() {}

#[enable_rate_limiting("burst", "three")]
async fn burst_first() {}

#[enable_rate_limiting("three", "burst")]
async fn burst_last() {}

#[enable_rate_limiting("user")]
async fn profile() {}

#[disable_rate_limiting]
async fn health() {}

#[derive(Clone)]
struct User(String);

fn policies() -> Builder {
    builder!()
        .policy("one", per_minute(1))
        .policy("two", per_minute(2))
        .policy("three", per_minute(3))
        .policy("nine", per_minute(9))
        .policy("slots", Limit::concurrency(1).per_ip())
        .policy("burst", Limit::fixed_window(2, SECOND).per_ip())
        .policy("user", Limit::fixed_window(1, MINUTE).per(Key::extension(|user: &User| user.0.clone())))
}

fn with_global(count: u64) -> RateLimiter {
    policies().global(per_minute(count)).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_global_limit_counts_404s_and_405s_and_each_request_once() {
    let limiter = with_global(4);
    let app = Router::new()
        .route("/", get(ok))
        .route("/one", get(one))
        .layer(limiter.layer())
        .layer(limiter.layer());
    assert_eq!(app.get("/missing").status().await, 404);
    assert_eq!(app.post("/").status().await, 405);
    assert_eq!(app.get("/one").status().await, 200);
    assert_eq!(app.get("/").times(2).await, [200, 429]);
    assert_eq!(app.get("/missing").status().await, 429);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_its_policy_refuses_costs_the_global_limit_one() {
    let app = Router::new().route("/", get(ok)).route("/one", get(one)).layer(with_global(5).layer());
    assert_eq!(app.get("/one").times(3).await, [200, 429, 429]);
    assert_eq!(app.get("/").passes_of(5).await, 2);
}

#[tokio::test(start_paused = true)]
async fn an_exempt_route_neither_spends_nor_meets_the_global_limit() {
    let app = Router::new().route("/a", get(ok)).route("/health", get(health)).route("/any", any(health));
    let app = app.layer(with_global(2).layer());
    assert_eq!(app.get("/health").passes_of(10).await, 10);
    assert_eq!(app.get("/a").times(3).await, [200, 200, 429]);
    assert_eq!(app.get("/health").passes_of(10).await, 10);
    assert_eq!(app.call("HEAD", "/health").passes_of(10).await, 10);
    assert_eq!(app.call("PURGE", "/any").passes_of(10).await, 10);
    assert_eq!(app.get("/health").without_peer().passes_of(10).await, 10);
    assert_eq!(app.post("/health").status().await, 429, "a 405 is not the handler's");
}

#[tokio::test(start_paused = true)]
async fn only_the_nearest_declaration_applies() {
    // The groups from the outside in, and how many requests pass to a plain handler, to one
    // under `nine`, and to an exempt one. The global limit is 12.
    let cases: [(&[&str], _); 7] = [
        (&[], [12, 9, 20]),
        (&["two"], [2, 9, 20]),
        (&["exempt"], [20, 9, 20]),
        (&["two", "three"], [3, 9, 20]),
        (&["two", "exempt"], [20, 9, 20]),
        (&["exempt", "three"], [3, 9, 20]),
        (&["one", "exempt", "two"], [2, 9, 20]),
    ];
    for (groups, expected) in cases {
        let limiter = with_global(12);
        let mut app = Router::new().route("/0", get(ok)).route("/1", get(nine)).route("/2", get(health));
        for name in groups.iter().rev() {
            let layer =
                if *name == "exempt" { limiter.exempt_layer() } else { limiter.policy_layer(name).unwrap() };
            app = Router::new().merge(app.route_layer(layer));
        }
        let app = Router::new().nest("/v1", app).layer(limiter.layer());
        for (route, expected) in expected.into_iter().enumerate() {
            let call = app.get(&format!("/v1/{route}")).from(&format!("203.0.113.{route}"));
            assert_eq!(call.passes_of(20).await, expected, "route {route} in {groups:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_enabled_handler_in_an_exempt_group_meets_the_global_limit() {
    let limiter = with_global(2);
    let app = Router::new().route("/", get(nine)).route_layer(limiter.exempt_layer()).layer(limiter.layer());
    assert_eq!(app.get("/").passes_of(9).await, 2);
}

#[tokio::test(start_paused = true)]
async fn several_policies_all_apply_in_either_order() {
    for route in [get(burst_first), get(burst_last)] {
        let app = Router::new().route("/", route).layer(policies().build().unwrap().layer());
        assert_eq!(app.get("/").times(2).await, [200, 200]);
        assert_eq!(app.get("/").await.retry_after(), Some(1));
        pass_seconds(2).await;
        assert_eq!(app.get("/").status().await, 200);
        assert_eq!(app.get("/").await.retry_after(), Some(58));
    }
}

#[tokio::test(start_paused = true)]
async fn a_cost_weighs_only_the_handlers_own_time_based_limits() {
    let app = Router::new().route("/", get(ok)).route("/heavy", get(heavy)).route("/nine", get(nine));
    let app = app.layer(with_global(6).layer());
    assert_eq!(app.get("/heavy").times(3).await, [200, 200, 429]);
    assert_eq!(app.get("/nine").times(2).await, [200, 429]);
    assert_eq!(app.get("/").times(2).await, [200, 429]);
}

#[tokio::test(start_paused = true)]
async fn with_two_limiters_names_resolve_in_the_inner_and_disable_lifts_both() {
    let outer = builder!().check_only("nowhere").global(per_minute(5));
    let outer = ["one", "three", "nine", "slots", "burst", "user"]
        .iter()
        .fold(outer, |outer, name| outer.policy(name, per_minute(100)));
    let app = Router::new().route("/", get(ok)).route("/one", get(one)).route("/health", get(health));
    let app = app.layer(with_global(7).layer()).layer(outer.build().unwrap().layer());
    assert_eq!(app.get("/one").times(2).await, [200, 429]);
    assert_eq!(app.get("/").passes_of(9).await, 3);
    assert_eq!(app.get("/health").passes_of(20).await, 20);
}

#[tokio::test(start_paused = true)]
async fn routes_share_a_policys_counters_and_limiters_share_nothing() {
    let routes = Router::new().route("/a", get(one)).route("/b", post(one_with_body)).route("/c", get(nine));
    for app in [0, 1].map(|_| routes.clone().layer(policies().build().unwrap().layer())) {
        assert_eq!(app.get("/a").status().await, 200);
        assert_eq!(app.post("/b").json("not JSON").status().await, 429, "refused before the extractor");
        assert_eq!(app.get("/c").passes_of(10).await, 9);
    }
}

async fn authenticate(mut request: Request, next: Next) -> axum::response::Response {
    let user = User(request.uri().query().unwrap_or_default().into());
    request.extensions_mut().insert(user);
    next.run(request).await
}

#[tokio::test(start_paused = true)]
async fn a_handlers_policy_sees_the_user_wherever_authentication_sits() {
    let routes = Router::new().route("/", get(profile));
    let inside = routes.clone().layer(from_fn(authenticate)).layer(with_global(9).layer());
    let outside = routes.layer(with_global(9).layer()).layer(from_fn(authenticate));
    for app in [inside, outside] {
        assert_eq!(app.get("/?u1").times(2).await, [200, 429]);
        assert_eq!(app.get("/?u2").times(2).await, [200, 429]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_group_outside_authentication_falls_back_to_the_address_and_says_so_once() {
    let logs = logs::capture();
    let group = policies().build().unwrap().policy_layer("user").unwrap();
    let app = Router::new().route("/", get(ok)).layer(Extension(User("u1".into()))).route_layer(group);
    assert_eq!(app.get("/").times(3).await, [200, 429, 429]);
    assert!(logs.only("lacked the key").contains("add it after the limiter's layer"));
}

#[tokio::test(start_paused = true)]
async fn a_wait_covers_both_the_global_limit_and_the_policy() {
    let slow_global = policies().global(Limit::fixed_window(2, 10 * MINUTE).per_ip()).build().unwrap();
    let app = Router::new().route("/", get(one)).layer(slow_global.layer());
    assert_eq!(app.get("/").status().await, 200);
    assert_eq!(app.get("/").await.retry_after(), Some(600), "this request took the last global permit");

    let quick_global = policies().global(Limit::fixed_window(1, SECOND).per_ip()).build().unwrap();
    let app = Router::new().route("/", get(one)).layer(quick_global.layer());
    assert_eq!(app.get("/").status().await, 200);
    assert_eq!(app.get("/").await.retry_after(), Some(60));
    pass_seconds(60).await;
    assert_eq!(app.get("/").status().await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_global_refusal_neither_runs_a_policys_closures_nor_guesses_its_key() {
    let hourly =
        Limit::fixed_window(1, 60 * MINUTE).per(Key::extension(|user: &User| user.0.clone()).or(Key::ip()));
    let weighted = per_minute(99).cost(|request| request.extensions.get::<User>().unwrap().0.len() as u64);
    let limiter = policies()
        .global(Limit::fixed_window(2, SECOND).per_ip())
        .policy("hourly", hourly)
        .policy("weighted", weighted);
    let limiter = limiter.build().unwrap();
    let under = |name| get(ok).route_layer(limiter.policy_layer(name).unwrap());
    let signed_in = Router::new().route("/hourly", under("hourly")).route("/weighted", under("weighted"));
    let app =
        signed_in.layer(from_fn(authenticate)).route("/anonymous", under("hourly")).layer(limiter.layer());
    assert_eq!(app.get("/anonymous").times(2).await, [200, 429]);
    assert_eq!(app.get("/hourly?ada").await.retry_after(), Some(1));
    assert_eq!(app.get("/weighted?ada").await.retry_after(), Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_policys_wait_covers_what_a_global_plan_chose_before_the_path_was_stripped() {
    let hourly = |count| Limit::fixed_window(count, 60 * MINUTE).per_ip();
    for (for_the_api, wait) in [(Policy::unlimited(), 60), (hourly(2), 3600)] {
        let plan = Policy::plan_async(move |request| {
            std::future::ready(if request.uri.path().starts_with("/api") {
                for_the_api.clone()
            } else {
                hourly(1)
            })
        });
        let api = Router::new().route("/one", get(one));
        let app = Router::new().nest("/api", api).layer(policies().global(plan).build().unwrap().layer());
        assert_eq!(app.get("/api/one").status().await, 200);
        assert_eq!(app.get("/api/one").await.retry_after(), Some(wait));
    }
}

#[tokio::test(start_paused = true)]
async fn a_policys_wait_covers_an_outer_limiter_and_the_key_that_it_saw() {
    let hourly = Limit::fixed_window(2, 60 * MINUTE);
    for global in [hourly.per_ip(), hourly.per(Key::extension(|user: &User| user.0.clone()))] {
        let inner = Router::new().route("/", get(one)).layer(policies().build().unwrap().layer());
        let app =
            inner.layer(from_fn(authenticate)).layer(policies().global(global).build().unwrap().layer());
        assert_eq!(app.get("/?ada").status().await, 200);
        assert_eq!(app.get("/?ada").await.retry_after(), Some(3600));
    }
}

#[tokio::test(start_paused = true)]
async fn a_group_says_once_if_no_layer_applies_the_global_limit() {
    let logs = logs::capture();
    let limiter = with_global(1);
    let app = Router::new().route("/", get(ok)).route_layer(limiter.policy_layer("nine").unwrap());
    assert_eq!(app.clone().layer(limiter.layer()).get("/").times(2).await, [200, 429]);
    assert_eq!(logs.containing("WARN"), [""; 0]);
    assert_eq!(app.get("/").times(2).await, [200, 200]);
    assert!(logs.only("WARN").contains(".layer(limiter.layer())"));
}
