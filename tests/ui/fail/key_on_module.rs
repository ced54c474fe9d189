#[ratelimit_runtime::enable_rate_limiting("otp", key = id)]
mod codes {
    pub async fn send() {}
}

fn main() {}
