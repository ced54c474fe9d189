#[ratelimit_runtime::enable_rate_limiting("api")]
pub mod api {
    pub fn routes() -> axum::Router {
        async fn list() {}
        axum::Router::new().route("/", axum::routing::get(list))
    }
}

fn main() {}
