//! From a spec to what requests use, noting every problem on the way.

use std::{ops::Range, sync::Arc, time::Duration};

use ahash::HashMap;

use super::compiled::{
    Compiled, CompiledLimit, CompiledPlan, CompiledPolicy, CounterRank, MAX_LIMITS, Setup,
};
use crate::{
    client::{Networks, Resolver},
    error::Problem,
    observe::{Event, Throttle},
    policy::{GLOBAL, Key, Limit, Options, Part, PartKind, Policy, Spec},
    store::{Census, CensusReport, Counter, QueueOrder, QueueRule, TableSettings, Terms},
    warning::FirstTime,
};

const MAX_POLICIES: usize = 10_000;
const SHADOW: &str = "shadow";
/// Stands in for a lifted policy that has no time-based numbers to lend.
const DEFAULT_SHADOW: Limit = Limit::fixed_window(100, Duration::from_secs(60));
/// A request is not refused for being one of many, so it waits until its client's others are through.
const SHADOW_QUEUE: QueueRule =
    QueueRule { size: 0, order: QueueOrder::OldestFirst, max_wait: 366 * 86_400 * 1_000_000 };

/// The result is fit for use only if no problem was added. Counters come from `previous` where it
/// has them, and are not touched.
pub(super) fn compile(
    setup: Arc<Setup>,
    spec: Spec,
    previous: Option<&Compiled>,
    problems: &mut Vec<Problem>,
) -> Compiled {
    problems.extend(general_problems(&spec));
    let config = Compiled {
        setup,
        enabled: spec.enabled,
        resolver: Resolver::new(spec.forwarding),
        allow: Networks::new(&spec.allow),
        status: spec.status,
        quota_headers: spec.quota_headers,
        ipv6_prefix: spec.ipv6_prefix,
        global: None,
        policy_names: HashMap::default(),
        counter_names: HashMap::default(),
        policies: Vec::new(),
        limits: Vec::new(),
        counters: Vec::new(),
        layer_warning: FirstTime::new(),
    };
    let mut compiler = Compiler { config, previous, problems };
    compiler.config.global = spec.global.map(|policy| compiler.policy(&GLOBAL.into(), policy));
    for (name, policy) in spec.policies.into_iter().take(MAX_POLICIES) {
        let name = name.into();
        let index = compiler.policy(&name, policy);
        compiler.config.policy_names.insert(name, index);
    }
    compiler.config
}

fn general_problems(spec: &Spec) -> Vec<Problem> {
    let mut problems = Vec::new();
    let Spec { ipv6_prefix, status, policies, .. } = spec;
    if !(32..=128).contains(ipv6_prefix) {
        problems.push(Problem::setting("ipv6_prefix", format!("{ipv6_prefix} is not from 32 to 128")));
    }
    if !status.is_client_error() && !status.is_server_error() {
        problems.push(Problem::setting("status", format!("{} is not from 400 to 599", status.as_u16())));
    }
    if policies.len() > MAX_POLICIES {
        let fault = format!("there are {}, and the most is {MAX_POLICIES}", policies.len());
        problems.push(Problem::setting("policies", fault));
    }
    let is_fit = |name: &str| {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte);
        name != GLOBAL && (1..=64).contains(&name.len()) && name.bytes().all(allowed)
    };
    let unfit = policies.keys().filter(|name| !is_fit(name));
    problems.extend(unfit.map(|name| Problem::BadName { name: name.clone() }));
    problems
}

struct Compiler<'a> {
    config: Compiled,
    previous: Option<&'a Compiled>,
    problems: &'a mut Vec<Problem>,
}

impl Compiler<'_> {
    /// Adds a policy, and returns its index.
    fn policy(&mut self, name: &Arc<str>, policy: Policy) -> usize {
        if policy.parts.len() > MAX_LIMITS {
            let fault = format!("it has {} limits, and the most is {MAX_LIMITS}", policy.parts.len());
            self.problems.push(Problem::policy(name, fault));
        }
        let index = self.config.policies.len();
        let described = policy.parts.iter().map(Part::to_string).collect();
        let enforced =
            policy.parts.iter().map(|part| &part.options).find(|options| !options.report_only).cloned();
        let (mut limits, mut plans, mut shadows) = (Vec::new(), Vec::new(), Vec::new());
        for Part { kind, options } in policy.parts.into_iter().take(MAX_LIMITS) {
            match kind {
                PartKind::Plan(planner) => {
                    let slot = |rank| format!("p{}{rank}", plans.len());
                    let counters =
                        CounterRank::all().map(|rank| self.counter(name, &slot(rank), "")).collect();
                    plans.push(CompiledPlan { policy: index, planner, options, counters });
                }
                PartKind::Limit(limit, key) => {
                    self.problems.extend(key.fault().map(|fault| Problem::policy(name, fault)));
                    let Some(terms) = self.terms(name, &limit) else { continue };
                    let rank = CounterRank::of(&terms, &key, limits.iter());
                    if terms.rule.is_timed() && !options.report_only {
                        shadows.push(self.shadow(name, &format!("{rank} {key}"), terms, &key, &options));
                    }
                    let counter = self.counter(name, &rank.to_string(), &key.kind);
                    limits.push(CompiledLimit::new(index, counter, terms, key, options));
                }
            }
        }
        if limits.iter().filter(|limit| limit.terms.has_queue()).count() > 1 {
            self.problems.push(Problem::policy(name, "only one of its limits may have a queue"));
        }
        if let (Some(options), Ok(terms), true) = (enforced, DEFAULT_SHADOW.terms(), shadows.is_empty()) {
            shadows.push(self.shadow(
                name,
                "",
                terms,
                limits.first().map_or(&Key::ip(), |limit| &limit.key),
                &options,
            ));
        }
        let policy = CompiledPolicy {
            name: name.clone(),
            limits: self.add_in_order(limits),
            shadows: self.add_in_order(shadows),
            plans,
            described,
            refusals: Throttle::new(),
            complaints: Throttle::new(),
            fallback_warning: FirstTime::new(),
        };
        self.config.policies.push(policy);
        index
    }

    fn terms(&mut self, policy: &str, limit: &Limit) -> Option<Terms> {
        let problem = |error| Problem::Limit { policy: Some(policy.into()), error };
        limit.terms().map_err(|errors| self.problems.extend(errors.into_iter().map(problem))).ok()
    }

    /// It is kept in memory, so that an exempt route never depends on the remote store.
    fn shadow(
        &mut self,
        policy: &Arc<str>,
        of: &str,
        terms: Terms,
        key: &Key,
        options: &Options,
    ) -> CompiledLimit {
        let counter = self.counter(policy, SHADOW, of);
        let terms = Terms { queue: SHADOW_QUEUE, pends: true, ..terms };
        let options = Options { cost: None, local: true, ..options.clone() };
        let (policy, key) = (self.config.policies.len(), key.clone());
        CompiledLimit { policy, counter, terms, key, options, is_common: false, is_shadow: true }
    }

    fn add_in_order(&mut self, mut limits: Vec<CompiledLimit>) -> Range<usize> {
        let start = self.config.limits.len();
        limits.sort_by_key(|limit| limit.order(&self.config));
        self.config.limits.extend(limits);
        start..self.config.limits.len()
    }

    /// Adds a counter, and returns its index.
    fn counter(&mut self, policy: &Arc<str>, slot: &str, kind: &str) -> usize {
        let name = format!("{policy}:{slot}");
        let id = format!("{name} {kind}");
        let kept =
            self.previous.and_then(|previous| previous.counters.get(*previous.counter_names.get(&id)?));
        let counter = kept.cloned().unwrap_or_else(|| {
            let watch = &self.config.setup.watch;
            let report = watch.observer.clone().filter(|_| slot != SHADOW).map(|observer| {
                let policy = policy.clone();
                Arc::new(move |Census { growth, evictions }| {
                    observer.observe(&Event::Keys { policy: &policy, growth, evictions });
                }) as CensusReport
            });
            Arc::new(Counter::new(&name, TableSettings::new(Limit::DEFAULT_MAX_KEYS, watch.clock, report)))
        });
        self.config.counter_names.insert(id, self.config.counters.len());
        self.config.counters.push(counter);
        self.config.counters.len() - 1
    }
}
