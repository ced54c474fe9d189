//! The headers that tell a client what is left of the tightest limit that applied.

use std::time::Duration;

use axum::{
    http::{HeaderMap, HeaderName, HeaderValue},
    response::Response,
};

use super::caching;
use crate::{
    algorithm::{Quota, whole_seconds},
    rejection::QuotaHeaders,
};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Marks a refusal, whose headers agree with its `Retry-After` and must stay as they are.
#[derive(Clone, Copy)]
pub(super) struct Final;

/// Whether a response can take quota headers. A shared cache would show them to other clients.
#[inline]
pub(super) fn suit(response: &Response) -> bool {
    response.extensions().get::<Final>().is_none() && !caching::is_shareable(response.headers())
}

pub(super) fn write(headers: &mut HeaderMap, format: QuotaHeaders, policy: &str, quota: &Quota) {
    match format {
        QuotaHeaders::IetfDraft10 => write_ietf(headers, policy, quota, (";r=", ";t=")),
        QuotaHeaders::IetfDraft12 => write_ietf(headers, policy, quota, (";a=", ";w=")),
        QuotaHeaders::XRateLimit => write_legacy(headers, quota),
    }
}

/// Policy names need no escaping in a structured-field string: `build` has seen to that.
fn write_ietf(headers: &mut HeaderMap, policy: &str, quota: &Quota, (left, wait): (&str, &str)) {
    // Joined by hand, since `format!` would take most of the time.
    let mut write = |name, (key, count): (&str, u64), (last_key, last): (&str, Option<u64>)| {
        let [mut digits, mut last_digits] = [itoa::Buffer::new(); 2];
        let last = last.map_or("", |last| last_digits.format(last));
        let field = ["\"", policy, "\"", key, digits.format(count), last_key, last].concat();
        if let Ok(field) = HeaderValue::try_from(field) {
            headers.insert(name, field);
        }
    };
    let span = match quota.window {
        None => (";qu=\"concurrent-requests\"", None),
        Some(window) if window > 0 && window % 1_000_000 == 0 => (";w=", Some(window / 1_000_000)),
        // The field has only whole seconds, and a rounded window would misstate the rate.
        Some(_) => ("", None),
    };
    write(POLICY, (";q=", quota.limit), span);
    let more_in = quota.more_in.map_or(("", None), |more_in| (wait, Some(whole_seconds(more_in))));
    write(STATE, (left, quota.remaining), more_in);
}

fn write_legacy(headers: &mut HeaderMap, quota: &Quota) {
    headers.insert(LIMIT, quota.limit.into());
    headers.insert(REMAINING, quota.remaining.into());
    match quota.more_in {
        Some(more_in) => {
            headers.insert(RESET, whole_seconds(Duration::from_micros(quota.as_of) + more_in).into())
        }
        None => headers.remove(RESET),
    };
}
