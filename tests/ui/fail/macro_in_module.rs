use ratelimit_runtime::enable_rate_limiting;

macro_rules! crud {
    () => {
        pub async fn list() {}
    };
}

#[enable_rate_limiting("api")]
mod api {
    crud!();
}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(api::list));
}
