#[ratelimit_runtime::enable_rate_limiting("otp", key = account)]
async fn send(body: String) {
    drop(body);
}

fn main() {}
