use ratelimit_runtime::enable_rate_limiting;

ratelimit_runtime::policies!["login", "api"];

#[enable_rate_limiting("logn")]
async fn login() {}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(login));
}
