use std::collections::BTreeMap;

use axum::http::StatusCode;

use super::{DeclaredOverride, Policy};
use crate::{
    client::{Cidr, Forwarding, PeerReader},
    rejection::QuotaHeaders,
};

/// The name that the global limit goes by.
pub(crate) const GLOBAL: &str = "global";

/// Whether a policy or a limit can have this name. It then needs no escaping in a header or a Redis key.
pub(crate) fn is_fit_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte))
}

/// All that a builder declares and a config can change.
#[derive(Clone)]
pub(crate) struct Spec {
    pub enabled: bool,
    pub forwarding: Option<Forwarding>,
    pub peer: Option<PeerReader>,
    pub allow: Vec<Cidr>,
    pub deny: Vec<Cidr>,
    pub ipv6_prefix: u8,
    pub status: StatusCode,
    pub quota_headers: Option<QuotaHeaders>,
    pub global: Option<Policy>,
    pub policies: BTreeMap<String, Policy>,
    pub overrides: Vec<DeclaredOverride>,
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            enabled: true,
            forwarding: None,
            peer: None,
            allow: Vec::new(),
            deny: Vec::new(),
            ipv6_prefix: 56,
            status: StatusCode::TOO_MANY_REQUESTS,
            quota_headers: None,
            global: None,
            policies: BTreeMap::new(),
            overrides: Vec::new(),
        }
    }
}
