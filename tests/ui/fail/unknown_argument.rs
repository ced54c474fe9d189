use ratelimit_runtime::enable_rate_limiting;

#[enable_rate_limiting("login", weight = 5)]
async fn login() {}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(login));
}
