//! From declarations to [`Settings`], noting every problem on the way.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use ahash::HashMap;

use super::{
    blueprint::{Blueprint, Declared},
    definition::{Body, Part, Policy},
    key::{Key, Source},
    limit::Limit,
    log::Throttle,
    network::Networks,
    observer::Event,
    partition::Partitioner,
    problem::Problem,
    settings::{ActiveLimit, ActivePlan, ActivePolicy, Counters, GLOBAL, MAX_LIMITS, Settings, Slot},
};
use crate::{
    store::{Census, CensusReport, Counter},
    warning::FirstTime,
};

const MAX_POLICIES: usize = 10_000;

static LIMITERS: AtomicU64 = AtomicU64::new(0);

/// The settings are fit for use only if no problem was added. Counters come from `previous`
/// where it has them, and are not touched.
pub(super) fn compile(
    blueprint: &Blueprint,
    declared: Declared,
    previous: Option<&Settings>,
    problems: &mut Vec<Problem>,
) -> Settings {
    problems.extend(general_problems(&declared));
    let announces = declared.quota_headers.is_some();
    let mut compiler = Compiler { blueprint, previous, announces, counters: HashMap::default(), problems };
    let global = declared.global.map(|policy| compiler.policy(GLOBAL, policy));
    let policies = declared.policies.into_iter().take(MAX_POLICIES).map(|(name, policy)| {
        let policy = compiler.policy(&name, policy);
        (policy.name.clone(), policy)
    });
    let policies: HashMap<_, _> = policies.collect();

    Settings {
        limiter: previous.map_or_else(|| LIMITERS.fetch_add(1, Relaxed), |previous| previous.limiter),
        enabled: declared.enabled,
        forwarding: declared.forwarding,
        allow: Networks::new(&declared.allow),
        status: declared.status,
        quota_headers: declared.quota_headers,
        on_rejected: blueprint.on_rejected.clone(),
        global,
        policies,
        counters: compiler.counters,
        partitioner: Partitioner {
            digest: blueprint.digest,
            salter: blueprint.salter.clone(),
            ipv6_prefix: declared.ipv6_prefix,
        },
        store: blueprint.store.clone(),
        watch: blueprint.watch.clone(),
        proxy_warning: FirstTime::new(),
        layer_warning: FirstTime::new(),
    }
}

fn general_problems(declared: &Declared) -> Vec<Problem> {
    let mut problems = Vec::new();
    let Declared { ipv6_prefix, status, policies, .. } = declared;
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
    blueprint: &'a Blueprint,
    previous: Option<&'a Settings>,
    /// Whether responses get quota headers.
    announces: bool,
    counters: HashMap<String, Counters>,
    problems: &'a mut Vec<Problem>,
}

impl Compiler<'_> {
    fn policy(&mut self, name: &str, policy: Policy) -> ActivePolicy {
        if policy.parts.len() > MAX_LIMITS {
            let fault = format!("it has {} limits, and the most is {MAX_LIMITS}", policy.parts.len());
            self.problems.push(Problem::policy(name, fault));
        }
        let mut active = ActivePolicy {
            name: name.into(),
            limits: Vec::new(),
            plans: Vec::new(),
            described: policy.parts.iter().map(Part::to_string).collect(),
            immediate: !self.blueprint.store.is_shared(),
            is_plain: false,
            refusals: Throttle::new(),
            complaints: Throttle::new(),
            fallback_warning: FirstTime::new(),
        };
        for part in policy.parts.into_iter().take(MAX_LIMITS) {
            self.add(&mut active, part);
        }
        if active.limits.iter().filter(|limit| limit.queues()).count() > 1 {
            self.problems.push(Problem::policy(name, "only one of its limits may have a queue"));
        }
        let is_in_memory =
            !self.blueprint.store.is_shared() || active.limits.iter().all(|limit| limit.options.local);
        active.is_plain = !self.announces && is_in_memory && could_be_plain(&active);
        active
    }

    fn add(&mut self, policy: &mut ActivePolicy, Part { body, options }: Part) {
        match body {
            Body::Plan(planner) => {
                let plan = policy.plans.len();
                let counters =
                    Slot::all().map(|slot| self.counters(&policy.name, &format!("p{plan}{slot}"), None));
                let counters = counters.collect();
                policy.plans.push(ActivePlan { planner, options, counters });
            }
            Body::Limit(limit, key) => {
                self.problems.extend(key.fault().map(|fault| Problem::policy(&policy.name, fault)));
                let terms = match limit.terms() {
                    Ok(terms) => terms,
                    Err(errors) => {
                        let problem = |error| Problem::Limit { policy: Some(policy.name.to_string()), error };
                        return self.problems.extend(errors.into_iter().map(problem));
                    }
                };
                let earlier = policy.limits.iter().map(|limit| (limit.terms.rule.is_timed(), &limit.key));
                let slot = Slot::of(terms.rule.is_timed(), &key, earlier);
                let counters = self.counters(&policy.name, &slot.to_string(), Some(&key));
                policy.immediate &= terms.queue.is_none() && !options.report_only;
                policy.limits.push(ActiveLimit { terms, key, options, counters });
            }
        }
    }

    fn counters(&mut self, policy: &Arc<str>, slot: &str, key: Option<&Key>) -> Counters {
        let name = format!("{policy}:{slot}");
        let id = format!("{name} {}", key.map_or("", |key| &key.kind));
        let kept = self.previous.and_then(|previous| previous.counters.get(&id));
        let counters = kept.cloned().unwrap_or_else(|| {
            let watch = &self.blueprint.watch;
            let report = watch.observer.clone().map(|observer| {
                let policy = policy.clone();
                Arc::new(move |Census { growth, evictions }| {
                    observer.observe(&Event::Keys { policy: &policy, growth, evictions });
                }) as CensusReport
            });
            let counter =
                |report| Arc::new(Counter::new(name.clone(), Limit::DEFAULT_MAX_KEYS, watch.clock, report));
            Counters { real: counter(report), twin: counter(None) }
        });
        self.counters.insert(id, counters.clone());
        counters
    }
}

/// Whether a request that finds its permits there needs nothing else from this policy.
fn could_be_plain(policy: &ActivePolicy) -> bool {
    let [ActiveLimit { terms, key, options, .. }] = &policy.limits[..] else { return false };
    policy.plans.is_empty()
        && terms.rule.is_timed()
        && matches!(key.source, Source::Ip | Source::Everyone | Source::Header(_))
        && options.cost.is_none()
        && options.count_if.is_none()
        && !options.report_only
}
