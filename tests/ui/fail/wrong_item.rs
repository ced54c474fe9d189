use ratelimit_runtime::enable_rate_limiting;

#[enable_rate_limiting("login")]
pub struct Login;

async fn login() {
    let _ = Login;
}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(login));
}
