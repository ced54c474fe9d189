#[ratelimit_runtime::enable_rate_limiting("api")]
mod api {
    type Option<T> = axum::Json<T>;
    type Duration = axum::http::Uri;
    type Routed = axum::routing::MethodRouter;

    pub async fn count() -> Option<u64> {
        axum::Json(1)
    }

    pub async fn page(_: Duration) {}

    pub async fn list() {}

    async fn login() {}

    pub fn route() -> Routed {
        let handler = || login();
        axum::routing::get(handler)
    }
}

fn main() {}
