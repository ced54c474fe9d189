use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use ahash::HashMap;

use super::{
    audit::audit,
    compile::compile,
    compiled::{Compiled, CompiledPlan, Setup},
    listing::{PolicyInfo, PolicyTable},
    snapshot::{Current, Snapshot},
};
use crate::{
    error::{BuildError, Problem},
    policy::{Config, GLOBAL, Spec},
    warning::warn,
};

/// A set of named policies and all their counters. Clones are cheap, and share everything.
///
/// Make one with [`builder`](Self::builder), and add its [`layer`](Self::layer) to the router.
#[derive(Clone)]
pub struct RateLimiter(Arc<Core>);

struct Core {
    current: Current,
    /// What was declared in code, which every config is laid over.
    spec: Spec,
    /// The names that groups and handles hold. Locking it also keeps reloads apart.
    names_held: Mutex<BTreeSet<Arc<str>>>,
}

impl RateLimiter {
    pub(super) fn new(
        spec: Spec,
        setup: Setup,
        configs: Vec<Config>,
        mut problems: Vec<Problem>,
    ) -> Result<Self, BuildError> {
        let compiled = prepare(&spec, Arc::new(setup), configs, None, &mut problems);
        BuildError::unless_empty(problems)?;
        activate(&compiled);
        Ok(Self(Arc::new(Core { current: Current::new(&compiled), spec, names_held: Mutex::default() })))
    }

    /// Puts `config` in place of all earlier ones while serving. Clients keep what they have used.
    ///
    /// A request meets the old config or the new, never a mixture. The call takes time in
    /// proportion to the keys in memory of the limits that change.
    ///
    /// # Errors
    /// If the config is invalid, or drops the global limit, the proxy or a name in use, as a file
    /// that is half saved would. Nothing changes then.
    pub fn reload(&self, config: Config) -> Result<(), BuildError> {
        let names_held = self.names_held();
        let previous = self.config();
        let mut problems = Vec::new();
        let compiled =
            prepare(&self.0.spec, previous.setup.clone(), vec![config], Some(&previous), &mut problems);
        problems.extend(names_held.iter().filter_map(|name| unknown(&compiled, name)));
        if previous.has_global() && !compiled.has_global() {
            let fault = "the new config drops it; to lift it on purpose, write `unlimited = true`";
            problems.push(Problem::policy(GLOBAL, fault));
        }
        if previous.resolver.forwarding.is_some() && compiled.resolver.forwarding.is_none() {
            let fault = "the new config drops it; to trust no proxy on purpose, write `trusted = []`";
            problems.push(Problem::setting("proxy", fault));
        }
        problems.extend(moved_plans(&previous, &compiled));
        BuildError::unless_empty(problems)?;
        relocate(&compiled);
        self.0.current.set(&compiled);
        activate(&compiled);
        Ok(())
    }

    /// The policies and the handlers that use each, as data that prints as a table.
    #[must_use]
    pub fn policies(&self) -> PolicyTable {
        let compiled = self.config();
        let mut exempt = Vec::new();
        let mut users = HashMap::<&str, Vec<_>>::default();
        for declaration in compiled.setup.scope.handlers() {
            if declaration.uses.is_empty() {
                exempt.push(declaration.handler);
            }
            for named in declaration.uses {
                users.entry(named.policy).or_default().push(declaration.handler);
            }
        }
        let policies = compiled.policies.iter().map(|policy| PolicyInfo {
            name: policy.name.to_string(),
            limits: policy.described.clone(),
            handlers: users.remove(&*policy.name).unwrap_or_default(),
        });
        let mut policies: Vec<_> = policies.collect();
        policies.sort_by_cached_key(|policy| (policy.name != GLOBAL, policy.name.clone()));
        PolicyTable { enabled: compiled.enabled, policies, exempt }
    }

    #[inline]
    pub(crate) fn config(&self) -> Snapshot {
        self.0.current.get()
    }

    /// Checks that a policy exists, and keeps any reload from dropping it.
    pub(crate) fn hold_name(&self, name: &str) -> Result<Arc<str>, BuildError> {
        let mut names_held = self.names_held();
        BuildError::unless_empty(unknown(&self.config(), name).into_iter().collect())?;
        let name = Arc::<str>::from(name);
        names_held.insert(name.clone());
        Ok(name)
    }

    fn names_held(&self) -> MutexGuard<'_, BTreeSet<Arc<str>>> {
        self.0.names_held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn prepare(
    spec: &Spec,
    setup: Arc<Setup>,
    configs: Vec<Config>,
    previous: Option<&Compiled>,
    problems: &mut Vec<Problem>,
) -> Arc<Compiled> {
    let spec = configs.into_iter().fold(spec.clone(), |below, config| config.lay_over(below, problems));
    let compiled = compile(setup, spec, previous, problems);
    audit(&compiled, problems);
    problems.dedup();
    Arc::new(compiled)
}

/// Takes usage along where a limit becomes local, or shared.
fn relocate(compiled: &Compiled) {
    let Some(remote) = &compiled.setup.remote else { return };
    for limit in compiled.limits.iter().filter(|limit| limit.terms.rule.is_timed()) {
        compiled.counters[limit.counter].relocate(&limit.terms.rule, remote, limit.shared.as_ref());
    }
}

/// A plan's limits are known only with a request, so their usage cannot be taken along.
fn moved_plans(previous: &Compiled, compiled: &Compiled) -> Vec<Problem> {
    let plans = previous.policies.iter().flat_map(|policy| &policy.plans);
    let was_local: HashMap<_, _> = plans.map(|plan| (&plan.owner, plan.options.local)).collect();
    let has_moved = |plan: &CompiledPlan| was_local.get(&plan.owner) == Some(&!plan.options.local);
    let moved = compiled.policies.iter().filter(|policy| policy.plans.iter().any(has_moved));
    let fault = "a reload cannot change `local` for a plan, since its clients' usage would be lost";
    moved
        .filter(|_| compiled.setup.remote.is_some())
        .map(|policy| Problem::policy(&policy.name, fault))
        .collect()
}

/// Makes the changes that must wait until the config is known to be valid.
fn activate(compiled: &Compiled) {
    compiled.families.hand_over();
    for limit in &compiled.limits {
        compiled.counters[limit.counter].declare(&limit.terms, limit.shared.clone());
    }
    if !compiled.enabled {
        warn(format_args!("rate limiting is switched off: every request passes"));
    }
}

fn unknown(compiled: &Compiled, name: &str) -> Option<Problem> {
    (compiled.policy(name).is_none()).then(|| Problem::UnknownPolicy {
        name: name.into(),
        handler: None,
        nearest: compiled.nearest(name),
    })
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter").field("policies", &self.policies().policies).finish()
    }
}
