//! Whether a cache that serves many clients may reuse a response (RFC 9111 and RFC 9213).

use axum::http::{
    HeaderMap, HeaderValue,
    header::{CACHE_CONTROL, EXPIRES, LAST_MODIFIED},
};

#[inline]
pub(super) fn is_shareable(headers: &HeaderMap) -> bool {
    let (mut by_directive, mut by_date) = (None, false);
    for name in headers.keys() {
        if name == CACHE_CONTROL {
            by_directive = verdict(headers.get_all(name).iter());
        } else if name == EXPIRES || name == LAST_MODIFIED {
            by_date = true;
        } else if (name.as_str().ends_with("-cache-control") || name == "surrogate-control")
            && verdict(headers.get_all(name).iter()) == Some(true)
        {
            // A CDN obeys a header of its own, whatever the others say.
            return true;
        }
    }
    by_directive.unwrap_or(by_date)
}

/// What one header's directives say, if anything.
fn verdict<'a>(lines: impl Iterator<Item = &'a HeaderValue>) -> Option<bool> {
    let (mut is_public, mut is_fresh, mut is_fresh_if_shared) = (None, None, None);
    for directive in lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b',')) {
        let mut pieces = directive.trim_ascii().splitn(2, |byte| *byte == b'=');
        let (name, value) = (pieces.next().unwrap_or_default(), pieces.next());
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        match value.map(|seconds| seconds.iter().any(|digit| (b'1'..=b'9').contains(digit))) {
            // With a value, these name only some headers.
            None if is("private") || is("no-store") || is("no-cache") => return Some(false),
            None if is("public") => is_public = Some(true),
            lasts @ Some(_) if is("max-age") => is_fresh = lasts,
            lasts @ Some(_) if is("s-maxage") => is_fresh_if_shared = lasts,
            _ => {}
        }
    }
    is_fresh_if_shared.or(is_fresh).or(is_public)
}
