//! Every algorithm on every kind of key, in words that release 0.1.0 also understands.

use axum::{Router, routing::get};
use ratelimit_runtime::{Builder, Key, Limit, Policy};

use crate::support::{Call, Client, DAY, timed};

#[derive(Clone)]
struct User(u64);

/// Each policy allows nine requests.
pub fn policies() -> Vec<(String, Policy)> {
    let mut policies = Vec::new();
    let limits = timed(9, DAY).into_iter().chain([Limit::concurrency(9)]);
    for (algorithm, limit) in ["fixed", "sliding", "bucket", "concurrency"].into_iter().zip(limits) {
        let kinds = [
            ("ip", limit.per_ip()),
            ("everyone", limit.for_everyone()),
            ("header", limit.per(Key::header("key"))),
            ("path", limit.per(Key::path_param("id"))),
            ("route", limit.per(Key::route())),
            ("extension", limit.per(Key::extension(|user: &User| user.0))),
            ("closure", limit.per(Key::from_fn(|request| Some(request.method.clone())))),
            ("fallback", limit.per(Key::header("absent"))),
            ("and", limit.per(Key::header("key").and(Key::ip()))),
            ("or", limit.per(Key::header("absent").or(Key::header("key")))),
            ("plan", Policy::plan(move |_| limit.per(Key::value("user", 7)))),
            ("second", Limit::fixed_window(99, DAY).per_ip().local().and(limit.per_ip())),
            ("third", (timed(99, DAY)[2].per_ip().and(timed(99, 2 * DAY)[1].per_ip())).and(limit.per_ip())),
        ];
        policies.extend(kinds.map(|(kind, policy)| (format!("{algorithm}-{kind}"), policy)));
    }
    policies
}

pub fn app(builder: Builder, policies: &[(String, Policy)]) -> Router {
    let declare = |builder: Builder, (name, policy): &(String, Policy)| builder.policy(name, policy.clone());
    let limiter = policies.iter().fold(builder, declare).build().unwrap();
    let endless =
        async || axum::body::Body::from_stream(futures_util::stream::pending::<std::io::Result<String>>());
    let route = |app: Router, (name, _): &(String, Policy)| {
        app.route(&format!("/{name}/{{id}}"), get(endless).route_layer(limiter.policy_layer(name).unwrap()))
    };
    policies.iter().fold(Router::new(), route).layer(limiter.layer())
}

pub fn request(app: &Router, policy: &str) -> Call {
    app.get(&format!("/{policy}/7")).header("key", "secret").with(User(7)).from("2001:db8:1:200::1")
}
