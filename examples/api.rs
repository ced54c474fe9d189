//! A small API: a strict login, a product list, a slow export and an exempt health check.
//!
//! Run it with `cargo run --example api`. `ADDRESS` sets where it listens.

use std::{env, error::Error, net::SocketAddr, time::Duration};

use axum::{
    Json, Router,
    routing::{get, post},
};
use ratelimit_runtime::{BuildError, Limit, RateLimiter, disable_rate_limiting, enable_rate_limiting};
use tokio::net::TcpListener;

ratelimit_runtime::policies!["login", "api", "exports"];

const MINUTE: Duration = Duration::from_secs(60);

#[enable_rate_limiting("login")]
async fn login() -> &'static str {
    "welcome\n"
}

#[enable_rate_limiting("api")]
async fn products() -> Json<[&'static str; 3]> {
    Json(["anvil", "rope", "rocket skates"])
}

#[enable_rate_limiting("api", "exports", cost = 5)]
async fn export() -> &'static str {
    tokio::time::sleep(Duration::from_secs(2)).await;
    "name\nanvil\nrope\nrocket skates\n"
}

#[disable_rate_limiting]
async fn health() -> &'static str {
    "ok\n"
}

fn limiter() -> Result<RateLimiter, BuildError> {
    RateLimiter::builder()
        .global(Limit::token_bucket(60, MINUTE).burst(120).per_ip())
        .policy("login", Limit::sliding_window(5, 15 * MINUTE).per_ip())
        .policy("api", Limit::fixed_window(100, MINUTE).per_ip())
        .policy("exports", Limit::concurrency(4).queue(10).for_everyone())
        .build()
}

fn app(limiter: &RateLimiter) -> Router {
    Router::new()
        .route("/login", post(login))
        .route("/products", get(products))
        .route("/export", get(export))
        .route("/health", get(health))
        .layer(limiter.layer())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let limiter = limiter()?;
    let listener = TcpListener::bind(env::var("ADDRESS").as_deref().unwrap_or("127.0.0.1:3000")).await?;
    let address = listener.local_addr()?;
    println!("{}", limiter.policies());
    println!("Listening on {address}. The sixth login gets 429:");
    println!("  for i in 1 2 3 4 5 6; do curl -X POST http://{address}/login; done");
    axum::serve(listener, app(&limiter).into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpStream,
    };

    use super::*;

    async fn send(address: SocketAddr, request: &str) -> String {
        let mut socket = TcpStream::connect(address).await.unwrap();
        let request = format!("{request} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n");
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).await.unwrap();
        response
    }

    #[tokio::test]
    async fn the_sixth_login_is_refused_over_a_real_socket_while_health_passes() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let service = app(&limiter().unwrap()).into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, service).into_future());

        for _ in 0..5 {
            assert!(send(address, "POST /login").await.starts_with("HTTP/1.1 200"));
        }
        let sixth = send(address, "POST /login").await;
        assert!(sixth.starts_with("HTTP/1.1 429") && sixth.contains("retry-after: "), "{sixth}");
        assert!(send(address, "GET /health").await.starts_with("HTTP/1.1 200"));
        assert!(send(address, "GET /products").await.starts_with("HTTP/1.1 200"));
    }
}
