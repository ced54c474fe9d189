//! Limits and settings as data.

mod entry;
#[cfg(feature = "toml")]
mod file;
mod overrides;
mod section;
mod values;

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde::{Deserialize, Deserializer};

#[cfg(feature = "toml")]
pub use self::file::ConfigError;
use self::{overrides::OverrideEntry, section::PolicySection, values::Text};
use super::{GLOBAL, Spec};
use crate::{
    client::{Cidr, Forwarding, Peer, Trust},
    error::Problem,
    rejection::QuotaHeaders,
};

/// Limits and settings from a file or the environment, to lay over those declared in code.
///
/// Read one with `Config::from_toml` (feature `toml`), or through serde with a crate such as
/// figment. The manual's page on configuration gives the format.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// From the lowest up.
    sources: Vec<Source>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename = "Config", expecting = "a table of limits and settings")]
struct Source {
    enabled: Option<Text<bool>>,
    allow: Option<Vec<Text<Cidr>>>,
    deny: Option<Vec<Text<Cidr>>>,
    ipv6_prefix: Option<Text<u8>>,
    status: Option<Text<StatusCode>>,
    quota_headers: Option<Text<QuotaHeaders>>,
    proxy: Option<ProxySection>,
    global: Option<PolicySection>,
    policies: BTreeMap<String, PolicySection>,
    overrides: Vec<OverrideEntry>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "ProxyFields")]
struct ProxySection(Forwarding);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `header`, and `trusted` or `hops`")]
struct ProxyFields {
    header: Text<axum::http::HeaderName>,
    trusted: Option<Vec<Text<Peer>>>,
    hops: Option<Text<usize>>,
}

impl TryFrom<ProxyFields> for ProxySection {
    type Error = String;

    fn try_from(fields: ProxyFields) -> Result<Self, String> {
        let trust = match (fields.trusted, fields.hops) {
            (Some(peers), None) => Trust::peers(&Text::values(peers))?,
            (None, Some(Text(hops))) => Trust::hops(hops)?,
            _ => return Err("give either `trusted` or `hops`".into()),
        };
        Ok(Self(Forwarding { header: fields.header.0, trust }))
    }
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self { sources: vec![Source::deserialize(deserializer)?] })
    }
}

impl Config {
    /// Lays `other` over this config, as this one is laid over the code: environment variables over a file, say.
    #[must_use]
    pub fn merge(mut self, other: Self) -> Self {
        self.sources.extend(other.sources);
        self
    }

    /// What this config leaves out stays as it is in `code`.
    pub(crate) fn lay_over(self, code: Spec, problems: &mut Vec<Problem>) -> Spec {
        self.sources.into_iter().fold(code, |below, source| source.lay_over(below, problems))
    }
}

impl Source {
    fn lay_over(self, mut code: Spec, problems: &mut Vec<Problem>) -> Spec {
        for (name, entries) in self.policies {
            let policy = entries.lay_over(&name, code.policies.remove(&name), problems);
            code.policies.insert(name, policy);
        }
        if let Some(entries) = self.global {
            code.global = Some(entries.lay_over(GLOBAL, code.global, problems));
        }
        code.overrides.extend(self.overrides.into_iter().map(|entry| entry.0));
        Spec {
            enabled: self.enabled.map_or(code.enabled, |it| it.0),
            forwarding: self.proxy.map(|proxy| proxy.0).or(code.forwarding),
            allow: self.allow.map_or(code.allow, Text::values),
            deny: self.deny.map_or(code.deny, Text::values),
            ipv6_prefix: self.ipv6_prefix.map_or(code.ipv6_prefix, |it| it.0),
            status: self.status.map_or(code.status, |status| status.0),
            quota_headers: self.quota_headers.map(|it| it.0).or(code.quota_headers),
            ..code
        }
    }
}
