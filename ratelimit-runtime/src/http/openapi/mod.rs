//! Documents refusals in other crates' `OpenAPI` documents.

#[cfg(feature = "aide")]
mod aide;
#[cfg(feature = "utoipa")]
pub(crate) mod utoipa;

/// The standard refusal, as a response object of whichever crate.
fn refusal<R: serde::de::DeserializeOwned>() -> Option<R> {
    let response = serde_json::json!({
        "description": "A rate limit was reached",
        "headers": {
            "Retry-After": {
                "description": "The seconds to wait, unless that is not up to time",
                "schema": { "type": "integer", "minimum": 1 },
            },
        },
        "content": {
            "application/problem+json": {
                "schema": {
                    "type": "object",
                    "required": ["type", "title", "status", "detail"],
                    "properties": {
                        "type": { "type": "string" },
                        "title": { "type": "string" },
                        "status": { "type": "integer" },
                        "detail": { "type": "string" },
                    },
                },
            },
        },
    });
    serde_json::from_value(response).ok()
}
