use ratelimit_runtime::enable_rate_limiting;

struct Api;

#[enable_rate_limiting("api")]
impl Api {
    async fn show<T: Default + ToString>() -> String {
        T::default().to_string()
    }
}

fn main() {
    let _: axum::Router = axum::Router::new().route("/", axum::routing::get(Api::show::<u8>));
}
