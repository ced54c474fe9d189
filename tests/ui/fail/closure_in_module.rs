use ratelimit_runtime::enable_rate_limiting;

#[enable_rate_limiting("api")]
mod api {
    pub fn route() -> axum::routing::MethodRouter {
        axum::routing::get(|| async { "unlimited" })
    }
}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(async || drop(api::route())));
}
