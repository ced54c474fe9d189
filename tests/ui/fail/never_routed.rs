#![deny(dead_code)]

#[ratelimit_runtime::enable_rate_limiting("login")]
async fn login() {}

fn main() {}
