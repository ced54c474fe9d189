use ratelimit_runtime::enable_rate_limiting;

#[enable_rate_limiting("")]
async fn login() {}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(login));
}
