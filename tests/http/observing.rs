//! Logs, metrics and report-only limits.

use axum::{Router, routing::get};
use metrics_exporter_prometheus::PrometheusBuilder;
use ratelimit_runtime::{Key, Limit, Metrics, Policy};
use tokio::time::{sleep, timeout};

use crate::{
    builder,
    support::{Client, MINUTE, SECOND, logs, ok, pass_seconds, per_minute},
};

fn app(policy: Policy) -> Router {
    let limiter = builder!().observer(Metrics::default()).policy("p", policy).build().unwrap();
    let routes =
        Router::new().route("/users/{id}", get(ok)).route("/slow", get(async || sleep(4 * SECOND).await));
    routes.route_layer(limiter.policy_layer("p").unwrap())
}

/// Runs a test with a recorder of its own, and a check that lines are among the metrics.
async fn with_metrics(test: impl AsyncFnOnce(&dyn Fn(&[&str]))) {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    test(&|expected| {
        let rendered = recorder.handle().render();
        assert!(!rendered.contains("203.0.113"), "{rendered}");
        for line in expected {
            assert!(rendered.lines().any(|rendered| rendered == *line), "{line} is not in\n{rendered}");
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_logged_with_a_digest_for_its_key() {
    let logs = logs::capture();
    let app = app(Limit::fixed_window(1, MINUTE).per(Key::header("key")));
    assert_eq!(app.get("/users/secret-path").header("key", "secret-key").times(2).await, [200, 429]);
    let line = logs.only("request refused");
    for field in [
        r#"policy="p""#,
        "client=203.0.113.1",
        "key=",
        r#"method="GET""#,
        r#"route="/users/{id}""#,
        "retry_after=60",
    ] {
        assert!(line.contains(field), "{field} is not in {line}");
    }
    assert_eq!(logs.containing("secret"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_flood_logs_ten_lines_a_second_and_counts_the_rest() {
    let logs = logs::capture();
    let app = app(per_minute(1));
    assert_eq!(app.get("/users/1").passes_of(501).await, 1);
    assert_eq!(logs.containing("request refused").len(), 10);
    pass_seconds(1).await;
    assert_eq!(app.get("/users/1").status().await, 429);
    logs.only("left_out=490");
}

#[tokio::test(start_paused = true)]
async fn a_report_only_limit_passes_everything_at_once_and_counts_what_it_would_refuse() {
    with_metrics(async |assert_metrics| {
        let logs = logs::capture();
        let app = app(Limit::fixed_window(2, MINUTE).queue(9).per_ip().report_only().and(per_minute(5)));
        assert_eq!(timeout(SECOND, app.get("/users/1").passes_of(6)).await.unwrap(), 5);
        assert_eq!(logs.containing("request would be refused").len(), 3);
        assert_metrics(&[
            r#"ratelimit_requests_total{policy="p",result="admitted"} 2"#,
            r#"ratelimit_requests_total{policy="p",result="would_refuse"} 3"#,
            r#"ratelimit_requests_total{policy="p",result="refused"} 1"#,
        ]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn permits_and_waiters_are_counted_and_timed() {
    with_metrics(async |assert_metrics| {
        let app = app(Limit::concurrency(1).queue(2).per_ip());
        let both = tokio::spawn(app.get("/slow").at_once(2));
        sleep(SECOND).await;
        assert!(timeout(SECOND, app.get("/slow").status()).await.is_err());
        assert_metrics(&[
            r#"ratelimit_permits_held{policy="p"} 1"#,
            r#"ratelimit_queued_requests{policy="p"} 1"#,
            r#"ratelimit_requests_total{policy="p",result="cancelled"} 1"#,
        ]);
        assert_eq!(both.await.unwrap(), [200, 200]);
        assert_metrics(&[
            r#"ratelimit_permits_held{policy="p"} 0"#,
            r#"ratelimit_queued_requests{policy="p"} 0"#,
            r#"ratelimit_permit_duration_seconds_sum{policy="p"} 8"#,
            r#"ratelimit_time_in_queue_seconds_sum{policy="p"} 5"#,
        ]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn keys_evictions_and_fallbacks_are_counted() {
    with_metrics(async |assert_metrics| {
        let app = app(Limit::fixed_window(5, MINUTE).max_keys(3).per(Key::header("key")));
        for key in ["a", "b", "c", "d", ""] {
            assert_eq!(app.get("/users/1").header("key", key).status().await, 200);
        }
        sleep(2 * SECOND).await;
        assert_metrics(&[
            r#"ratelimit_tracked_keys{policy="p"} 3"#,
            r#"ratelimit_evictions_total{policy="p"} 2"#,
            r#"ratelimit_key_fallbacks_total{policy="p"} 1"#,
        ]);
        sleep(MINUTE).await;
        assert_metrics(&[r#"ratelimit_tracked_keys{policy="p"} 0"#]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_wrong_set_up_counts_as_an_error() {
    with_metrics(async |assert_metrics| {
        assert_eq!(app(per_minute(1)).get("/users/1").without_peer().status().await, 500);
        assert_metrics(&[r#"ratelimit_requests_total{policy="p",result="error"} 1"#]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn every_observer_hears_of_each_request() {
    with_metrics(async |assert_metrics| {
        let limiter =
            builder!().observer(Metrics::default()).observer(Metrics::default()).global(per_minute(1));
        let app = Router::new().route("/", get(ok)).layer(limiter.build().unwrap().layer());
        assert_eq!(app.get("/").status().await, 200);
        assert_metrics(&[r#"ratelimit_requests_total{policy="global",result="admitted"} 2"#]);
    })
    .await;
}
