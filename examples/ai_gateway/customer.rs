//! Stands in for real accounts: any key that starts with `free-` or `pro-` is one.

use std::time::{Duration, SystemTime};

use axum::{
    extract::FromRequestParts,
    http::{StatusCode, request::Parts},
};

pub struct Customer {
    pub name: String,
    pub plan: &'static Plan,
    pub billed_since: SystemTime,
}

pub struct Plan {
    pub requests_a_minute: u64,
    pub tokens_a_minute: u64,
    pub tokens_a_month: u64,
}

const FREE: Plan = Plan { requests_a_minute: 60, tokens_a_minute: 1_000, tokens_a_month: 200 };
const PRO: Plan = Plan { requests_a_minute: 1_000, tokens_a_minute: 100_000, tokens_a_month: 5_000_000_000 };

impl<S: Sync> FromRequestParts<S> for Customer {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        let name = request.headers.get("x-api-key").and_then(|key| key.to_str().ok()).unwrap_or_default();
        let plan = match name.split_once('-') {
            Some(("free", _)) => &FREE,
            Some(("pro", _)) => &PRO,
            _ => return Err(StatusCode::UNAUTHORIZED),
        };
        // The 31st of January 2026.
        let billed_since = SystemTime::UNIX_EPOCH + Duration::from_secs(1_769_817_600);
        Ok(Self { name: name.into(), plan, billed_since })
    }
}
