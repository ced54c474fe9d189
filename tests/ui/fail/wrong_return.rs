use axum::{Router, routing::get};
use ratelimit_runtime::enable_rate_limiting;

#[enable_rate_limiting("api")]
async fn list() -> String {
    "not a string"
}

fn main() {
    let _: Router = Router::new().route("/", get(list));
}
