#[ratelimit_runtime::enable_rate_limiting("login")]
fn login() {}

fn main() {
    login();
}
