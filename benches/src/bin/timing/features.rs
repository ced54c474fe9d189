//! Time added to a request by everything else that users turn on.

use axum::{Router, http::HeaderValue, routing::get};
use futures_util::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use ratelimit_benches::*;
use ratelimit_runtime::{Key, Limit, Metrics, Policy, Proxy, QuotaHeaders, disable_rate_limiting};
use tower::Service;

use crate::layer::{CLIENTS, runner};

#[disable_rate_limiting]
async fn exempt() -> &'static str {
    "ok"
}

/// Apps that let a client send `count` requests. The last two limit only what is in flight, or nothing.
fn apps(count: u32) -> Vec<(&'static str, Router)> {
    let limit = bucket(count);
    let by_header = || limit.per(Key::header("x-api-key"));
    let with = |builder| under_global(builder, limit.per_ip());
    let global = |policy| under_global(builder(), policy);
    let many =
        (0..1000).fold(builder(), |builder, name| builder.policy(&format!("policy-{name}"), limit.per_ip()));
    let limiter = builder().global(limit.per_ip()).policy("p", limit.per_ip()).build().unwrap();
    let plan = Policy::plan(move |request| {
        limit.per(Key::value("user", request.headers["x-api-key"].to_str().unwrap()))
    });
    vec![
        ("Per IP", with(builder())),
        ("Per header", global(by_header())),
        (
            "Proxy walk, three entries",
            with(builder().proxy(Proxy::trusted(
                "x-forwarded-for",
                ["0.0.0.0/1", "128.0.0.0/2", "192.0.0.0/3", "224.0.0.0/4", "240.0.0.0/5"],
            ))),
        ),
        ("Plan", global(plan)),
        ("Two limits combined", global(limit.per_ip().and(by_header()))),
        ("Queue, not needed", global(limit.queue(10).max_wait(std::time::Duration::from_millis(1)).per_ip())),
        ("Quota headers, IETF", with(builder().quota_headers(QuotaHeaders::IetfDraft10))),
        ("Quota headers, `X-RateLimit`", with(builder().quota_headers(QuotaHeaders::XRateLimit))),
        ("Metrics, Prometheus", with(builder().observer(Metrics::default()))),
        ("Attribute, among 1,000 policies", under_attribute(many, limit.per_ip())),
        (
            "Global limit and attribute",
            Router::new().route("/", get(annotated)).layer(limiter.layer()).with_state(()),
        ),
        ("Concurrency", global(Limit::concurrency(count.into()).per_ip())),
        ("Exempt route", Router::new().route("/", get(exempt)).layer(limiter.layer()).with_state(())),
    ]
}

pub fn run() {
    PrometheusBuilder::new().install_recorder().unwrap();
    let text = |text: String| HeaderValue::from_static(text.leak());
    let values: Vec<_> = (0..CLIENTS)
        .map(|n| {
            [
                text(format!("key_{n:028}")),
                text(format!("192.0.2.1, 248.0.{}.{}, 10.0.0.2", n / 256, n % 256)),
            ]
        })
        .collect();
    let request = |client: usize| {
        let (mut request, [key, forwarded]) = (request(client), values[client].clone());
        request.headers_mut().insert("x-api-key", key);
        request.headers_mut().insert("x-forwarded-for", forwarded);
        request
    };
    let mut strict = apps(1);
    let [(_, mut lifted), (_, mut concurrent)] = [(); 2].map(|()| strict.pop().unwrap());
    for (name, mut app) in strict {
        assert_eq!([0; 2].map(|_| send(&mut app, request(1))), [200, 429], "{name}");
    }
    let _unread = concurrent.call(request(1)).now_or_never().unwrap();
    assert_eq!(send(&mut concurrent, request(1)), 429);
    assert_eq!([0; 2].map(|_| send(&mut lifted, request(1))), [200, 200]);
    let (names, apps): (Vec<_>, Vec<_>) = apps(PLENTY).into_iter().unzip();
    let times = race(
        21,
        apps.into_iter().chain([under_empty_layer()]).map(|app| runner(app, 200, request)).collect(),
    );
    heading("Features (ns added to an admitted request)", &["Feature", "Added"]);
    for (name, time) in names.iter().zip(&times) {
        println!("| {name} | {:.0} |", time - times[names.len()]);
    }
}
