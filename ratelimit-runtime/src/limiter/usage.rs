use std::time::{Duration, SystemTime};

use serde::{Serialize, Serializer};

use crate::{
    algorithm::whole_seconds,
    store::{Outlook, Reason},
};

/// Where a key stands with one limit, from [`PolicyHandle::usage`](crate::PolicyHandle::usage).
///
/// It serializes with times in whole seconds, rounded up:
/// `{"name":"monthly","limit":500,"used":20,"remaining":480,"resets_in":3600,"resets_at":1801440000}`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LimitUsage {
    /// The limit's [name](crate::Limit::named), or else its policy's.
    pub name: String,
    /// The count, or a token bucket's burst.
    pub limit: u64,
    /// The permits in use, estimates included. After a settlement for more it can be above the limit.
    pub used: u64,
    /// The permits that are left: none while the key is banned or blocked.
    pub remaining: u64,
    /// How long until all are back, or a calendar quota's period ends. `None` for concurrency.
    #[serde(serialize_with = "as_seconds")]
    pub resets_in: Option<Duration>,
    /// When that is.
    #[serde(serialize_with = "as_unix_seconds")]
    pub resets_at: Option<SystemTime>,
}

impl LimitUsage {
    pub(super) fn new(name: &str, &Outlook { quota, used, resets_in, refusal }: &Outlook) -> Self {
        let resets_at =
            resets_in.map(|wait| SystemTime::UNIX_EPOCH + Duration::from_micros(quota.as_of + wait));
        let resets_in = resets_in.map(Duration::from_micros);
        let is_barred = refusal.is_some_and(|it| matches!(it.reason, Reason::Banned | Reason::Blocked));
        Self {
            name: name.into(),
            limit: quota.limit,
            used,
            remaining: if is_barred { 0 } else { quota.limit.saturating_sub(used) },
            resets_in,
            resets_at,
        }
    }
}

#[expect(clippy::ref_option, reason = "serde's signature")]
fn as_seconds<S: Serializer>(span: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    span.map(whole_seconds).serialize(serializer)
}

#[expect(clippy::ref_option, reason = "serde's signature")]
fn as_unix_seconds<S: Serializer>(time: &Option<SystemTime>, serializer: S) -> Result<S::Ok, S::Error> {
    as_seconds(&time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()), serializer)
}
