use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use ahash::HashMap;

use super::{
    audit::{Holder, audit, audit_holder},
    compile::compile,
    compiled::{Compiled, CompiledPlan, Setup},
    counters::Families,
    listing::{PolicyInfo, PolicyTable},
    misspelling::misspellings,
    overrides,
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

type NamesHeld = BTreeSet<(Arc<str>, Holder)>;

struct Core {
    current: Current,
    /// What was declared in code, which every config is laid over.
    spec: Spec,
    /// The names that groups and handles hold. Locking it also keeps reloads apart.
    names_held: Mutex<NamesHeld>,
}

impl RateLimiter {
    pub(super) fn new(
        spec: Spec,
        setup: Setup,
        config: Config,
        saved: &Families,
        mut problems: Vec<Problem>,
    ) -> Result<Self, BuildError> {
        let compiled = prepare(&spec, Arc::new(setup), config, saved, &BTreeSet::new(), &mut problems);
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
        let compiled = prepare(
            &self.0.spec,
            previous.setup.clone(),
            config,
            &previous.families,
            &names_held,
            &mut problems,
        );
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

    /// Checks that a policy exists and suits its holder, and keeps any reload from changing that.
    pub(crate) fn hold_name(&self, name: &str, holder: Holder) -> Result<Arc<str>, BuildError> {
        let mut names_held = self.names_held();
        BuildError::unless_empty(audit_holder(&self.config(), name, holder).into_iter().collect())?;
        let name = Arc::<str>::from(name);
        names_held.insert((name.clone(), holder));
        Ok(name)
    }

    #[cfg(feature = "utoipa")]
    pub(crate) fn has_groups(&self) -> bool {
        self.names_held().iter().any(|(_, holder)| *holder == Holder::Group)
    }

    fn names_held(&self) -> MutexGuard<'_, NamesHeld> {
        self.0.names_held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn prepare(
    spec: &Spec,
    setup: Arc<Setup>,
    config: Config,
    previous: &Families,
    names_held: &NamesHeld,
    problems: &mut Vec<Problem>,
) -> Arc<Compiled> {
    let mut whole = config.lay_over(spec.clone(), problems);
    let overrides = std::mem::take(&mut whole.overrides);
    let compiled = Arc::new(compile(setup, whole, previous, problems));
    // A key cannot be found under impossible settings.
    if problems.is_empty() {
        overrides::declare(&Snapshot::new(&compiled), overrides, problems);
    }
    audit(&compiled, problems);
    problems.extend(names_held.iter().filter_map(|(name, holder)| audit_holder(&compiled, name, *holder)));
    let elsewhere =
        spec.policies.keys().map(String::as_str).chain(names_held.iter().map(|(name, _)| &**name));
    problems.extend(misspellings(&compiled, elsewhere));
    problems.dedup();
    compiled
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
    #[cfg(feature = "file")]
    if let Some(file) = &compiled.setup.file {
        let limits = compiled.limits.iter().filter(|it| it.options.local).map(|it| it.counter);
        let plans = compiled.policies.iter().flat_map(|policy| &policy.plans).filter(|it| it.options.local);
        let slots = plans.flat_map(|it| (it.first_counter..).take(2 * super::compiled::MAX_LIMITS));
        let local: BTreeSet<_> =
            limits.chain(slots).map(|index| Arc::as_ptr(&compiled.counters[index])).collect();
        file.keep(
            compiled.families.timed().filter(|it| !local.contains(&Arc::as_ptr(&it.counter))).collect(),
        );
    }
    if !compiled.enabled {
        warn(format_args!("rate limiting is switched off: every request passes"));
    }
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter").field("policies", &self.policies().policies).finish()
    }
}
