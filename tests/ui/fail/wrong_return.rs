use axum::{Router, routing::get};
use ratelimit_runtime::enable_rate_limiting;

#[enable_rate_limiting("api")]
async fn list() -> &'static str {
    42
}

fn main() {
    let _: Router = Router::new().route("/", get(list));
}
