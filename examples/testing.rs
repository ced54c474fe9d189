//! How an application tests its own limits: small ones, in process, and in no real time.
//!
//! Run the test with `cargo test --example testing`.

use std::{error::Error, net::SocketAddr, time::Duration};

use axum::{Router, routing::post};
use ratelimit_runtime::{Builder, Limit, RateLimiter, enable_rate_limiting};

#[enable_rate_limiting("login")]
async fn login() {}

/// Left unbuilt, so that a test can change it.
fn limits() -> Builder {
    RateLimiter::builder().policy("login", Limit::sliding_window(100, Duration::from_secs(15 * 60)).per_ip())
}

fn app(limiter: &RateLimiter) -> Router {
    Router::new().route("/login", post(login)).layer(limiter.layer())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let service = app(&limits().build()?).into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(tokio::net::TcpListener::bind("127.0.0.1:3000").await?, service).await?)
}

#[cfg(test)]
mod tests {
    use axum::{
        body::Body,
        extract::{Request, connect_info::MockConnectInfo},
    };
    use ratelimit_runtime::{Clock, Config};
    use tower::ServiceExt;

    use super::*;

    async fn log_in(app: &Router, client: [u8; 4]) -> u16 {
        let app = app.clone().layer(MockConnectInfo(SocketAddr::from((client, 0))));
        let request = Request::post("/login").body(Body::empty()).unwrap();
        app.oneshot(request).await.unwrap().status().as_u16()
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_is_locked_out_for_a_quarter_of_an_hour() {
        let small = Config::from_toml("policies.login.limit = 1").unwrap();
        let app = app(&limits().config(small).clock(Clock::tokio()).build().unwrap());
        let (ada, bob) = ([192, 0, 2, 1], [192, 0, 2, 2]);

        assert_eq!(log_in(&app, ada).await, 200);
        assert_eq!(log_in(&app, ada).await, 429);
        assert_eq!(log_in(&app, bob).await, 200);

        tokio::time::advance(Duration::from_secs(15 * 60)).await;
        assert_eq!(log_in(&app, ada).await, 200);
    }
}
