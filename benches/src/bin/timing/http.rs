//! Real HTTP on loopback, with wrk.

use std::{net::SocketAddr, process::Command};

use ratelimit_benches::*;

pub fn run() {
    // wrk has the other core.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let serve = |app: axum::Router| {
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        runtime.spawn(
            axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).into_future(),
        );
        move || {
            String::from_utf8(
                Command::new("wrk").args(["-t1", "-c64", "-d1s", &url]).output().unwrap().stdout,
            )
            .unwrap()
        }
    };
    let few = || bucket(9).per_ip();
    for app in [under_global(builder(), few()), under_attribute(builder(), few()), under_tower_governor(9)] {
        assert!(serve(app)().contains("Non-2xx"));
    }

    let apps = [
        ("No layer", routes()),
        ("An empty layer", under_empty_layer()),
        ("Global limit", under_global(builder(), bucket(PLENTY).per_ip())),
        ("Attribute", under_attribute(builder(), bucket(PLENTY).per_ip())),
        ("tower_governor", under_tower_governor(PLENTY)),
    ];
    let runners = apps.iter().map(|(_, app)| {
        let wrk = serve(app.clone());
        Box::new(move || {
            let report = wrk();
            assert!(!report.contains("Non-2xx"), "{report}");
            report.split("Requests/sec:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
        }) as Runner<'_>
    });
    let rates = race(15, runners.collect());
    heading("wrk, 64 connections on loopback", &["Server", "Requests a second", "Against no layer"]);
    for ((name, _), rate) in apps.iter().zip(&rates) {
        println!("| {name} | {rate:.0} | {:+.1}% |", (rate / rates[0] - 1.0) * 100.0);
    }
}
