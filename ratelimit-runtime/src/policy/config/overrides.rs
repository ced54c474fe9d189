//! An `[[overrides]]` entry in a config.

use std::time::SystemTime;

use serde::Deserialize;

use super::values::{Text, value};
use crate::policy::{DeclaredOverride, Override};

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Fields")]
pub(super) struct OverrideEntry(pub DeclaredOverride);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `policy`, `key`, and `limit` or `unlimited`")]
struct Fields {
    policy: String,
    key: Text<String>,
    kind: Option<String>,
    name: Option<String>,
    limit: Option<Text<u64>>,
    burst: Option<Text<u64>>,
    unlimited: Option<Text<bool>>,
    until: Option<Text<SystemTime>>,
}

impl TryFrom<Fields> for OverrideEntry {
    type Error = &'static str;

    fn try_from(
        Fields { policy, key, kind, name, limit, burst, unlimited, until }: Fields,
    ) -> Result<Self, Self::Error> {
        if limit.is_some() == value(unlimited).unwrap_or(false) {
            return Err("give either `limit` or `unlimited = true`");
        }
        let numbers = Override { name, count: value(limit), burst: value(burst), until: value(until) };
        Ok(Self(DeclaredOverride { policy, key: key.0, kind, numbers }))
    }
}
