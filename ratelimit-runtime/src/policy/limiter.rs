use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use ahash::HashMap;
use arc_swap::ArcSwap;

use super::{
    audit::audit,
    blueprint::Blueprint,
    compile::compile,
    config::Config,
    listing::{PolicyInfo, PolicyTable},
    problem::{BuildError, Problem},
    settings::{GLOBAL, Settings, Snapshot},
};
use crate::warning::warn;

/// A set of named policies and all their counters. Clones are cheap, and share everything.
///
/// Make one with [`builder`](Self::builder), and add its [`layer`](Self::layer) to the router.
#[derive(Clone)]
pub struct RateLimiter(Arc<Core>);

struct Core {
    settings: ArcSwap<Settings>,
    blueprint: Blueprint,
    /// The names that groups and handles hold. Locking it also keeps reloads apart.
    names_held: Mutex<BTreeSet<Arc<str>>>,
}

impl RateLimiter {
    pub(super) fn new(
        blueprint: Blueprint,
        configs: Vec<Config>,
        mut problems: Vec<Problem>,
    ) -> Result<Self, BuildError> {
        let settings = prepare(&blueprint, configs, None, &mut problems);
        BuildError::unless_empty(problems)?;
        activate(&settings);
        Ok(Self(Arc::new(Core {
            settings: ArcSwap::from_pointee(settings),
            blueprint,
            names_held: Mutex::default(),
        })))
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
        let previous = self.settings();
        let mut problems = Vec::new();
        let settings = Arc::new(prepare(&self.0.blueprint, vec![config], Some(&previous), &mut problems));
        problems.extend(names_held.iter().filter_map(|name| unknown(&settings, name)));
        if previous.has_global() && !settings.has_global() {
            let fault = "the new config drops it; to lift it on purpose, write `unlimited = true`";
            problems.push(Problem::policy(GLOBAL, fault));
        }
        if previous.forwarding.is_some() && settings.forwarding.is_none() {
            let fault = "the new config drops it; to trust no proxy on purpose, write `trusted = []`";
            problems.push(Problem::setting("proxy", fault));
        }
        BuildError::unless_empty(problems)?;
        self.0.settings.store(settings.clone());
        activate(&settings);
        Ok(())
    }

    /// The policies and the handlers that use each, as data that prints as a table.
    #[must_use]
    pub fn policies(&self) -> PolicyTable {
        let settings = self.settings();
        let mut exempt = Vec::new();
        let mut users = HashMap::<&str, Vec<_>>::default();
        for declaration in self.0.blueprint.scope.handlers() {
            if declaration.uses.is_empty() {
                exempt.push(declaration.handler);
            }
            for named in declaration.uses {
                users.entry(named.policy).or_default().push(declaration.handler);
            }
        }
        let policies = settings.all_policies().map(|policy| PolicyInfo {
            name: policy.name.to_string(),
            limits: policy.described.clone(),
            handlers: users.remove(&*policy.name).unwrap_or_default(),
        });
        let mut policies: Vec<_> = policies.collect();
        policies.sort_by_cached_key(|policy| (policy.name != GLOBAL, policy.name.clone()));
        PolicyTable { enabled: settings.enabled, policies, exempt }
    }

    #[inline]
    pub(crate) fn settings(&self) -> Snapshot {
        Snapshot(self.0.settings.load())
    }

    /// Checks that a policy exists, and keeps any reload from dropping it.
    pub(crate) fn hold_name(&self, name: &str) -> Result<Arc<str>, BuildError> {
        let mut names_held = self.names_held();
        BuildError::unless_empty(unknown(&self.settings(), name).into_iter().collect())?;
        let name = Arc::<str>::from(name);
        names_held.insert(name.clone());
        Ok(name)
    }

    fn names_held(&self) -> MutexGuard<'_, BTreeSet<Arc<str>>> {
        self.0.names_held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn prepare(
    blueprint: &Blueprint,
    configs: Vec<Config>,
    previous: Option<&Settings>,
    problems: &mut Vec<Problem>,
) -> Settings {
    let declared = configs
        .into_iter()
        .fold(blueprint.declared.clone(), |below, config| config.lay_over(below, problems));
    let settings = compile(blueprint, declared, previous, problems);
    audit(&settings, &blueprint.scope, problems);
    problems.dedup();
    settings
}

/// Makes the changes that must wait until the settings are known to be valid.
fn activate(settings: &Settings) {
    for limit in settings.all_policies().flat_map(|policy| &policy.limits) {
        for counter in [&limit.counters.real, &limit.counters.twin] {
            counter.cap(limit.terms.max_keys);
            counter.change_rule(&limit.terms.rule);
        }
    }
    if !settings.enabled {
        warn(format_args!("rate limiting is switched off: every request passes"));
    }
}

fn unknown(settings: &Settings, name: &str) -> Option<Problem> {
    (!settings.policies.contains_key(name)).then(|| Problem::UnknownPolicy {
        name: name.into(),
        handler: None,
        nearest: settings.nearest(name),
    })
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter").field("policies", &self.policies().policies).finish()
    }
}
