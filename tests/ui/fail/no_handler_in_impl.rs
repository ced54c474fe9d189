pub struct Api;

#[ratelimit_runtime::enable_rate_limiting("api")]
impl Api {
    pub async fn list(&self) {}
}

fn main() {}
