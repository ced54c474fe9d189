use std::time::SystemTime;

/// Other numbers for one key, in place of what its policy or its plan gives it. Its usage stays.
///
/// Give it to [`PolicyHandle::set_override`](crate::PolicyHandle::set_override).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Override {
    pub(crate) name: Option<String>,
    pub(crate) count: Option<u64>,
    pub(crate) burst: Option<u64>,
    pub(crate) until: Option<SystemTime>,
}

/// One in a config, which has yet to find its key.
#[derive(Clone, Debug)]
pub(crate) struct DeclaredOverride {
    pub policy: String,
    pub key: String,
    /// Of the key, where a plan chooses it.
    pub kind: Option<String>,
    pub numbers: Override,
}

impl Override {
    /// Another count, in the same window, for the key's first limit or the [named](Self::named) one.
    pub fn limit(count: u64) -> Self {
        Self { count: Some(count), ..Self::unlimited() }
    }

    /// Lifts all the key's limits in the policy, or the [named](Self::named) one. Nothing is counted meanwhile.
    pub fn unlimited() -> Self {
        Self { name: None, count: None, burst: None, until: None }
    }

    /// Is for the limit with this [name](crate::Limit::named).
    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How many tokens a bucket holds. The default is the new count.
    pub fn burst(self, tokens: u64) -> Self {
        Self { burst: Some(tokens), ..self }
    }

    /// Ends at this time. The default is never.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(time), ..self }
    }
}
