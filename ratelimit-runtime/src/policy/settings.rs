//! A limiter's policies as requests use them. `reload` replaces the whole of it at once.

use std::{ops::Deref, sync::Arc};

use ahash::HashMap;
use arc_swap::Guard;
use axum::http::StatusCode;

use super::{
    address::Address,
    definition::{Options, Planner},
    key::Key,
    limit::Terms,
    log::Throttle,
    network::Networks,
    observer::Watch,
    partition::Partitioner,
    proxy::Forwarding,
    rejection::{QuotaHeaders, Responder},
};
use crate::{
    store::{Counter, Store},
    warning::FirstTime,
};

/// The name that the global limit goes by.
pub(super) const GLOBAL: &str = "global";
/// The most limits in one policy, or in one answer of a plan.
pub(super) const MAX_LIMITS: usize = 8;

pub(crate) struct Settings {
    /// The same through every reload.
    pub(super) limiter: u64,
    pub(super) enabled: bool,
    pub forwarding: Option<Forwarding>,
    pub(super) allow: Networks,
    pub(super) status: StatusCode,
    pub(super) quota_headers: Option<QuotaHeaders>,
    pub(super) on_rejected: Option<Responder>,
    pub(super) global: Option<ActivePolicy>,
    pub(super) policies: HashMap<Arc<str>, ActivePolicy>,
    /// By name and kind of key, for the next `reload` to take over.
    pub(super) counters: HashMap<String, Counters>,
    pub(super) partitioner: Partitioner,
    pub(super) store: Store,
    pub(super) watch: Watch,
    pub proxy_warning: FirstTime,
    pub layer_warning: FirstTime,
}

/// The settings of one moment. Unlike an `Arc`, taking one writes nothing that threads share.
pub(crate) struct Snapshot(pub(super) Guard<Arc<Settings>>);

impl Snapshot {
    pub fn share(&self) -> Arc<Settings> {
        Arc::clone(&self.0)
    }
}

impl Clone for Snapshot {
    fn clone(&self) -> Self {
        Self(Guard::from_inner(self.share()))
    }
}

impl Deref for Snapshot {
    type Target = Settings;

    #[inline]
    fn deref(&self) -> &Settings {
        &self.0
    }
}

pub(super) struct ActivePolicy {
    pub name: Arc<str>,
    pub limits: Vec<ActiveLimit>,
    pub plans: Vec<ActivePlan>,
    pub described: Vec<String>,
    /// Whether its limits are decided without a future: no queue, shared store or report-only limit.
    pub immediate: bool,
    /// Whether it is one time-based limit in memory, with nothing to do after admitting a request.
    pub is_plain: bool,
    pub refusals: Throttle,
    pub complaints: Throttle,
    pub fallback_warning: FirstTime,
}

pub(super) struct ActiveLimit {
    pub terms: Terms,
    pub key: Key,
    pub options: Options,
    pub counters: Counters,
}

impl ActiveLimit {
    pub fn queues(&self) -> bool {
        self.terms.queue.is_some() && !self.options.report_only
    }
}

pub(super) struct ActivePlan {
    pub planner: Planner,
    pub options: Options,
    /// One for each [`Slot::index`].
    pub counters: Vec<Counters>,
}

#[derive(Clone)]
pub(super) struct Counters {
    pub real: Arc<Counter>,
    /// Pays for requests on routes where this limit is lifted, until the lifting is confirmed.
    pub twin: Arc<Counter>,
}

/// Which of a policy's counters a limit uses. It does not depend on the limit's numbers, nor on
/// the other limits unless they have the same kind of key.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    timed: bool,
    rank: usize,
}

impl Slot {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..MAX_LIMITS).flat_map(|rank| [false, true].map(|timed| Self { timed, rank }))
    }

    /// The slot of a limit that follows the `earlier` ones.
    pub fn of<'a>(timed: bool, key: &Key, earlier: impl Iterator<Item = (bool, &'a Key)>) -> Self {
        let alike = earlier.filter(|(also_timed, other)| *also_timed == timed && other.kind == key.kind);
        Self { timed, rank: alike.count() }
    }

    pub fn index(self) -> usize {
        self.rank * 2 + usize::from(self.timed)
    }
}

impl std::fmt::Display for Slot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", if self.timed { 't' } else { 'c' }, self.rank)
    }
}

impl Settings {
    #[inline]
    pub fn has_global(&self) -> bool {
        self.global.is_some()
    }

    #[inline]
    pub(super) fn is_exempt(&self, client: Option<Address>) -> bool {
        !self.enabled || client.is_some_and(|client| self.allow.contains(client))
    }

    pub fn is_of_same_limiter(&self, other: &Self) -> bool {
        self.limiter == other.limiter
    }

    pub(super) fn all_policies(&self) -> impl Iterator<Item = &ActivePolicy> {
        self.global.iter().chain(self.policies.values())
    }

    /// The declared name that is most like `name`.
    pub(super) fn nearest(&self, name: &str) -> Option<String> {
        let distance = |known: &&Arc<str>| (strsim::osa_distance(name, known), Arc::clone(known));
        self.policies.keys().min_by_key(distance).map(ToString::to_string)
    }
}
