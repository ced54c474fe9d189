//! The refusal in generated `OpenAPI` documents.

use aide::axum::ApiRouter;
use ratelimit_runtime::{Policy, RateLimiter, Rejection, disable_rate_limiting, enable_rate_limiting};
use serde_json::Value;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::support::per_minute;

#[enable_rate_limiting("once")]
#[utoipa::path(get, path = "/limited")]
async fn limited() {}

#[utoipa::path(post, path = "/renamed", operation_id = "other")]
#[enable_rate_limiting("once")]
async fn renamed() {}

#[utoipa::path(get, path = "/own", responses((status = 429, description = "Ours")))]
#[enable_rate_limiting("once")]
async fn own() {}

#[utoipa::path(get, path = "/plain")]
async fn plain() {}

mod probes {
    #[utoipa::path(get, path = "/exempt")]
    #[super::disable_rate_limiting]
    pub async fn limited() {}
}

/// The paths that have the standard refusal.
fn with_refusal(document: &Value) -> Vec<&str> {
    let is_standard = |operation: &Value| {
        let refusal = &operation["responses"]["429"];
        let body = &refusal["content"]["application/problem+json"]["schema"];
        refusal["headers"]["Retry-After"]["schema"]["type"] == "integer"
            && body["properties"]["detail"]["type"] == "string"
    };
    let paths = document["paths"].as_object().unwrap().iter();
    let mut paths: Vec<_> =
        paths.filter(|(_, it)| it.as_object().unwrap().values().any(is_standard)).map(|it| &**it.0).collect();
    paths.sort_unstable();
    paths
}

#[test]
fn one_call_documents_a_whole_utoipa_document() {
    let builder = || RateLimiter::builder().check_only(module_path!()).policy("once", Policy::unlimited());
    let grouped = builder().build().unwrap();
    grouped.policy_layer("once").unwrap();
    for (limiter, expected) in [
        (builder().build().unwrap(), &["/v1/limited", "/v1/renamed"][..]),
        (builder().global(per_minute(1)).build().unwrap(), &["/v1/limited", "/v1/plain", "/v1/renamed"]),
        (grouped, &["/v1/limited", "/v1/plain", "/v1/renamed"]),
    ] {
        let all =
            [routes!(limited), routes!(renamed), routes!(own), routes!(plain), routes!(probes::limited)];
        let v1 = all.into_iter().fold(OpenApiRouter::<()>::new(), OpenApiRouter::routes);
        let mut document = OpenApiRouter::new().nest("/v1", v1).into_openapi();
        limiter.document(&mut document);
        let document = serde_json::to_value(document).unwrap();
        assert_eq!(with_refusal(&document), expected);
        assert_eq!(document["paths"]["/v1/own"]["get"]["responses"]["429"]["description"], "Ours");
    }
}

#[test]
fn aide_documents_it_unasked() {
    use aide::axum::routing::get;

    #[enable_rate_limiting("once")]
    async fn both() -> Result<(), Rejection> {
        Ok(())
    }

    aide::generate::on_error(|error| panic!("{error}"));
    let by_hand = async || Ok::<(), Rejection>(());
    let app =
        ApiRouter::<()>::new().api_route("/limited", get(limited)).api_route("/exempt", get(probes::limited));
    let app =
        app.api_route("/by-hand", get(by_hand)).api_route("/both", get(both)).api_route("/plain", get(plain));
    let mut document = aide::openapi::OpenApi::default();
    drop(app.finish_api(&mut document));
    assert_eq!(with_refusal(&serde_json::to_value(document).unwrap()), ["/both", "/by-hand", "/limited"]);
}
