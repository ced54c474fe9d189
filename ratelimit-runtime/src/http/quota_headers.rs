//! The headers that tell a client what is left of the tightest limit that applied.

use std::time::{Duration, SystemTime};

use axum::{
    http::{HeaderMap, HeaderName, HeaderValue},
    response::Response,
};

use crate::{
    algorithm::Quota,
    policy::{Announcement, QuotaHeaders},
};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// What a gate further in has already written.
#[derive(Clone, Copy)]
enum Written {
    Admitted(Quota),
    Refused,
}

/// Rounds up, so that a client who waits this long has waited enough.
pub(super) fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs() + u64::from(wait.subsec_nanos() > 0)
}

/// Writes the headers for a limit that admitted the request, unless a tighter one is there.
pub(super) fn offer(response: &mut Response, announcement: &Announcement, is_inner: bool) {
    let is_tightest = match response.extensions().get::<Written>() {
        None => true,
        Some(Written::Admitted(written)) => announcement.quota.slack() < written.slack(),
        Some(Written::Refused) => false,
    };
    if is_tightest {
        write(response.headers_mut(), announcement);
    }
    if is_tightest && is_inner {
        response.extensions_mut().insert(Written::Admitted(announcement.quota));
    }
}

/// Writes the headers for the limit that refused the request.
pub(super) fn insist(response: &mut Response, announcement: &Announcement) {
    write(response.headers_mut(), announcement);
    response.extensions_mut().insert(Written::Refused);
}

fn write(headers: &mut HeaderMap, announcement: &Announcement) {
    match announcement.format {
        QuotaHeaders::IetfDraft10 => write_ietf(headers, announcement, (";r=", ";t=")),
        QuotaHeaders::IetfDraft12 => write_ietf(headers, announcement, (";a=", ";w=")),
        QuotaHeaders::XRateLimit => write_legacy(headers, &announcement.quota),
    }
}

/// Policy names need no escaping in a structured-field string: `build` has seen to that.
fn write_ietf(headers: &mut HeaderMap, announcement: &Announcement, (left, wait): (&str, &str)) {
    let Announcement { policy, quota, window, .. } = announcement;
    // Joined by hand, since `format!` would take most of the time.
    let mut write = |name, (key, count): (&str, u64), (last_key, last): (&str, Option<u64>)| {
        let [mut digits, mut last_digits] = [itoa::Buffer::new(); 2];
        let last = last.map_or("", |last| last_digits.format(last));
        let field = ["\"", policy, "\"", key, digits.format(count), last_key, last].concat();
        if let Ok(field) = HeaderValue::try_from(field) {
            headers.insert(name, field);
        }
    };
    let span = match window {
        None => (";qu=\"concurrent-requests\"", None),
        Some(window) if window % 1_000_000 == 0 => (";w=", Some(window / 1_000_000)),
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
    match (quota.more_in, SystemTime::UNIX_EPOCH.elapsed()) {
        (Some(more_in), Ok(now)) => headers.insert(RESET, whole_seconds(now + more_in).into()),
        _ => headers.remove(RESET),
    };
}
