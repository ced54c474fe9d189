#[ratelimit_runtime::enable_rate_limiting("login")]
async fn login(_name: String) {}

fn main() {
    let _skips_the_limit = |name: String| login(name);
}
