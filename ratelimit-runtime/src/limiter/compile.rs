//! From a spec to what requests use, noting every problem on the way.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
    time::Duration,
};

use ahash::HashMap;

use super::{
    compiled::{Compiled, CompiledLimit, CompiledPlan, CompiledPolicy, MAX_LIMITS, Setup},
    counters::{Families, for_each_family, misnamed, share},
    known_keys::KnownKeys,
};
use crate::{
    client::{Networks, Resolver},
    error::Problem,
    observe::{Event, Throttle, Watch},
    policy::{GLOBAL, Key, Limit, Methods, Options, Part, PartKind, Policy, Spec, is_fit_name},
    store::{Census, CensusReport, Counter, QueueOrder, QueueRule, TableSettings, Terms},
    warning::FirstTime,
};

const MAX_POLICIES: usize = 10_000;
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
    previous: &Families,
    problems: &mut Vec<Problem>,
) -> Compiled {
    problems.extend(general_problems(&spec));
    let parts = || spec.global.iter().chain(spec.policies.values()).flat_map(|policy| &policy.parts);
    let has_closures =
        parts().any(|part| !matches!(&part.kind, PartKind::Limit(_, key) if !key.may_come_later()));
    let has_responders = setup.on_rejected.is_some()
        || parts().any(|part| part.options.on_rejected.is_some() || matches!(part.kind, PartKind::Plan(_)));
    let config = Compiled {
        setup,
        has_closures,
        has_responders,
        enabled: spec.enabled,
        resolver: Resolver::new(spec.forwarding, spec.peer),
        allow: Networks::new(&spec.allow),
        deny: Networks::new(&spec.deny),
        status: spec.status,
        quota_headers: spec.quota_headers,
        ipv6_prefix: spec.ipv6_prefix,
        global: None,
        policy_names: HashMap::default(),
        policies: Vec::new(),
        limits: Vec::new(),
        counters: Vec::new(),
        families: Families::default(),
        overrides: OnceLock::new(),
        layer_warning: FirstTime::new(),
    };
    let mut compiler = Compiler { config, previous, problems };
    compiler.config.global = spec.global.map(|policy| compiler.policy(&GLOBAL.into(), policy));
    for (name, policy) in spec.policies.into_iter().take(MAX_POLICIES) {
        let name = name.into();
        let index = compiler.policy(&name, policy);
        compiler.config.policy_names.insert(name, index);
    }
    compiler.config.families.keep_the_rest(previous);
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
    let unfit = policies.keys().filter(|name| *name == GLOBAL || !is_fit_name(name));
    problems.extend(unfit.map(|name| Problem::BadName { name: name.clone() }));
    problems
}

struct Compiler<'a> {
    config: Compiled,
    previous: &'a Families,
    problems: &'a mut Vec<Problem>,
}

impl Compiler<'_> {
    /// Adds a policy, and returns its index.
    fn policy(&mut self, name: &Arc<str>, policy: Policy) -> usize {
        self.check_options(name, &policy);
        let index = self.config.policies.len();
        let described = policy.parts.iter().map(Part::to_string).collect();
        let enforced =
            policy.parts.iter().map(|part| &part.options).find(|options| !options.report_only).cloned();
        let (mut limits, mut plans, mut shadows) = (Vec::new(), Vec::new(), Vec::new());
        for (part, Part { kind, options }) in (0..).zip(policy.parts).take(MAX_LIMITS) {
            match kind {
                PartKind::Plan(plan) => {
                    let (place, owner) = (plans.len(), format!("{name}:p{}", plans.len()));
                    let (first_counter, keys) = (self.plan_counters(name, &owner), KnownKeys::default());
                    plans.push(CompiledPlan {
                        policy: index,
                        place,
                        part,
                        plan,
                        options,
                        owner,
                        first_counter,
                        keys,
                    });
                }
                PartKind::Limit(limit, key) => {
                    self.problems.extend(key.fault().map(|fault| Problem::policy(name, fault)));
                    let Some(terms) = self.terms(name, &limit) else { continue };
                    if terms.rule.is_timed() && terms.rule.capacity > 0 && !options.report_only {
                        shadows.push(shadow(index, terms, &key, &options));
                    }
                    limits.push(CompiledLimit::new(index, [part, 0], terms, key, options));
                }
            }
        }
        if limits.iter().filter(|limit| limit.terms.has_queue()).count() > 1 {
            self.problems.push(Problem::policy(name, "only one of its limits may have a queue"));
        }
        let unkept = limits.iter().find_map(|limit| limit.lacks_store(&self.config.setup));
        self.problems
            .extend(misnamed(&limits).or(unkept.map(String::from)).map(|fault| Problem::policy(name, fault)));
        if let (Some(options), Ok(terms), true) = (enforced, DEFAULT_SHADOW.terms(), shadows.is_empty()) {
            shadows.push(shadow(
                index,
                terms,
                limits.first().map_or(&Key::ip(), |limit| &limit.key),
                &options,
            ));
        }
        let policy = CompiledPolicy {
            name: name.clone(),
            limits: self.add(name, limits),
            shadows: self.add(name, shadows),
            plans,
            described,
            #[cfg(feature = "admin")]
            traffic: OnceLock::new(),
            refusals: Throttle::new(),
            complaints: Throttle::new(),
            fallback_warning: FirstTime::new(),
            storage_warning: FirstTime::new(),
        };
        self.config.policies.push(policy);
        index
    }

    fn check_options(&mut self, name: &str, Policy { parts }: &Policy) {
        if parts.len() > MAX_LIMITS {
            let fault = format!("it has {} limits, and the most is {MAX_LIMITS}", parts.len());
            self.problems.push(Problem::policy(name, fault));
        }
        if parts.iter().any(|part| part.options.anonymous.is_some() && !part.is_plan_for()) {
            self.problems.push(Problem::policy(name, "`anonymous` must follow a `plan_for`"));
        }
        if parts.iter().any(|part| part.options.methods.as_ref().is_some_and(Methods::is_empty)) {
            self.problems.push(Problem::policy(name, "`methods` is empty, so nothing would be limited"));
        }
        for Part { kind, options } in parts {
            let key = if let PartKind::Limit(_, key) = kind { Some(key) } else { None };
            self.problems.extend(options.fault_in_bans(key).map(|fault| Problem::policy(name, fault)));
        }
        for (limit, _) in
            parts.iter().filter_map(|part| part.options.anonymous.as_deref()).flat_map(Policy::limits)
        {
            self.terms(name, limit);
        }
    }

    fn terms(&mut self, policy: &str, limit: &Limit) -> Option<Terms> {
        let problem = |error| Problem::Limit { policy: Some(policy.into()), error };
        limit.terms().map_err(|errors| self.problems.extend(errors.into_iter().map(problem))).ok()
    }

    /// Gives limits that apply together their counters, and adds them in the order in which they are taken.
    fn add(&mut self, policy: &Arc<str>, mut limits: Vec<CompiledLimit>) -> Range<usize> {
        CompiledLimit::note_first_places(&mut limits);
        for_each_family(&mut limits, |limits, family| {
            let CompiledLimit { terms, key, is_shadow, .. } = &limits[family[0]];
            let name = format!("{policy} {is_shadow} {} {key}", terms.rule.is_timed()).into();
            let wanted: Vec<_> = family.iter().map(|index| limits[*index].terms).collect();
            let (previous, watch) = (self.previous, &self.config.setup.watch);
            let create = || new_counter(&name, Some(policy).filter(|_| !is_shadow), watch);
            let counters = self.config.families.assign(previous, &name, &wanted, create);
            for (index, counter) in family.iter().zip(counters) {
                limits[*index].counter = self.config.counters.len();
                self.config.counters.push(counter);
            }
            if self.config.setup.remote.is_some() {
                share(limits, family, &format!("{policy}:"));
            }
        });
        let start = self.config.limits.len();
        limits.sort_by_key(|limit| limit.order(&self.config));
        self.config.limits.extend(limits);
        start..self.config.limits.len()
    }

    /// Adds a plan's counters, and returns the index of the first.
    fn plan_counters(&mut self, policy: &Arc<str>, owner: &str) -> usize {
        let (name, previous) = (owner.into(), self.previous);
        let create = || new_counter(&name, Some(policy), &self.config.setup.watch);
        let slots =
            self.config.families.slots(previous, &name, || (0..2 * MAX_LIMITS).map(|_| create()).collect());
        self.config.counters.extend(slots);
        self.config.counters.len() - 2 * MAX_LIMITS
    }
}

/// It is kept in memory, so that an exempt route never depends on the remote store.
fn shadow(policy: usize, terms: Terms, key: &Key, options: &Options) -> CompiledLimit {
    let options = Options { cost: None, bans: None, local: true, ..options.clone() };
    CompiledLimit {
        terms: Terms { queue: SHADOW_QUEUE, pends: true, ..terms },
        is_common: false,
        is_shadow: true,
        ..CompiledLimit::new(policy, [0; 2], terms, key.clone(), options)
    }
}

/// Its keys are reported as those of `policy`.
pub(super) fn new_counter(family: &Arc<str>, policy: Option<&Arc<str>>, watch: &Watch) -> Arc<Counter> {
    let report = watch.observer.clone().zip(policy.cloned()).map(|(observer, policy)| {
        Arc::new(move |Census { growth, evictions }| {
            observer.observe(&Event::Keys { policy: &policy, growth, evictions });
        }) as CensusReport
    });
    Arc::new(Counter::new(family.clone(), TableSettings::new(Limit::DEFAULT_MAX_KEYS, watch.clock, report)))
}
