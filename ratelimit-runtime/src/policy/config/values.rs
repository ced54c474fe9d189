//! Values that a config writes as text, each read where it stands so that errors have a line.

use std::{fmt, marker::PhantomData, str::FromStr, time::Duration};

use axum::http::{HeaderName, StatusCode};
use serde::{Deserialize, Deserializer, de};

use crate::{
    client::{Cidr, Peer},
    policy::Key,
};

pub(super) trait FromText: Sized {
    const EXPECTED: &str;

    fn from_text(text: &str) -> Option<Self>;
}

#[derive(Clone, Debug)]
pub(super) struct Text<T>(pub T);

impl<T> Text<T> {
    pub fn values(texts: Vec<Self>) -> Vec<T> {
        texts.into_iter().map(|text| text.0).collect()
    }
}

impl<'de, T: FromText> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<T: FromText> de::Visitor<'_> for Visitor<T> {
            type Value = Text<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(T::EXPECTED)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Text<T>, E> {
                let value = T::from_text(text.trim()).map(Text);
                value.ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
            }
        }

        deserializer.deserialize_str(Visitor(PhantomData))
    }
}

macro_rules! from_text {
    ($($type:ty: $expected:literal by $parse:expr;)*) => {$(
        impl FromText for $type {
            const EXPECTED: &str = $expected;

            fn from_text(text: &str) -> Option<Self> {
                $parse(text).ok()
            }
        }
    )*};
}

from_text! {
    Duration: r#"a time with its unit, such as "90s", "15m" or "1 hour""# by humantime::parse_duration;
    Cidr: r#"an address, or a range such as "10.0.0.0/8""# by str::parse;
    Peer: r#"an address, a range such as "10.0.0.0/8", or "unix""# by str::parse;
    HeaderName: r#"a header name, such as "x-forwarded-for""# by str::parse;
}

impl FromText for Key {
    const EXPECTED: &str = r#""ip", "everyone", "route", "manual", "header:NAME" or "path:NAME", or up to 8 of them joined by "+" (both) and "|" (or else)"#;

    fn from_text(text: &str) -> Option<Self> {
        if text.matches(['+', '|']).count() >= 8 {
            return None;
        }
        if let Some((first, fallback)) = text.rsplit_once('|') {
            return Some(Self::from_text(first)?.or(Self::from_text(fallback)?));
        }
        if let Some((one, other)) = text.rsplit_once('+') {
            return Some(Self::from_text(one)?.and(Self::from_text(other)?));
        }
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        match (kind.trim(), name.trim()) {
            ("ip", "") => Some(Self::ip()),
            ("everyone", "") => Some(Self::everyone()),
            ("route", "") => Some(Self::route()),
            ("manual", "") => Some(Self::manual()),
            ("header", name) => HeaderName::from_str(name).is_ok().then(|| Self::header(name)),
            ("path", name) if !name.is_empty() => Some(Self::path_param(name)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "u16")]
pub(super) struct Status(pub StatusCode);

impl TryFrom<u16> for Status {
    type Error = String;

    fn try_from(code: u16) -> Result<Self, String> {
        StatusCode::from_u16(code).map(Self).map_err(|_| format!("{code} is not an HTTP status"))
    }
}
