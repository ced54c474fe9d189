struct Api;

impl Api {
    #[ratelimit_runtime::enable_rate_limiting("login")]
    async fn login(&self) {}
}

fn main() {
    drop(Api.login());
}
