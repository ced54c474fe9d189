//! Only failed logins count: 20 an hour from one address, and 5 in 15 minutes at one account.
//!
//! The account's limit is kept for each address apart. One for the account alone would let anybody
//! lock its owner out.
//!
//! Run it with `cargo run --example login_lockout`, and try
//! `curl -i --json '{"account": "ada", "password": "guess"}' 127.0.0.1:3000/login`.

use std::{error::Error, net::SocketAddr, time::Duration};

use axum::{Json, Router, http::StatusCode, response::Response, routing::post};
use ratelimit_runtime::{BuildError, Key, Limit, RateLimiter, enable_rate_limiting};
use tokio::net::TcpListener;

ratelimit_runtime::policies!["failures", "account"];

const MINUTE: Duration = Duration::from_secs(60);

#[derive(serde::Deserialize)]
struct Login {
    account: String,
    password: String,
}

// A permit is pending while the password is checked: parallel guesses stay within the limit, and
// correct logins wait their turn.
#[enable_rate_limiting("failures")]
#[enable_rate_limiting("account", key = form.account.to_lowercase())]
async fn login(Json(form): Json<Login>) -> StatusCode {
    if form.password == "correct horse" { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
}

fn app() -> Result<Router, BuildError> {
    let failed = |response: &Response| response.status() == StatusCode::UNAUTHORIZED;
    let by_account = Limit::sliding_window(5, 15 * MINUTE).per(Key::manual().and(Key::ip()));
    let limiter = RateLimiter::builder()
        .policy("failures", Limit::sliding_window(20, 60 * MINUTE).per_ip().count_if(failed))
        .policy("account", by_account.count_if(failed))
        .build()?;
    Ok(Router::new().route("/login", post(login)).layer(limiter.layer()))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let service = app()?.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(TcpListener::bind("127.0.0.1:3000").await?, service).await?)
}

#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;

#[tokio::test]
async fn failures_lock_the_guesser_out_and_nobody_else() {
    use support::Client;

    let app = app().unwrap();
    let attempt = |account: &str, password| {
        app.post("/login").json(&format!(r#"{{"account":"{account}","password":"{password}"}}"#))
    };
    assert_eq!(attempt("ada", "correct horse").passes_of(30).await, 30);
    assert_eq!(attempt("ada", "guess").times(6).await, [401, 401, 401, 401, 401, 429]);
    assert_eq!(attempt("ADA", "correct horse").await.retry_after(), Some(900));
    assert_eq!(attempt("ada", "correct horse").from("203.0.113.2").status().await, 200);
    for account in 0..15 {
        assert_eq!(attempt(&account.to_string(), "guess").status().await, 401);
    }
    assert_eq!(attempt("bob", "guess").status().await, 429);
}
