use futures_util::{Stream, StreamExt, stream};
use std::{convert::Infallible, error::Error, fmt::Display, marker::PhantomData, pin::Pin, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, State},
    handler::Handler,
    http::{HeaderMap, Method, StatusCode, Uri},
    middleware,
    response::{Html, IntoResponse, Sse, sse::Event},
    routing::post,
};
use ratelimit_runtime::{self as renamed, disable_rate_limiting, enable_rate_limiting};
use serde::Deserialize;

use crate::{limiter, passes, support::Client};

#[derive(Deserialize)]
struct Form {
    name: String,
}

/// Docs are kept, or `missing_docs` would object.
#[enable_rate_limiting("once")]
#[inline]
#[expect(clippy::unused_async, reason = "it can no longer fire")]
pub async fn no_arguments() {}

#[enable_rate_limiting("once")]
async fn patterns(
    Path(mut id): Path<u32>,
    mut headers: HeaderMap,
    _: Uri,
    Json(Form { name }): Json<Form>,
) -> String {
    id += 1;
    headers.clear();
    format!("{name} {id}")
}

#[enable_rate_limiting("once")]
async fn fallible(Path(id): Path<String>) -> Result<impl IntoResponse, StatusCode> {
    let id: u8 = id.parse().map_err(|_| StatusCode::BAD_REQUEST)?;
    if id == 0 {
        return Err(StatusCode::GONE);
    }
    Ok(Json(id))
}

#[enable_rate_limiting("once")]
fn opaque_future(Path(id): Path<String>) -> impl Future<Output = Result<String, StatusCode>> {
    let parsed = id.parse::<u8>();
    async move { Ok(parsed.map_err(|_| StatusCode::BAD_REQUEST)?.to_string()) }
}

#[enable_rate_limiting("once")]
fn boxed_future() -> Pin<Box<dyn Future<Output = &'static str> + Send>> {
    Box::pin(async { "ok" })
}

#[enable_rate_limiting("once")]
async fn with_lifetime<'a>() -> Html<&'a str> {
    Html("ok")
}

#[enable_rate_limiting("once")]
async fn conditional(#[cfg(false)] _absent: NoSuchType, #[cfg(true)] method: Method) -> String {
    method.to_string()
}

/// Only the bound says which error `Ok` leaves out.
#[enable_rate_limiting("once")]
async fn events() -> Sse<impl Stream<Item = Result<Event, Infallible>> + use<>> {
    Sse::new(stream::iter([Event::default().data("ok")]).map(Ok))
}

type M = Method;

#[rustfmt::skip]
#[enable_rate_limiting("once")]
async fn sixteen(_: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, _: M, body: String) -> String {
    body
}

#[renamed::enable_rate_limiting("once", crate = renamed)]
async fn r#type() {}

macro_rules! handler {
    ($name:ident, $policy:expr, $body:block) => {
        #[enable_rate_limiting($policy)]
        async fn $name() -> &'static str $body
    };
}

handler!(from_a_macro, "once", { "ok" });

#[tokio::test]
async fn every_signature_is_limited() {
    let routes = [
        post(no_arguments),
        post(patterns),
        post(fallible),
        post(opaque_future),
        post(boxed_future),
        post(with_lifetime),
        post(conditional),
        post(sixteen),
        post(events),
        post(r#type),
        post(from_a_macro),
        post(
            no_arguments.layer(middleware::map_response(async |response: axum::response::Response| response)),
        ),
    ];
    for (number, route) in routes.into_iter().enumerate() {
        assert_eq!(passes(route).await, 1, "route {number}");
    }
}

#[tokio::test]
async fn a_unit_test_calls_the_plain_function() {
    for _ in 0..3 {
        let form = Json(Form { name: "ada".into() });
        assert_eq!(patterns.unlimited()(Path(1), HeaderMap::new(), Uri::default(), form).await, "ada 2");
    }
    assert_eq!(fallible.unlimited()(Path("0".into())).await.status(), StatusCode::GONE);
    assert_eq!(show::<u8>.unlimited()(State(4)).await, "4");
}

/// Generic.
#[enable_rate_limiting("once")]
async fn show<T: Display>(State(value): State<T>) -> String {
    value.to_string()
}

#[disable_rate_limiting]
async fn repeat<T, const N: usize>() -> impl IntoResponse
where
    T: Default + Display,
{
    T::default().to_string().repeat(N)
}

#[enable_rate_limiting("twice")]
async fn anonymous(State(value): State<impl Display>) -> String {
    value.to_string()
}

fn generic_route<T: Display + Clone + Send + Sync + 'static>(state: T) -> axum::routing::MethodRouter {
    post(show::<T>).with_state(state)
}

#[tokio::test]
async fn generic_handlers_are_limited_or_exempt() {
    assert_eq!(passes(post(show::<u8>).with_state(1)).await, 1);
    assert_eq!(passes(generic_route("text")).await, 1);
    assert_eq!(passes(post(anonymous::<u8>).with_state(1)).await, 2);
    assert_eq!(passes(post(repeat::<u8, 3>)).await, 10);
}

#[derive(Clone)]
struct Api;

async fn greet(name: &str) -> String {
    format!("hello {name}")
}

impl Api {
    const NAME: &str = "api";

    #[enable_rate_limiting("once")]
    async fn with_self(State(_): State<Self>) -> &'static str {
        Self::NAME
    }

    #[enable_rate_limiting("once")]
    async fn greet() -> String {
        greet(Self::NAME).await
    }
}

struct Generic<T>(PhantomData<T>);

impl<T: Default + Display + serde::Serialize + 'static> Generic<T> {
    #[enable_rate_limiting("twice")]
    async fn without_self() -> Result<impl IntoResponse, Json<T>> {
        Ok(T::default().to_string())
    }
}

#[tokio::test]
async fn associated_functions_see_self_and_the_generics_of_their_impl() {
    assert_eq!(passes(post(Api::with_self).with_state(Api)).await, 1);
    assert_eq!(passes(post(Generic::<u8>::without_self)).await, 2);
    assert_eq!(Api::greet.unlimited()().await, "hello api");
}

mod own_name {
    use ratelimit_runtime::enable_rate_limiting;

    /// `select!` has a variable called `start` too.
    #[enable_rate_limiting("once")]
    pub async fn start() -> &'static str {
        let start = "ok";
        tokio::select! {
            () = std::future::pending() => "never",
            () = async {} => start,
        }
    }

    /// A module may have a handler's name.
    pub mod start {
        pub const BODY: &str = "ok";
    }
}

#[tokio::test]
async fn a_body_may_have_a_variable_with_its_handlers_name() {
    let app = Router::new().route("/", post(own_name::start)).layer(limiter().layer());
    assert_eq!(app.post("/").await.body, own_name::start::BODY);
}

mod stacked {
    use ratelimit_runtime::{enable_rate_limiting, enable_rate_limiting as limit};

    const ONCE: &str = "once";
    const HEAVY: u64 = 2;

    #[enable_rate_limiting("twice")]
    #[enable_rate_limiting(ONCE)]
    pub async fn both() {}

    #[limit("twice")]
    #[tracing::instrument]
    #[limit(ONCE)]
    pub async fn aliased() {}

    #[enable_rate_limiting("twice", cost = HEAVY)]
    pub async fn heavy() {}
}

#[tokio::test]
async fn stacked_attributes_all_apply_and_arguments_may_be_constants() {
    for route in [post(stacked::both), post(stacked::aliased), post(stacked::heavy)] {
        assert_eq!(passes(route).await, 1);
    }
}

/// Counts its clones, so that it shows which arguments are still alive.
type Probe = State<Arc<()>>;

#[enable_rate_limiting("once")]
async fn alive(
    _guard: Method,
    _: Probe,
    State(_): Probe,
    State(mut last): Probe,
) -> Result<Box<str>, Box<dyn Error + Send + Sync>> {
    #![allow(clippy::needless_return)]
    last = last.clone();
    return Ok(Arc::strong_count(&last).to_string().parse::<u8>()?.to_string().into());
}

#[tokio::test]
async fn an_argument_lives_to_the_end_even_if_its_pattern_ignores_it() {
    let probe = State(Arc::new(()));
    assert_eq!(&*alive.unlimited()(Method::GET, probe.clone(), probe.clone(), probe).await.unwrap(), "3");
}

/// It is more private than the handler.
#[derive(Clone)]
pub(crate) struct Db;

#[allow(private_interfaces)]
#[enable_rate_limiting("once")]
pub async fn with_private_state<E: Default + ToString>(_: State<Db>) -> String {
    E::default().to_string()
}

const BASE: u64 = 1;

#[enable_rate_limiting("twice", cost = id.min(2) * BASE)]
async fn copied_binding(Path(mut id): Path<u64>) -> String {
    id += 1;
    id.to_string()
}

#[tracing::instrument]
#[enable_rate_limiting("twice", cost = body.len() / 7)]
#[axum::debug_handler]
async fn borrowed_binding(_: Uri, body: String) -> String {
    body
}

#[tokio::test]
async fn a_generic_handler_can_take_a_private_type_and_a_cost_reads_arguments_as_the_body_does() {
    assert_eq!(passes(post(with_private_state::<u8>).with_state(Db)).await, 1);
    assert_eq!((passes(post(copied_binding)).await, passes(post(borrowed_binding)).await), (1, 1));
}
