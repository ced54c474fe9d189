//! With other crates' attributes and routers.

use aide::{
    axum::{ApiRouter, IntoApiResponse},
    openapi::OpenApi,
};
use axum::{
    Json, Router, debug_handler,
    extract::{Path, Query, State},
    routing::post,
};
use axum_extra::routing::{RouterExt, TypedPath};
use ratelimit_runtime::{disable_rate_limiting, enable_rate_limiting};
use serde::Deserialize;
use tracing::instrument;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    limiter, passes,
    support::{Client, logs},
};

#[derive(Debug, Deserialize, utoipa::ToSchema, schemars::JsonSchema)]
struct Form {
    name: String,
}

#[derive(Deserialize, schemars::JsonSchema)]
struct Page {
    page: Option<u32>,
}

/// Writes one handler under each list of attributes, and a test that routes it through utoipa.
macro_rules! in_these_orders {
    ($($name:ident: $(#[$($attribute:tt)*])*;)*) => {
        $(
            /// Renames a thing.
            $(#[$($attribute)*])*
            async fn $name(Path(id): Path<u32>, Json(form): Json<Form>) -> String {
                format!("{id} {}", form.name)
            }
        )*

        #[tokio::test]
        async fn every_order_of_attributes_limits_and_keeps_the_spec() {
            let (_, plain) = OpenApiRouter::<()>::new().routes(routes!(plain)).split_for_parts();
            let plain = serde_json::to_string(&plain).unwrap();
            assert!(plain.contains("requestBody") && plain.contains("Renames a thing"), "{plain}");
            $(
                let (app, spec) = OpenApiRouter::new().routes(routes!($name)).split_for_parts();
                assert_eq!(serde_json::to_string(&spec).unwrap().replace(stringify!($name), "plain"), plain);
                let app = app.layer(limiter().layer());
                assert_eq!(app.post("/7").json(r#"{"name":"ada"}"#).times(2).await, [200, 429]);
            )*
        }
    };
}

/// Renames a thing.
#[utoipa::path(post, path = "/{id}", request_body = Form, params(("id" = u32, Path)))]
async fn plain(Path(id): Path<u32>, Json(form): Json<Form>) -> String {
    format!("{id} {}", form.name)
}

in_these_orders! {
    ours_first: #[enable_rate_limiting("once")] #[utoipa::path(post, path = "/{id}", request_body = Form, params(("id" = u32, Path)))] #[debug_handler] #[instrument];
    ours_second: #[instrument] #[enable_rate_limiting("once")] #[debug_handler] #[utoipa::path(post, path = "/{id}", request_body = Form, params(("id" = u32, Path)))];
    ours_third: #[debug_handler] #[utoipa::path(post, path = "/{id}", request_body = Form, params(("id" = u32, Path)))] #[enable_rate_limiting("once")] #[instrument];
    ours_last: #[utoipa::path(post, path = "/{id}", request_body = Form, params(("id" = u32, Path)))] #[instrument] #[debug_handler] #[enable_rate_limiting("once")];
}

#[debug_handler]
#[disable_rate_limiting]
async fn debugged_above() {}

#[enable_rate_limiting("twice")]
#[debug_handler]
async fn debugged_below() -> &'static str {
    "ok"
}

#[tokio::test]
async fn a_debugged_handler_works_and_is_listed_once() {
    assert_eq!(passes(post(debugged_above)).await, 10);
    assert_eq!(passes(post(debugged_below)).await, 2);
    let table = limiter().policies().to_string();
    for name in ["debugged_above", "debugged_below", "ours_first", "ours_last"] {
        assert_eq!(table.matches(name).count(), 1, "{table}");
    }
}

#[tokio::test]
async fn a_span_holds_only_the_handlers_own_arguments() {
    let logs = logs::capture();
    assert_eq!(passes(post(ours_first)).await, 1);
    assert!(logs.only("ours_first{").contains(r#"ours_first{id=7 form=Form { name: "ada" }}"#));
}

#[derive(TypedPath, Deserialize)]
#[typed_path("/users/{id}")]
struct UserPath {
    id: u32,
}

#[enable_rate_limiting("once")]
async fn user(UserPath { id }: UserPath) -> String {
    id.to_string()
}

#[tokio::test]
async fn typed_paths_find_their_route() {
    let app = Router::new().typed_get(user).layer(limiter().layer());
    assert_eq!(app.get("/users/4").times(2).await, [200, 429]);
}

async fn documented(Query(Page { page }): Query<Page>, Json(form): Json<Form>) -> Json<String> {
    Json(format!("{page:?} {}", form.name))
}

#[enable_rate_limiting("once")]
async fn limited(page: Query<Page>, form: Json<Form>) -> Json<String> {
    documented(page, form).await
}

#[enable_rate_limiting("once")]
async fn limited_generic<S>(_: State<S>, page: Query<Page>, form: Json<Form>) -> Json<String> {
    documented(page, form).await
}

#[enable_rate_limiting("once")]
async fn limited_opaque(page: Query<Page>, form: Json<Form>) -> impl IntoApiResponse {
    documented(page, form).await
}

#[tokio::test]
async fn aide_documents_a_limited_handler_as_it_does_a_plain_one() {
    use aide::axum::routing::post;

    let finish = |route| {
        let mut spec = OpenApi::default();
        let app = ApiRouter::new().api_route("/", route).finish_api(&mut spec);
        (app.layer(limiter().layer()), serde_json::to_value(spec).unwrap()["paths"]["/"]["post"].clone())
    };
    let (_, expected) = finish(post(documented));
    assert!(expected["parameters"].is_array() && expected["requestBody"].is_object(), "{expected}");
    for (route, responses_are_known) in
        [(post(limited), true), (post(limited_generic::<()>), true), (post(limited_opaque), false)]
    {
        let (app, operation) = finish(route);
        assert_eq!(operation["parameters"], expected["parameters"]);
        assert_eq!(operation["requestBody"], expected["requestBody"]);
        assert_eq!(operation["responses"]["200"] == expected["responses"]["200"], responses_are_known);
        assert_eq!(app.post("/").json(r#"{"name":"ada"}"#).times(2).await, [200, 429]);
    }
}
