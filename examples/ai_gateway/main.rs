//! A paid API that streams its replies, and charges for the tokens that it really served.
//!
//! Run it with `cargo run --example ai_gateway`, and try these. Usage is kept in `usage.db`, or
//! the file that is its argument.
//!
//! ```sh
//! curl -H 'x-api-key: free-ada' --json '{"prompt": "say it back", "max_tokens": 150}' 127.0.0.1:3000/complete
//! curl -H 'x-api-key: free-ada' 127.0.0.1:3000/usage
//! ```

mod customer;
mod limits;
#[cfg(test)]
mod test;

use std::{
    convert::Infallible,
    error::Error,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use axum::{
    Json, Router,
    body::Body,
    extract::State,
    routing::{get, post},
};
use ratelimit_runtime::{LimitUsage, ManualKey, PolicyHandle, Rejection, Reservation, enable_rate_limiting};
use tokio::net::TcpListener;

use crate::customer::Customer;

ratelimit_runtime::policies!["requests", "tokens"];

/// What the model's provider will bill us for.
static GENERATED: AtomicU64 = AtomicU64::new(0);

#[derive(serde::Deserialize)]
struct Chat {
    prompt: String,
    max_tokens: u16,
}

/// Settles when the stream is dropped, which is at its end or when the client hangs up.
struct Meter {
    reservation: Option<Reservation>,
    tokens: u64,
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some(reservation) = self.reservation.take() {
            reservation.settle(self.tokens);
        }
    }
}

/// The model says the prompt back, a word at a time.
#[enable_rate_limiting("requests")]
#[enable_rate_limiting("tokens", cost = chat.max_tokens)]
async fn complete(_: Customer, reservation: Reservation, Json(chat): Json<Chat>) -> Body {
    let words = chat.prompt.split_whitespace().take(chat.max_tokens.into());
    let words: Vec<_> = words.map(|word| format!("{word}\n")).collect();
    let start = (words.into_iter(), Meter { reservation: Some(reservation), tokens: 0 });
    Body::from_stream(futures_util::stream::unfold(start, async |(mut words, mut meter)| {
        let word = words.next()?;
        tokio::time::sleep(Duration::from_millis(5)).await;
        meter.tokens += 1;
        GENERATED.fetch_add(1, Relaxed);
        Some((Ok::<_, Infallible>(word), (words, meter)))
    }))
}

async fn usage(
    State(tokens): State<PolicyHandle>,
    customer: Customer,
) -> Result<Json<Vec<LimitUsage>>, Rejection> {
    tokens.usage(ManualKey::of(&customer)).await.map(Json)
}

fn app(file: &Path) -> Result<Router, Box<dyn Error>> {
    let limiter = limits::limiter(file)?;
    let routes = Router::new().route("/complete", post(complete)).route("/usage", get(usage));
    Ok(routes.with_state(limiter.handle("tokens")?).layer(limiter.layer()))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let app = app(Path::new(&std::env::args().nth(1).unwrap_or("usage.db".into())))?;
    let server = axum::serve(TcpListener::bind("127.0.0.1:3000").await?, app);
    server.with_graceful_shutdown(async { drop(tokio::signal::ctrl_c().await) }).await?;
    println!("generated {} tokens", GENERATED.load(Relaxed));
    Ok(())
}
