#[ratelimit_runtime::enable_rate_limiting("otp", key = ids, cost = ids.len() as f64)]
async fn send(axum::Json(ids): axum::Json<Vec<u64>>) {
    drop(ids);
}

fn main() {}
