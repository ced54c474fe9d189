#[ratelimit_runtime::enable_rate_limiting("api")]
pub mod api {
    pub trait Resource {
        fn list() -> impl std::future::Future<Output = ()> {
            async {}
        }
    }
}

fn main() {}
