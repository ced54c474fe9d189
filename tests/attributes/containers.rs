use axum::{
    Router,
    extract::{FromRequestParts, Path},
    http::Method,
    response::IntoResponse,
    routing::post,
};
use ratelimit_runtime::{disable_rate_limiting, enable_rate_limiting};

use crate::{limiter, passes, support::Client};

struct Orders {
    prefix: &'static str,
}

#[enable_rate_limiting("once")]
impl Orders {
    const UNIT: &str = "kg";

    async fn list() -> impl IntoResponse {
        let (all, one) = tokio::join!(Self::load(), Orders::load_one(1));
        Self::new().label(&format!("{all} {one} {}", Self::echo(Self::UNIT).await))
    }

    async fn list_again() -> impl IntoResponse {
        Self::list().await
    }

    #[enable_rate_limiting("twice")]
    pub async fn create(Path(id): Path<u32>) -> String {
        Self::load_one(id).await
    }

    #[disable_rate_limiting]
    async fn status() -> String {
        Self::load().await
    }

    #[cfg_attr(test, disable_rate_limiting)]
    async fn ping() {}

    fn plain_future() -> impl Future<Output = ()> {
        std::future::ready(())
    }

    async fn load() -> String {
        "all".into()
    }

    async fn load_one(id: u32) -> String {
        id.to_string()
    }

    async fn echo<T: ToString>(value: T) -> String {
        value.to_string()
    }

    fn new() -> Self {
        Self { prefix: "orders" }
    }

    fn label(&self, text: &str) -> String {
        format!("{}: {text}", self.prefix)
    }
}

#[tokio::test]
async fn an_impl_limits_its_handlers_unless_they_say_otherwise() {
    assert_eq!(passes(post(Orders::list)).await, 1);
    assert_eq!(passes(post(Orders::list_again)).await, 1);
    assert_eq!(passes(post(Orders::plain_future)).await, 1);
    assert_eq!(passes(post(Orders::create)).await, 2);
    assert_eq!(passes(post(Orders::status)).await, 10);
    assert_eq!(passes(post(Orders::ping)).await, 10);
}

#[tokio::test]
async fn helpers_keep_working_and_are_limited_if_routed() {
    let app = Router::new().route("/", post(Orders::list_again)).layer(limiter().layer());
    assert_eq!(app.post("/").await.body, "orders: all 1 kg");
    assert_eq!(Orders::load_one(3).await, "3");
    assert_eq!(passes(post(Orders::load)).await, 1);
}

const TWICE: &str = "twice";

#[enable_rate_limiting(TWICE)]
mod admin {
    use axum::{
        extract::Request,
        middleware::{Next, from_fn},
        response::Response,
        routing::{MethodRouter, post},
    };

    pub async fn users() -> String {
        format!("{} {}", names().await, count().await)
    }

    pub async fn users_again() -> String {
        users().await
    }

    async fn private() -> String {
        describe::<u8>().await
    }

    async fn names() -> String {
        "ada".into()
    }

    async fn describe<T: Default + ToString>() -> String {
        T::default().to_string()
    }

    pub async fn count() -> usize {
        1
    }

    async fn authenticate(request: Request, next: Next) -> Response {
        next.run(request).await
    }

    pub fn route() -> MethodRouter {
        post(private).layer(from_fn(authenticate))
    }

    pub mod audit {
        pub async fn log() {}

        pub struct Trail;

        impl Trail {
            pub async fn show() {}
        }
    }

    #[super::disable_rate_limiting]
    pub mod probes {
        pub async fn live() {}

        #[ratelimit_runtime::enable_rate_limiting("once")]
        pub async fn deep() {}
    }
}

#[tokio::test]
async fn a_module_limits_every_handler_inside_it() {
    let routes = [
        post(admin::users),
        post(admin::users_again),
        admin::route(),
        post(admin::audit::log),
        post(admin::audit::Trail::show),
    ];
    for (number, route) in routes.into_iter().enumerate() {
        assert_eq!(passes(route).await, 2, "route {number}");
    }
    assert_eq!(passes(post(admin::probes::live)).await, 10);
    assert_eq!(passes(post(admin::probes::deep)).await, 1);
    assert_eq!(admin::users_again.unlimited()().await, "ada 1");
    assert_eq!(admin::count().await, 1);
}

mod spelt_otherwise {
    use ratelimit_runtime::{disable_rate_limiting, enable_rate_limiting as limit};

    #[limit("twice")]
    #[limit("once")]
    pub mod stacked {
        pub async fn list() {}
    }

    #[disable_rate_limiting]
    pub mod exempt {
        use axum::{Router, middleware::map_request, routing::post};

        #[cfg_attr(test, ratelimit_runtime::enable_rate_limiting("once"))]
        pub mod conditional {
            #![allow(dead_code)]

            pub async fn list() {}
        }

        pub struct Aliased;

        #[super::limit("twice")]
        impl Aliased {
            pub async fn list() {}
        }

        pub fn routes() -> Router {
            #[ratelimit_runtime::enable_rate_limiting("once")]
            async fn nested() {}

            Router::new()
                .route("/", post(nested))
                .layer(map_request(async |request: axum::extract::Request| request))
        }
    }
}

#[tokio::test]
async fn an_attribute_on_a_block_counts_under_any_name_or_condition() {
    assert_eq!(passes(post(spelt_otherwise::stacked::list)).await, 1);
    assert_eq!(passes(post(spelt_otherwise::exempt::conditional::list)).await, 1);
    assert_eq!(passes(post(spelt_otherwise::exempt::Aliased::list)).await, 2);
    assert_eq!(spelt_otherwise::exempt::routes().layer(limiter().layer()).post("/").passes_of(3).await, 1);
}

#[test]
fn the_table_lists_handlers_and_no_helpers() {
    let table = limiter().policies();
    let handlers = table.policies.iter().flat_map(|policy| &policy.handlers);
    let names: Vec<_> = handlers
        .filter(|handler| handler.module.contains("containers"))
        .map(|handler| handler.name)
        .collect();
    for handler in ["Orders::list_again", "users", "private", "Trail::show"] {
        assert!(names.contains(&handler), "{handler} in {names:?}");
    }
    for helper in ["Orders::load", "names", "count", "authenticate"] {
        assert!(!names.contains(&helper), "{helper} in {names:?}");
    }
}

trait Caller: FromRequestParts<()> {}

impl Caller for Method {}

#[enable_rate_limiting("once")]
mod generic {
    pub async fn by_supertrait<C>(_: C)
    where
        C: super::Caller,
    {
    }
}

#[tokio::test]
async fn an_unknown_bound_may_be_an_extractors() {
    assert_eq!(passes(post(generic::by_supertrait::<Method>)).await, 1);
}

#[enable_rate_limiting("once")]
mod trips {
    use axum::{Router, routing::post};

    struct Planner;

    impl Planner {
        async fn route(&self, from: u8, to: u8) -> u8 {
            to - from
        }
    }

    pub async fn plan() -> String {
        async { Planner.route(1, 3).await.to_string() }.await
    }

    async fn path() -> String {
        "/".into()
    }

    pub async fn app() -> Router {
        assert_eq!(plan().await, "2");
        Router::new().route(&path().await, post(plan))
    }
}

#[tokio::test]
async fn a_function_that_builds_a_router_can_await_its_neighbours() {
    assert_eq!(trips::app().await.layer(limiter().layer()).post("/").passes_of(3).await, 1);
}

#[enable_rate_limiting("once")]
mod misleading_names {
    use axum::{
        Json,
        extract::Request,
        http::{Method as Next, StatusCode},
        middleware,
        response::Response,
    };

    type Result<T> = std::result::Result<Json<T>, StatusCode>;

    pub async fn list() -> Result<Vec<String>> {
        Ok(Json(Vec::new()))
    }

    pub async fn total() -> Result<u64> {
        Ok(Json(1))
    }

    pub async fn page(_: axum::http::Uri, _: Next) {}

    pub async fn pass_on(request: Request, next: middleware::Next) -> Response {
        next.run(request).await
    }

    pub async fn numbers() -> impl Iterator<Item = u8> {
        1..3
    }

    pub fn stop() -> ! {
        panic!()
    }

    pub fn words<'a, T: AsRef<str>>(text: &'static [&'a T]) -> impl Iterator<Item = &'a T> + use<'a, T> {
        text.iter().copied()
    }

    pub async fn read<T>(_: T) -> std::io::Result<impl Iterator<Item = u8>> {
        Ok(1..3)
    }

    pub fn label() -> impl std::fmt::Display {
        "label"
    }
}

#[tokio::test]
async fn a_types_name_leaves_no_handler_unlimited() {
    use misleading_names::{label, list, numbers, page, pass_on, total};

    for route in [post(list), post(total), post(page).layer(axum::middleware::from_fn(pass_on))] {
        assert_eq!(passes(route).await, 1);
    }
    assert_eq!((numbers().await.sum::<u8>(), label().to_string()), (3, "label".into()));
    assert_eq!(
        (misleading_names::read(7).await.unwrap().count(), misleading_names::words(&[&"a"]).count()),
        (2, 1)
    );
    assert!(std::panic::catch_unwind(|| misleading_names::stop()).is_err());
}
