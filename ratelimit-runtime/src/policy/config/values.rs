//! Values that a config writes as text, each read where it stands so that errors have a line.

use std::{
    fmt,
    marker::PhantomData,
    str::FromStr,
    time::{Duration, SystemTime},
};

use axum::http::{HeaderName, Method, StatusCode};
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, IntoDeserializer, Unexpected},
};

use crate::{
    algorithm::Algorithm,
    client::{Cidr, Peer},
    policy::{Key, standard_method},
    rejection::QuotaHeaders,
    store::QueueOrder,
};
#[cfg(feature = "calendar")]
use crate::{
    algorithm::{Period, zone::Zone},
    policy::calendar::Start,
};

pub(super) trait FromText: Sized {
    const EXPECTED: &str;

    fn from_text(text: &str) -> Option<Self>;
}

/// A number or a truth value may be in quotes or not, since some sources have only text.
#[derive(Clone, Copy, Debug)]
pub(super) struct Text<T>(pub T);

pub(super) fn value<T>(text: Option<Text<T>>) -> Option<T> {
    text.map(|text| text.0)
}

impl<T> Text<T> {
    pub fn values(texts: Vec<Self>) -> Vec<T> {
        texts.into_iter().map(|text| text.0).collect()
    }
}

impl<'de, T: FromText> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<'de, T: FromText> de::Visitor<'de> for Visitor<T> {
            type Value = Text<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(T::EXPECTED)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Text<T>, E> {
                self.read(text.trim(), Unexpected::Str(text))
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Text<T>, E> {
                self.read(&number.to_string(), Unexpected::Unsigned(number))
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Text<T>, E> {
                self.read(&number.to_string(), Unexpected::Signed(number))
            }

            /// How TOML hands over a date that is not in quotes.
            fn visit_map<A: de::MapAccess<'de>>(self, mut table: A) -> Result<Text<T>, A::Error> {
                match table.next_key::<String>()? {
                    Some(key) if key.starts_with('$') => self.visit_str(&table.next_value::<String>()?),
                    _ => Err(de::Error::invalid_type(Unexpected::Map, &self)),
                }
            }

            fn visit_bool<E: de::Error>(self, truth: bool) -> Result<Text<T>, E> {
                self.read(&truth.to_string(), Unexpected::Bool(truth))
            }
        }

        impl<T: FromText> Visitor<T> {
            fn read<E: de::Error>(&self, text: &str, written: Unexpected<'_>) -> Result<Text<T>, E> {
                T::from_text(text).map(Text).ok_or_else(|| E::invalid_value(written, self))
            }
        }

        deserializer.deserialize_any(Visitor(PhantomData))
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
    StatusCode: "an HTTP status, such as 429" by str::parse;
    Method: r#"a method, such as "POST""# by method;
    String: "text" by str::parse;
    SystemTime: r#"a time in UTC, such as "2027-02-01T00:00:00Z""# by |text: &str| {
        humantime::parse_rfc3339_weak(text).or_else(|_| humantime::parse_rfc3339(&format!("{text}T00:00:00Z")))
    };
    u64: "a whole number" by str::parse;
    usize: "a whole number" by str::parse;
    u8: "a whole number up to 128" by str::parse;
    bool: "true or false" by |text: &str| text.to_ascii_lowercase().parse();
    Algorithm: r#""fixed_window", "sliding_window", "token_bucket", "concurrency" or "calendar""# by variant;
    QueueOrder: r#""oldest_first" or "newest_first""# by variant;
    QuotaHeaders: r#""ietf_draft_10", "ietf_draft_12" or "x_ratelimit""# by variant;
}

#[cfg(feature = "calendar")]
from_text! {
    Period: r#""hour", "day", "week", "month" or "year""# by variant;
    &'static Zone: r#"a time zone's IANA name, such as "Asia/Tokyo""# by Zone::named;
    Start: r#"a date such as "2027-01-31", with a time of day or without"# by |text: &str| {
        text.parse::<jiff::Timestamp>().map(|it| Start::Instant(Some(it))).or_else(|_| text.parse().map(Start::Local))
    };
}

/// In any case, and with hyphens or spaces for underscores.
fn variant<T: DeserializeOwned>(text: &str) -> Result<T, de::value::Error> {
    T::deserialize(text.to_ascii_lowercase().replace(['-', ' '], "_").into_deserializer())
}

/// Any word can be a method, so a typing mistake would limit nothing.
fn method(text: &str) -> Result<Method, ()> {
    const OTHERS: [&str; 9] =
        ["QUERY", "PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT"];
    let method = text.to_ascii_uppercase().parse().ok();
    method.filter(|it: &Method| standard_method(it).is_some() || OTHERS.contains(&it.as_str())).ok_or(())
}

impl FromText for Key {
    const EXPECTED: &str = r#""ip", "everyone", "route", "method", "manual", "header:NAME" or "path:NAME", or up to 8 of them joined by "+" (both) and "|" (or else)"#;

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
        match (&*kind.trim().to_ascii_lowercase(), name.trim()) {
            ("ip", "") => Some(Self::ip()),
            ("everyone", "") => Some(Self::everyone()),
            ("route", "") => Some(Self::route()),
            ("method", "") => Some(Self::method()),
            ("manual", "") => Some(Self::manual()),
            ("header", name) => HeaderName::from_str(name).is_ok().then(|| Self::header(name)),
            ("path", name) if !name.is_empty() => Some(Self::path_param(name)),
            _ => None,
        }
    }
}
