use ratelimit_runtime::disable_rate_limiting;

#[disable_rate_limiting("login")]
async fn login() {}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(login));
}
