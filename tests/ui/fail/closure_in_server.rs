#[ratelimit_runtime::enable_rate_limiting("api")]
mod api {
    use axum::{Router, routing::get};

    async fn list() {}

    pub async fn serve(listener: tokio::net::TcpListener) {
        let app = Router::new().route("/", get(|| list()));
        axum::serve(listener, app).await.unwrap();
    }
}

fn main() {
    let _ = api::serve;
}
