//! A limiter's policies as requests use them. `reload` replaces the whole of it at once.

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ahash::{HashMap, RandomState};
use axum::{http::StatusCode, response::Response};

use super::{
    claim::Origin, counters::Families, digest::Digest, known_keys::KnownKeys, registry::Scope,
    waiting_room::WaitingRoom,
};
use crate::{
    algorithm::{Algorithm, Micros, Rule},
    client::{Networks, Resolver},
    observe::{Event, Throttle, Watch},
    policy::{Key, Options, Plan},
    rejection::{QuotaHeaders, Responder},
    store::{Counter, Label, Numbers, Partition, Remote, Rulings, Shared, Terms},
    warning::FirstTime,
};

/// The most limits in one policy, or in one answer of a plan.
pub(super) const MAX_LIMITS: usize = 8;

/// By the policy's index and the key.
type DeclaredOverrides = HashMap<(usize, Partition), (Label, Vec<Numbers>)>;

/// What no reload changes.
#[derive(Default)]
pub(super) struct Setup {
    pub scope: Scope,
    pub on_rejected: Option<Responder>,
    pub remote: Option<Remote>,
    #[cfg(feature = "file")]
    pub file: Option<crate::store::Writer>,
    #[cfg(feature = "redis")]
    pub board: Option<crate::store::Board>,
    #[cfg(feature = "admin")]
    pub tracker: OnceLock<Arc<crate::observe::Tracker>>,
    pub rulings: Arc<Rulings>,
    pub has_store: bool,
    #[cfg(any(feature = "admin", feature = "file", feature = "redis"))]
    pub store_is_down: Arc<AtomicBool>,
    pub digest: Digest,
    /// Secret, so that no client can make one salted partition meet another.
    pub salter: RandomState,
    pub watch: Watch,
    pub complaints: Throttle,
    pub waiting_room: WaitingRoom,
    /// From then on, a handler may return a refusal.
    pub has_handles: AtomicBool,
    /// By client, of the times that a refusal asked the remote store about another limit.
    pub lookups: [Throttle; 32],
}

pub(crate) struct Compiled {
    pub(super) setup: Arc<Setup>,
    pub(super) enabled: bool,
    pub resolver: Resolver,
    pub(super) allow: Networks,
    pub(super) deny: Networks,
    pub status: StatusCode,
    pub quota_headers: Option<QuotaHeaders>,
    pub(super) ipv6_prefix: u8,
    /// These two hold indices into the lists below.
    pub(super) global: Option<usize>,
    pub(super) policy_names: HashMap<Arc<str>, usize>,
    pub(super) policies: Vec<CompiledPolicy>,
    pub(super) limits: Vec<CompiledLimit>,
    pub(super) counters: Vec<Arc<Counter>>,
    pub(super) families: Families,
    /// Whether any policy has a plan, or a key with a closure.
    pub(super) has_closures: bool,
    /// Whether any refusal may go through `on_rejected`. A plan's choice may have its own.
    pub has_responders: bool,
    /// The config's. Set before any request comes, unless there are none.
    pub(super) overrides: OnceLock<DeclaredOverrides>,
    pub layer_warning: FirstTime,
}

pub(super) struct CompiledPolicy {
    pub name: Arc<str>,
    pub limits: Range<usize>,
    /// The limits that stand in for this policy on a route where it is lifted. They count the
    /// requests that never reach the nearer declaration, by address.
    pub shadows: Range<usize>,
    pub plans: Vec<CompiledPlan>,
    pub described: Vec<String>,
    #[cfg(feature = "admin")]
    pub traffic: OnceLock<Arc<crate::observe::Traffic>>,
    pub refusals: Throttle,
    pub complaints: Throttle,
    pub fallback_warning: FirstTime,
    pub storage_warning: FirstTime,
}

impl Setup {
    /// The time that rulings go by.
    pub fn now(&self) -> Micros {
        self.remote.as_ref().map_or_else(|| self.watch.clock.now(), Remote::now)
    }
}

impl CompiledPolicy {
    #[inline]
    pub fn limits(&self, is_lifted: bool) -> Range<usize> {
        if is_lifted { self.shadows.clone() } else { self.limits.clone() }
    }
}

pub(super) struct CompiledPlan {
    pub policy: usize,
    /// Among the plans of its policy, and among its parts.
    pub place: usize,
    pub part: u8,
    pub plan: Plan,
    pub options: Options,
    /// What the names of its limits start with, in the remote store.
    pub owner: String,
    /// The first of its [`MAX_LIMITS`] counters for concurrency, which as many for time follow.
    pub first_counter: usize,
    pub keys: KnownKeys,
}

#[derive(Clone)]
pub(super) struct CompiledLimit {
    pub policy: usize,
    /// As it was declared in its policy, and then in what a plan chose.
    pub place: [u8; 2],
    /// That of the first limit on its kind of key, which a request may have no claim on.
    pub first_place: [u8; 2],
    pub counter: usize,
    /// Of the counters that it may have, if a plan chose it.
    pub first_slot: Option<usize>,
    pub terms: Terms,
    pub key: Key,
    pub options: Options,
    /// Unless it is kept in memory.
    pub shared: Option<Shared>,
    pub is_common: bool,
    pub is_shadow: bool,
    /// If it is one key's own: the limit that it was made from, and all the key's overrides.
    pub overridden: Option<Box<(Origin, Vec<Numbers>)>>,
}

impl CompiledLimit {
    /// It has yet to be given its counter.
    pub fn new(policy: usize, place: [u8; 2], mut terms: Terms, key: Key, options: Options) -> Self {
        if options.report_only {
            (terms.queue.size, terms.queue.max_wait) = (0, 0);
        } else {
            terms.pends = options.count_if.is_some() && terms.rule.is_timed();
        }
        Self {
            policy,
            place,
            first_place: place,
            counter: 0,
            first_slot: None,
            terms,
            is_common: key.is_common(),
            key,
            options,
            shared: None,
            is_shadow: false,
            overridden: None,
        }
    }

    /// For limits that apply together, in the order in which they were declared.
    #[inline]
    pub fn note_first_places(limits: &mut [Self]) {
        for index in 1..limits.len() {
            if let Some(first) = limits[..index].iter().find(|it| it.key.kind == limits[index].key.kind) {
                limits[index].first_place = first.place;
            }
        }
    }

    /// What quota headers call it.
    pub fn name<'a>(&'a self, config: &'a Compiled) -> &'a Arc<str> {
        self.options.name.as_ref().unwrap_or(&config.policies[self.policy].name)
    }

    /// What is wrong, if this is a quota that would be as good as new after each deploy.
    pub fn lacks_store(&self, setup: &Setup) -> Option<&'static str> {
        const DAY: u64 = 86_400 * 1_000_000;
        let Rule { algorithm, window, .. } = self.terms.rule;
        let is_kept = setup.has_store || self.options.local || setup.watch.clock.is_for_tests();
        (algorithm == Algorithm::Calendar && window >= DAY && !is_kept).then_some(
            "each restart would wipe its calendar quota. Add `.store(…)` with a `FileStore` or a `RedisStore`, or \
             mark it `.local()` if that is meant",
        )
    }

    /// Whether it counts a request that an extractor turns away before the client's own limits are known.
    /// Unless `count_if` asks for those, they must not use up what is everyone's.
    pub fn counts_turned_away(&self) -> bool {
        !self.is_common || self.terms.pends
    }

    pub fn counts(&self, response: &Response) -> bool {
        self.options.count_if.as_ref().is_none_or(|counts| counts(response))
    }

    /// Claims are taken in this order. A request waits with only its client's own permits in hand,
    /// so it holds up nobody else, and meets its own limits before it takes a place in a common queue.
    #[inline]
    pub fn order<'a>(&self, config: &'a Compiled) -> impl Ord + use<'a> {
        let Self { terms, options, is_common, .. } = self;
        let stage = match (terms.has_queue(), terms.pends) {
            (true, _) => 1,
            (false, true) => 2,
            (false, false) if *is_common => 3,
            (false, false) => 0,
        };
        // Shared limits meet in the middle, where they can go in one call.
        let is_later = !terms.can_wait() && options.local == *is_common;
        // Requests that waited for two limits in opposite orders would wait for each other.
        let name = terms.can_wait().then(|| (&*config.counters[self.counter].family, terms.rule.counter()));
        (options.report_only, *is_common, stage, is_later, name)
    }
}

impl Compiled {
    #[inline]
    pub fn has_global(&self) -> bool {
        self.global.is_some()
    }

    /// Whether the layer has more to do than bring the limiter to the handlers.
    #[inline]
    pub fn checks_at_layer(&self) -> bool {
        self.has_global() || !self.deny.is_empty() || self.keeps_records()
    }

    /// Whether a response may need to know what its request took.
    #[inline]
    pub fn keeps_records(&self) -> bool {
        self.quota_headers.is_some() || self.has_handles()
    }

    #[inline]
    pub fn has_handles(&self) -> bool {
        self.setup.has_handles.load(Relaxed)
    }

    pub(super) fn tell(&self, event: Event<'_>) {
        self.setup.watch.tell(event);
    }

    pub fn is_of_same_limiter(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.setup, &other.setup)
    }

    #[inline]
    pub(super) fn policy(&self, name: &str) -> Option<&CompiledPolicy> {
        self.policies.get(*self.policy_names.get(name)?)
    }

    pub(super) fn has_only_common(&self, policy: &CompiledPolicy) -> bool {
        policy.plans.is_empty() && self.limits[policy.limits.clone()].iter().all(|limit| limit.is_common)
    }

    /// The global limit's too.
    pub(super) fn policy_index(&self, name: &str) -> Option<usize> {
        if name == crate::policy::GLOBAL { self.global } else { self.policy_names.get(name).copied() }
    }

    /// The declared name that is most like `name`.
    pub(super) fn nearest(&self, name: &str) -> Option<String> {
        let distance = |known: &&Arc<str>| (strsim::osa_distance(name, known), Arc::clone(known));
        self.policy_names.keys().min_by_key(distance).map(ToString::to_string)
    }
}
