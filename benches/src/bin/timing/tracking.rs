//! What the admin router's tracking of keys adds, and what others' bans cost a client.

use axum::Router;
use futures_util::FutureExt;
use ratelimit_benches::*;
use ratelimit_runtime::RateLimiter;

fn app(prepare: impl FnOnce(&RateLimiter)) -> Router {
    let limiter = builder()
        .policy("p", bucket(PLENTY).per_ip())
        .global(bucket(PLENTY).per_ip().ban([HOUR]))
        .build()
        .unwrap();
    prepare(&limiter);
    routes().layer(limiter.layer()).with_state(())
}

fn runner<'a>(mut app: Router, clients: usize) -> Runner<'a> {
    let mut sent = 0;
    Box::new(move || {
        nanos_each(50_000, |_| {
            sent += 1;
            assert_eq!(send(&mut app, request(sent % clients)), 200);
        })
    })
}

pub fn run() {
    heading(
        "Operations (ns added to an admitted request)",
        &["Clients", "Tracking keys", "10,000 others blocked"],
    );
    for clients in [10, 1000, 100_000] {
        let tracked = app(|limiter| drop(limiter.admin::<()>(|_| None)));
        let ruled = app(|limiter| {
            let handle = limiter.handle("global").unwrap();
            for other in 200_000..210_000 {
                handle.block(address(other), HOUR).now_or_never().unwrap().unwrap();
            }
        });
        let with_handle = app(|limiter| drop(limiter.handle("global")));
        let apps = [app(|_| ()), tracked, with_handle, ruled];
        let times = race(41, apps.into_iter().map(|app| runner(app, clients)).collect());
        println!("| {clients} | {:.0} | {:.0} |", times[1] - times[0], times[3] - times[2]);
    }
}
