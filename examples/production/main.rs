//! A service that is ready for a load balancer: a config file that SIGHUP reloads, limits by plan,
//! a strict login, Redis, and metrics.
//!
//! Run it with `cargo run --example production --all-features`. `LIMITS` names the config file,
//! `ADDRESS` where to listen, and `REDIS_URL` a Redis to share the limits through.

mod routes;

use std::{env, error::Error, fs, net::SocketAddr, time::Duration};

use metrics_exporter_prometheus::PrometheusBuilder;
use ratelimit_runtime::{Config, Key, Limit, Metrics, Policy, RateLimiter, RedisStore};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use crate::routes::User;

ratelimit_runtime::policies!["login", "api"];

const MINUTE: Duration = Duration::from_secs(60);

fn read_config() -> Result<Config, Box<dyn Error>> {
    let path = env::var("LIMITS").unwrap_or("examples/production/limits.toml".into());
    let text = fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?;
    Ok(Config::from_toml(&text)?)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let metrics = PrometheusBuilder::new().install_recorder()?;

    let by_plan = Policy::plan(|request| match request.extensions.get::<User>() {
        Some(user) => Limit::fixed_window(user.per_minute, MINUTE).per(Key::value("user", user.id)),
        None => Limit::fixed_window(20, MINUTE).per_ip(),
    });
    let mut builder =
        RateLimiter::builder().policy("api", by_plan).config(read_config()?).observer(Metrics::default());
    if let Ok(url) = env::var("REDIS_URL") {
        // Only `rediss://` needs this.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        builder = builder.store(RedisStore::connect(url).await?);
    }
    let limiter = builder.build()?;
    let app = routes::all(metrics).layer(limiter.layer());

    let listener = TcpListener::bind(env::var("ADDRESS").as_deref().unwrap_or("127.0.0.1:3000")).await?;
    let mut hangups = signal(SignalKind::hangup())?;
    println!("{}\nListening on {}", limiter.policies(), listener.local_addr()?);
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            match read_config().and_then(|config| Ok(limiter.reload(config)?)) {
                Ok(()) => tracing::info!("limits reloaded"),
                Err(error) => tracing::error!("limits left as they were: {error}"),
            }
        }
    });
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
