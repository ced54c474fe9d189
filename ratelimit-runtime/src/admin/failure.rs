use axum::{
    Json,
    extract::rejection::JsonRejection,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;

use crate::{OverrideError, Refusal};

/// Why the API did not do as asked. No message repeats a key, which may be a secret.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("you may not use this")]
    NotAnOperator,
    #[error("changes must come from this site")]
    CrossSite,
    #[error("{}", .0.body_text())]
    Body(#[from] JsonRejection),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("there is no such policy")]
    NoSuchPolicy,
    #[error("no limit of this policy has such a key; for a plan, give the `kind` of its key")]
    NoSuchKey,
    #[error(transparent)]
    Override(OverrideError),
    #[error("the store is out of reach; a block or an override holds here, and is shared once it is back")]
    StoreUnavailable,
}

impl From<Refusal> for Failure {
    fn from(_: Refusal) -> Self {
        Self::StoreUnavailable
    }
}

impl From<OverrideError> for Failure {
    fn from(error: OverrideError) -> Self {
        if error == OverrideError::StoreUnavailable { Self::StoreUnavailable } else { Self::Override(error) }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match &self {
            Self::NotAnOperator | Self::CrossSite => StatusCode::FORBIDDEN,
            Self::Body(rejection) => rejection.status(),
            Self::NoSuchPolicy | Self::NoSuchKey => StatusCode::NOT_FOUND,
            Self::Invalid(_) | Self::Override(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Self::StoreUnavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, Json(json!({ "error": self.to_string() }))).into_response()
    }
}
