type M = axum::http::Method;

#[ratelimit_runtime::enable_rate_limiting("login")]
pub async fn login(_: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M) {}

fn main() {}
