//! One spelling for the texts that a server takes to mean the same, so that varying it gains a client nothing.
//!
//! The usual spelling is left as it is, since counters in Redis are named by it.

use std::borrow::Cow;

use axum::http::{
    HeaderName,
    header::{AUTHORIZATION, PROXY_AUTHORIZATION},
};

/// A scheme ignores case, and any number of spaces may follow it.
pub(super) fn header<'a>(name: &HeaderName, value: &'a [u8]) -> Cow<'a, [u8]> {
    let has_scheme = name == AUTHORIZATION || name == PROXY_AUTHORIZATION;
    let Some(gap) = has_scheme.then(|| value.iter().position(u8::is_ascii_whitespace)).flatten() else {
        return value.into();
    };
    let mut text = [&value[..gap], b" ", value[gap..].trim_ascii()].concat();
    text[..gap].make_ascii_lowercase();
    text[0].make_ascii_uppercase();
    text.into()
}

pub(super) fn path_param(value: &str) -> Cow<'_, str> {
    // Without its hyphens, a UUID that has no letter is a number too.
    let as_uuid =
        || uuid(value).map(|uuid| number(&uuid.replace('-', "")).map_or(uuid, Cow::into_owned).into());
    number(value).or_else(as_uuid).unwrap_or(value.into())
}

fn number(text: &str) -> Option<Cow<'_, str>> {
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| match digits.trim_start_matches('0') {
        "" => "0".into(),
        digits if text.starts_with('-') => format!("-{digits}").into(),
        digits => digits.into(),
    })
}

/// It may be in either case, without hyphens, in braces or a URN.
fn uuid(text: &str) -> Option<String> {
    let bare = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    let bare = bare
        .or_else(|| text.rsplit_once(':').filter(|it| it.0.eq_ignore_ascii_case("urn:uuid")).map(|it| it.1));
    let mut digits = Some(bare.unwrap_or(text)).filter(|it| matches!(it.len(), 32 | 36))?.replace('-', "");
    (digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| {
        digits.make_ascii_lowercase();
        for place in [8, 13, 18, 23] {
            digits.insert(place, '-');
        }
        digits
    })
}
