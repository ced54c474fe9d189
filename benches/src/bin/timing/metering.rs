//! Limits on a handler's arguments, settling, calendar quotas, and the file store.

use std::time::Instant;

use axum::{
    Router,
    extract::FromRequestParts,
    http::request::Parts,
    routing::{MethodRouter, get},
};
use futures_util::FutureExt;
use ratelimit_benches::*;
use ratelimit_runtime::{Builder, FileStore, Key, Limit, Period, Policy, Reservation, enable_rate_limiting};

use crate::layer::runner;

/// Stands in for authentication, and takes no time.
struct User(std::net::IpAddr);

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = ();

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, ()> {
        let peer = request.extensions.get::<axum::extract::ConnectInfo<std::net::SocketAddr>>();
        peer.map(|peer| Self(peer.ip())).ok_or(())
    }
}

#[enable_rate_limiting("p", cost = 2)]
async fn settled(reservation: Reservation) -> &'static str {
    reservation.settle(1);
    "ok"
}

#[enable_rate_limiting("p", key = user.0)]
async fn keyed(user: User) -> &'static str {
    "ok"
}

#[enable_rate_limiting("p", cost = 1 + u8::from(user.0.is_ipv4()))]
async fn metered(user: User, reservation: Reservation) -> &'static str {
    reservation.settle(1);
    "ok"
}

fn app(builder: Builder, policy: Policy, route: MethodRouter) -> Router {
    Router::new().route("/", route).layer(builder.policy("p", policy).build().unwrap().layer()).with_state(())
}

/// Each lets a client send `count` requests, or one fewer if it is estimated at two.
fn apps(count: u32, in_file: impl Fn() -> Builder) -> Vec<(&'static str, Router)> {
    let (limit, month) =
        (bucket(count), Limit::calendar(count.into(), Period::Month).time_zone("Asia/Tokyo"));
    let plan = Policy::plan_for(move |user: &User| month.per(Key::value("user", user.0)));
    vec![
        ("A plain attribute", app(builder(), limit.per_ip(), get(annotated))),
        ("Settled", app(builder(), limit.per_ip(), get(settled))),
        ("A calendar quota", app(builder(), month.per_ip().local(), get(annotated))),
        ("A plain attribute, in a file", app(in_file(), limit.per_ip(), get(annotated))),
        ("A key from an argument", app(builder(), limit.per(Key::manual()), get(keyed))),
        (
            "A plan and a cost from an argument, a calendar quota, settled, in a file",
            app(in_file(), plan, get(metered)),
        ),
    ]
}

pub fn run() {
    let folder = tempfile::tempdir().unwrap();
    let open = |name: &str| builder().store(FileStore::open(folder.path().join(name)).unwrap());
    let in_new_file = || open(&fastrand::u64(..).to_string());
    for (name, mut app) in apps(2, in_new_file) {
        assert!(matches!([0; 3].map(|_| send(&mut app, request(1))), [200, _, 429]), "{name}");
    }
    let (names, apps): (Vec<_>, Vec<_>) = apps(PLENTY, in_new_file).into_iter().unzip();
    let times = race(
        21,
        apps.into_iter().chain([under_empty_layer()]).map(|app| runner(app, 200, request)).collect(),
    );
    heading("Metering (ns added to an admitted request)", &["Request", "Added", "Against the first"]);
    let added = |time: f64| time - times[names.len()];
    for (name, time) in names.iter().zip(&times) {
        println!("| {name} | {:.0} | {:.2} |", added(*time), added(*time) / added(times[0]));
    }

    heading("A file store", &["Limit", "Keys", "Open and build (ms)", "Close (ms)", "File (MB)"]);
    let limits =
        [("Calendar", Limit::calendar(1, Period::Year)), ("Fixed window", Limit::fixed_window(1, HOUR))];
    for ((name, limit), keys) in limits.into_iter().flat_map(|limit| [(limit, 10_000), (limit, 1_000_000)]) {
        let file = format!("{name}{keys}");
        let start =
            || open(&file).policy("p", limit.per(Key::manual())).build().unwrap().handle("p").unwrap();
        let passes = |handle: &ratelimit_runtime::PolicyHandle| {
            (0..keys)
                .filter(|key: &usize| handle.acquire(&key.to_string()).now_or_never().unwrap().is_ok())
                .count()
        };
        let first = start();
        assert_eq!(passes(&first), keys);
        let closing = Instant::now();
        drop(first);
        let (closing, opening) = (closing.elapsed(), Instant::now());
        let (second, opening) = (start(), opening.elapsed());
        assert_eq!(passes(&second), 0);
        drop(second);
        let size = std::fs::metadata(folder.path().join(&file)).unwrap().len() as f64 / 1e6;
        println!("| {name} | {keys} | {} | {} | {size:.0} |", opening.as_millis(), closing.as_millis());
    }
}
