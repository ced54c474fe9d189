//! What a client is told.

use std::{fmt, pin::Pin, sync::Arc, time::Duration};

use axum::{
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
};

use crate::{
    algorithm::Quota,
    store::{Partition, Reason, Refusal},
};

/// A refused request. As a response it is a 429 with `Retry-After` and a problem document.
#[derive(Clone)]
pub struct Rejection {
    pub(crate) policy: Arc<str>,
    pub(crate) refusal: Refusal,
    pub(crate) status: StatusCode,
    pub(crate) announcement: Option<Box<Announcement>>,
    pub(crate) responder: Option<Responder>,
    /// The key that a handle refused, until a layer has had the refusal back.
    pub(crate) by_hand: Option<Partition>,
}

/// Which headers tell every client how much of its tightest limit is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[non_exhaustive]
pub enum QuotaHeaders {
    /// `RateLimit-Policy: "api";q=100;w=60` and `RateLimit: "api";r=42;t=17`, as in revisions 10
    /// and 11 of draft-ietf-httpapi-ratelimit-headers.
    #[serde(rename = "ietf_draft_10")]
    IetfDraft10,
    /// The same with `RateLimit: "api";a=42;w=17`, as in revision 12.
    #[serde(rename = "ietf_draft_12")]
    IetfDraft12,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining`, and `X-RateLimit-Reset` in Unix seconds.
    #[serde(rename = "x_ratelimit")]
    XRateLimit,
}

/// The content of the quota headers for one limit.
#[derive(Clone, Debug)]
pub(crate) struct Announcement {
    pub format: QuotaHeaders,
    pub policy: Arc<str>,
    pub quota: Quota,
}

type BoxedResponse = Pin<Box<dyn Future<Output = Response> + Send>>;
pub(crate) type Responder = Arc<dyn Fn(Rejection, Parts) -> BoxedResponse + Send + Sync>;

pub(crate) fn responder<F>(respond: impl Fn(Rejection, Parts) -> F + Send + Sync + 'static) -> Responder
where
    F: Future<Output: IntoResponse> + Send + 'static,
{
    Arc::new(move |rejection, request| {
        let response = respond(rejection, request);
        Box::pin(async move { response.await.into_response() })
    })
}

impl Rejection {
    /// A rejection that no limit made. The cause has been logged, and the client is not told it.
    pub(crate) fn without_limit(policy: &str, reason: Reason) -> Self {
        Self {
            policy: policy.into(),
            refusal: Refusal::new(reason, None),
            status: Self::status_for(reason).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            announcement: None,
            responder: None,
            by_hand: None,
        }
    }

    /// The status of a refusal that no limit's usage is the cause of.
    pub(crate) fn status_for(reason: Reason) -> Option<StatusCode> {
        match reason {
            Reason::StoreUnavailable => Some(StatusCode::SERVICE_UNAVAILABLE),
            Reason::Misconfigured => Some(StatusCode::INTERNAL_SERVER_ERROR),
            Reason::Denied => Some(StatusCode::FORBIDDEN),
            _ => None,
        }
    }

    /// The name of the policy that refused, or `global`.
    #[must_use]
    pub fn policy(&self) -> &str {
        &self.policy
    }

    /// Why it refused.
    #[must_use]
    pub fn reason(&self) -> Reason {
        self.refusal.reason()
    }

    /// How long until the same request would pass, if the client sends nothing meanwhile.
    ///
    /// `None` for concurrency limits, where no wait would help, and where pending permits may come
    /// back at any time. A global limit's wait cannot cover what a policy's closures have yet to choose.
    #[must_use]
    pub fn retry_after(&self) -> Option<Duration> {
        self.refusal.retry_after()
    }

    /// The response's status: 429 or [the one set](crate::Builder::status), 403 for a denied client, 503 if the store is
    /// unavailable, or 500 for a wrong set-up.
    #[must_use]
    pub fn status(&self) -> StatusCode {
        self.status
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "refused by the policy {:?}: {}", self.policy, self.refusal)
    }
}

impl fmt::Debug for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejection")
            .field("policy", &self.policy)
            .field("reason", &self.reason())
            .field("retry_after", &self.retry_after())
            .finish_non_exhaustive()
    }
}

impl std::error::Error for Rejection {}
