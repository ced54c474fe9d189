use ratelimit_runtime::enable_rate_limiting;

#[enable_rate_limiting("api")]
pub mod api {
    type Reply = std::future::Ready<()>;

    pub async fn show() {}

    pub fn list() -> Reply {
        std::future::ready(())
    }
}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(api::list));
}
