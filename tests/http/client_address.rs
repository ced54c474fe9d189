//! Who the client is.

use axum::{Router, routing::get};
use ratelimit_runtime::{Builder, ClientIp, Proxy};
use serde::Deserialize;

use crate::{
    builder,
    support::{Call, Client, logs, per_minute},
};

const XFF: &str = "x-forwarded-for";

fn app(builder: Builder) -> Router {
    let limiter = builder.global(per_minute(2)).build().unwrap();
    Router::new().route("/", get(async |ClientIp(client)| client.to_string())).layer(limiter.layer())
}

fn behind(header: &str) -> Router {
    app(builder!().proxy(Proxy::trusted(header, ["10.0.0.0/8"])))
}

fn via_proxy(app: &Router) -> Call {
    app.get("/").from("10.0.0.1")
}

#[tokio::test(start_paused = true)]
async fn every_recorded_case_finds_its_client() {
    #[derive(Deserialize)]
    struct Case {
        name: String,
        peer: String,
        trust: Option<Trust>,
        headers: Vec<(String, String)>,
        client: String,
    }

    #[derive(Deserialize)]
    struct Trust {
        header: String,
        proxies: Option<Vec<String>>,
        hops: Option<usize>,
    }

    let cases = include_str!("../data/client-address.jsonl").lines();
    assert_eq!(cases.clone().count(), 49);
    for case in cases.map(|line| serde_json::from_str::<Case>(line).unwrap()) {
        let builder = match case.trust {
            Some(Trust { header, hops: Some(hops), .. }) => builder!().proxy(Proxy::hops(&header, hops)),
            Some(Trust { header, proxies, .. }) => {
                builder!().proxy(Proxy::trusted(&header, proxies.unwrap()))
            }
            None => builder!(),
        };
        let call = app(builder).get("/").from(&case.peer);
        let call = case.headers.iter().fold(call, |call, (name, value)| call.header(name, value));
        assert_eq!(call.await.body, case.client, "{}", case.name);
    }
}

#[tokio::test(start_paused = true)]
async fn clients_behind_a_trusted_proxy_have_their_own_limits() {
    let logs = logs::capture();
    let app = behind(XFF);
    assert_eq!(via_proxy(&app).header(XFF, "203.0.113.1").times(3).await, [200, 200, 429]);
    assert_eq!(via_proxy(&app).header(XFF, "203.0.113.2").status().await, 200);
    assert_eq!(logs.containing("WARN"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn behind_an_unknown_proxy_they_share_one_and_a_single_warning_names_the_setting() {
    let logs = logs::capture();
    let app = app(builder!());
    assert_eq!(app.get("/").from("198.51.100.1").header(XFF, "203.0.113.1").status().await, 200);
    assert_eq!(app.get("/").from("10.0.0.2").header("accept", "*/*").status().await, 200);
    assert_eq!(logs.containing("WARN"), [""; 0], "neither looks like a proxy");
    assert_eq!(via_proxy(&app).header(XFF, "203.0.113.1").times(3).await, [200, 200, 429]);
    assert_eq!(via_proxy(&app).header(XFF, "203.0.113.2").status().await, 429);
    assert!(logs.only("WARN").contains(r#".proxy(Proxy::trusted("x-forwarded-for", ["10.0.0.1"]))"#));
}

#[tokio::test(start_paused = true)]
async fn a_new_forged_entry_or_source_port_is_no_new_client() {
    let requests: [fn(Call, u16) -> Call; 5] = [
        |call, n| call.header(XFF, format!("192.0.2.{n}, 203.0.113.7, 10.0.0.2")),
        |call, n| call.header(XFF, format!("192.0.2.{n}")).header(XFF, "203.0.113.7, 10.0.0.2"),
        |call, n| call.from("203.0.113.7").header(XFF, format!("192.0.2.{n}")),
        |call, n| call.header(XFF, format!("203.0.113.7:500{n}")),
        |call, n| call.header(XFF, format!("[2001:db8::1]:500{n}")),
    ];
    for request in requests {
        let app = behind(XFF);
        for (n, status) in (1..).zip([200, 200, 429]) {
            assert_eq!(request(via_proxy(&app), n).status().await, status);
        }
        assert_eq!(via_proxy(&app).header(XFF, "203.0.113.8:5001").status().await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn no_bytes_from_the_client_hide_the_proxys_entry() {
    let mut random = fastrand::Rng::with_seed(1);
    let pieces: [&[u8]; 12] =
        [b"\"", b"\\", b",", b";", b"for=", b"\xff", b" ", b"[", b"]", b":", b"10.0.0.9", b"192.0.2.1"];
    let entries = [(XFF, ", 203.0.113.7"), ("forwarded", r#", by="a\\";FOR="203.0.113.7:80";host="b,\"c""#)];
    for (header, entry) in entries {
        let app = app(builder!().proxy(Proxy::trusted(header, ["10.0.0.0/8"])).allow(["203.0.113.7"]));
        for _ in 0..500 {
            let forged = (0..random.usize(..9)).flat_map(|_| pieces[random.usize(..pieces.len())]);
            let value: Vec<u8> = forged.chain(entry.as_bytes()).copied().collect();
            assert_eq!(
                via_proxy(&app).header(header, &value).await.body,
                "203.0.113.7",
                "{}",
                value.escape_ascii()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn unusual_entries_are_read_or_stop_the_walk() {
    let endless = format!("203.0.113.7, 10.0.0.3{}", ", 10.0.0.2".repeat(64));
    let cases = [
        (XFF, endless.as_str(), "10.0.0.2"),
        (XFF, "[2001:db8::1]x", "10.0.0.1"),
        (XFF, "[2001:db8::1]:x", "10.0.0.1"),
        (XFF, "64:ff9b::203.0.113.7", "203.0.113.7"),
        ("forwarded", r#"for=192.0.2.1, for=10.0.0.2;note="\\", for=10.0.0.3"#, "192.0.2.1"),
        ("cloudfront-viewer-address", "2001:db8::7:443", "2001:db8::7"),
        ("cloudfront-viewer-address", "203.0.113.7:443", "203.0.113.7"),
        ("cloudfront-viewer-address", "203.0.113.7:x", "10.0.0.1"),
    ];
    for (header, value, client) in cases {
        assert_eq!(via_proxy(&behind(header)).header(header, value).await.body, client, "{value}");
    }
}

#[tokio::test(start_paused = true)]
async fn ipv6_is_grouped_by_prefix_after_ipv4_is_unmapped() {
    // Two addresses that are one client, and a third that is another.
    let cases = [
        (None, ["2001:db8:0:100::1", "2001:db8:0:1ff::2", "2001:db8:0:200::1"]),
        (Some(64), ["2001:db8::1", "2001:db8::ffff:2", "2001:db8:0:1::1"]),
        (Some(128), ["2001:db8::1", "2001:db8::1", "2001:db8::2"]),
        (None, ["::ffff:203.0.113.1", "203.0.113.1", "::ffff:203.0.113.2"]),
        (None, ["64:ff9b::203.0.113.1", "203.0.113.1", "64:ff9b::203.0.113.2"]),
        (None, ["::1", "::1", "0.0.0.1"]),
    ];
    for (prefix, [one, same, other]) in cases {
        let app = app(prefix.into_iter().fold(builder!(), Builder::ipv6_prefix));
        assert_eq!(app.get("/").from(one).passes_of(3).await, 2);
        assert_eq!(app.get("/").from(same).status().await, 429, "{same}");
        assert_eq!(app.get("/").from(other).status().await, 200, "{other}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_allow_list_is_never_limited() {
    let allowed =
        ["192.0.2.128/25", "192.0.2.200/32", "2001:db8::/32", "198.51.100.7", "::ffff:172.16.0.0/108"];
    let app = app(builder!().proxy(Proxy::trusted(XFF, ["10.0.0.1"])).allow(allowed));
    let clients =
        [("192.0.2.128", 5), ("192.0.2.255", 5), ("192.0.2.127", 2), ("2001:db8:9::1", 5), ("2001:db9::", 2)];
    for (client, expected) in
        clients.into_iter().chain([("198.51.100.7", 5), ("198.51.100.8", 2), ("172.31.0.1", 5)])
    {
        assert_eq!(via_proxy(&app).header(XFF, client).passes_of(5).await, expected, "{client}");
    }
    assert_eq!(app.get("/").header(XFF, "198.51.100.7").passes_of(5).await, 2, "not by claiming to be on it");
}

#[cfg(unix)]
#[tokio::test]
async fn on_a_unix_socket_the_header_names_the_client_if_the_socket_is_trusted() {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{UnixListener, UnixStream},
    };

    let proxies = [
        (Proxy::trusted(XFF, ["unix"]), true),
        (Proxy::hops(XFF, 1), true),
        (Proxy::trusted(XFF, ["10.0.0.1"]), false),
    ];
    for (proxy, is_trusted) in proxies {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        tokio::spawn(
            axum::serve(UnixListener::bind(&path).unwrap(), app(builder!().proxy(proxy))).into_future(),
        );
        for (client, status) in [
            ("203.0.113.1", 200),
            ("203.0.113.1", 200),
            ("203.0.113.1", 429),
            ("203.0.113.2", 200),
            ("", 500),
        ] {
            let mut socket = UnixStream::connect(&path).await.unwrap();
            let request =
                format!("GET / HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{XFF}: {client}\r\n\r\n");
            socket.write_all(request.as_bytes()).await.unwrap();
            let mut response = String::new();
            socket.read_to_string(&mut response).await.unwrap();
            assert!(
                response.starts_with(&format!("HTTP/1.1 {}", if is_trusted { status } else { 500 })),
                "{response}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_proxy_setting_that_cannot_work_fails_at_startup() {
    let cases = [
        (Proxy::trusted(XFF, ["10.0.0/8"]), r#""10.0.0/8" is neither an address nor a range"#),
        (Proxy::trusted(XFF, ["0.0.0.0/0"]), "would let every client choose its own address"),
        (Proxy::trusted("x y", ["10.0.0.1"]), r#""x y" is not a header name"#),
        (Proxy::hops(XFF, 0), "`hops` is 0, and must be from 1 to 64"),
    ];
    for (proxy, expected) in cases {
        let error = builder!().proxy(proxy).build().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_proxy_setting_that_misses_the_real_proxy_is_warned_of() {
    let settings = [
        (Proxy::trusted(XFF, ["127.0.0.1"]), 1),
        (Proxy::trusted("forwarded", ["10.0.0.0/8"]), 1),
        (Proxy::hops(XFF, 2), 1),
        (Proxy::hops(XFF, 1), 0),
        (Proxy::trusted(XFF, [""; 0]), 0),
    ];
    for (proxy, warnings) in settings {
        let logs = logs::capture();
        let app = app(builder!().proxy(proxy.clone()));
        assert_eq!(via_proxy(&app).header(XFF, "203.0.113.1").times(2).await, [200, 200]);
        assert_eq!(logs.containing("WARN").len(), warnings, "{proxy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_of_allow_adds_to_the_list() {
    let app = app(builder!().allow(["192.0.2.1"]).allow(["192.0.2.2"]));
    for (client, passes) in [("192.0.2.1", 5), ("192.0.2.2", 5), ("192.0.2.3", 2)] {
        assert_eq!(app.get("/").from(client).passes_of(5).await, passes, "{client}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_advice_fits_fly_and_a_socket_whose_proxy_sends_no_header() {
    let logs = logs::capture();
    let on_fly = |app: &Router, client| {
        via_proxy(app).header(XFF, format!("{client}, 66.241.124.1")).header("fly-client-ip", client)
    };
    on_fly(&app(builder!()), "203.0.113.1").await;
    assert!(logs.only("WARN").contains(r#".proxy(Proxy::hops("fly-client-ip", 1))"#));
    let advised = app(builder!().proxy(Proxy::hops("fly-client-ip", 1)));
    for client in ["203.0.113.1", "203.0.113.2"] {
        assert_eq!(on_fly(&advised, client).passes_of(3).await, 2);
    }

    assert_eq!(
        app(builder!().proxy(Proxy::trusted(XFF, ["unix"]))).get("/").without_peer().status().await,
        500
    );
    assert!(logs.only("ERROR").contains("no address in `x-forwarded-for`. Have the proxy set that header"));
}
