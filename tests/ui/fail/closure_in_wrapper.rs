#[ratelimit_runtime::enable_rate_limiting("api")]
mod api {
    pub struct Routes(pub axum::routing::MethodRouter);

    pub async fn login() {}

    pub fn routes() -> Routes {
        Routes(axum::routing::get(|| login()))
    }
}

fn main() {}
