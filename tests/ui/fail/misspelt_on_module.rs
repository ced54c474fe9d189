use ratelimit_runtime::enable_rate_limiting;

ratelimit_runtime::policies!["login", "api"];

#[enable_rate_limiting("apj")]
mod account {
    pub async fn login() {}
    #[allow(dead_code)]
    pub async fn logout() {}
}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(account::login));
}
