//! What was declared in code, which every config is laid over.

use std::collections::BTreeMap;

use ahash::RandomState;
use axum::http::StatusCode;

use super::{
    definition::Policy,
    network::Cidr,
    observer::Watch,
    partition::Digest,
    proxy::Forwarding,
    registry::Scope,
    rejection::{QuotaHeaders, Responder},
};
use crate::store::Store;

pub(super) struct Blueprint {
    pub declared: Declared,
    pub scope: Scope,
    pub on_rejected: Option<Responder>,
    pub digest: Digest,
    pub salter: RandomState,
    pub store: Store,
    pub watch: Watch,
}

/// The part that a config can change.
#[derive(Clone)]
pub(super) struct Declared {
    pub enabled: bool,
    pub forwarding: Option<Forwarding>,
    pub allow: Vec<Cidr>,
    pub ipv6_prefix: u8,
    pub status: StatusCode,
    pub quota_headers: Option<QuotaHeaders>,
    pub global: Option<Policy>,
    pub policies: BTreeMap<String, Policy>,
}

impl Default for Blueprint {
    fn default() -> Self {
        Self {
            declared: Declared {
                enabled: true,
                forwarding: None,
                allow: Vec::new(),
                ipv6_prefix: 56,
                status: StatusCode::TOO_MANY_REQUESTS,
                quota_headers: None,
                global: None,
                policies: BTreeMap::new(),
            },
            scope: Scope::default(),
            on_rejected: None,
            digest: Digest::private(),
            salter: RandomState::new(),
            store: Store::default(),
            watch: Watch::default(),
        }
    }
}
