//! What the admin router may know of a limiter, and how it finds a key's [`Case`].

use std::{borrow::Cow, sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    case::Case,
    checkpoint::{Checkpoint, Target},
    claim::{Claim, Measure, Origin},
    compiled::CompiledLimit,
    label::TypedKey,
    rate_limiter::RateLimiter,
    snapshot::Snapshot,
};
use crate::{
    algorithm::Micros,
    observe::{Report, step_at},
    policy::{Key, Limit},
    store::{Label, Numbers, Partition, Ruling, Whose},
};

/// A limiter at one moment, with what the other replicas know.
pub(crate) struct Oversight {
    config: Snapshot,
    pub now: Micros,
    pub traffic: Report,
    pub last_step: u64,
    /// Those in force.
    pub rulings: Vec<(Whose, Ruling)>,
}

/// A key of a policy, as an operator names it.
pub(crate) enum Wanted<'a> {
    Typed { text: &'a str, kind: Option<&'a str> },
    Listed { key: Partition, kind: &'a str },
}

impl RateLimiter {
    pub(crate) fn start_tracking(&self) {
        self.config().setup.start_tracking();
    }

    pub(crate) async fn oversee(&self) -> Oversight {
        let config = self.config();
        config.share_rulings().await;
        let (now, own_time) = (config.setup.now(), config.setup.watch.clock.now());
        let traffic = config.traffic(own_time).await;
        let mut rulings = config.setup.rulings.list();
        rulings.retain_mut(|(_, ruling)| {
            ruling.overrides.retain(|numbers| numbers.holds_at(now));
            now < ruling.bar.until || !ruling.overrides.is_empty()
        });
        Oversight { config, now, traffic, last_step: step_at(own_time), rulings }
    }
}

impl Oversight {
    /// Its kind, and whether it works.
    pub fn store(&self) -> (&'static str, bool) {
        let setup = &self.config.setup;
        let kind = match (&setup.remote, setup.has_store) {
            (Some(_), _) => "redis",
            (None, true) => "file",
            (None, false) => "memory",
        };
        (kind, !setup.store_is_down.load(Relaxed))
    }

    /// The config's overrides that are in force, with their policies' names.
    pub fn declared_overrides(&self) -> impl Iterator<Item = (&str, Partition, &Label, &Numbers)> {
        self.config.overrides.get().into_iter().flatten().flat_map(move |((policy, key), (label, all))| {
            let in_force = all.iter().filter(|numbers| numbers.holds_at(self.now));
            in_force.map(move |numbers| (&*self.config.policies[*policy].name, *key, label, numbers))
        })
    }

    /// One for each key that can be meant. `None` if there is no such policy.
    pub fn cases(&self, policy: &str, wanted: &Wanted<'_>) -> Option<Vec<(Partition, Label, Case)>> {
        let (config, index) = (self.config.clone(), self.config.policy_index(policy)?);
        let mut keys = match *wanted {
            Wanted::Typed { text, kind } => {
                let mut kinds: Vec<_> = self.labels(policy).map(|(_, label)| label.kind.clone()).collect();
                kinds.extend(kind.map(String::from));
                kinds.sort();
                kinds.dedup();
                let at =
                    Checkpoint { config, client: None, target: Cow::Owned(Target::Global), lifted: None };
                let mut keys = at.typed_keys(index, text, &kinds);
                keys.retain(|it| kind.is_none_or(|kind| kind == it.label.kind));
                keys
            }
            Wanted::Listed { key, kind } => {
                vec![TypedKey { key, label: Label { kind: kind.into(), text: config.bare_label(key) } }]
            }
        };
        for TypedKey { key, label } in &mut keys {
            if let Some((_, known)) = self.labels(policy).find(|(own, _)| own == key) {
                label.text.clone_from(&known.text);
            }
        }
        Some(
            keys.into_iter()
                .filter_map(|it| Some((it.key, it.label.clone(), self.case(index, it)?)))
                .collect(),
        )
    }

    fn labels<'a>(&'a self, policy: &'a str) -> impl Iterator<Item = (Partition, &'a Label)> {
        let busy =
            self.traffic.get(policy).into_iter().flat_map(|it| &it.keys).map(|(key, it)| (*key, &it.0));
        let ruled = self.rulings.iter().filter(move |(whose, _)| whose.policy == policy);
        let declared = self.declared_overrides().filter(move |it| it.0 == policy);
        busy.chain(ruled.map(|(whose, it)| (whose.key, &it.label))).chain(declared.map(|it| (it.1, it.2)))
    }

    fn case(&self, policy: usize, typed: TypedKey) -> Option<Case> {
        let (config, measure) =
            (self.config.clone(), Measure { key: typed.key, permits: 1, is_metered: false });
        let claim = |limit: CompiledLimit| Claim::new(Origin::Chosen(limit.into()), measure);
        let limits = typed.limits(&config, policy);
        let (is_blind, claims) =
            (limits.is_none(), limits.into_iter().flatten().cloned().map(claim).collect());
        // A limit of 0 has no window, so it reaches whichever counters a plan chose for such keys.
        let terms = Limit::fixed_window(0, Duration::from_secs(1)).terms().ok()?;
        let planned = config.policies[policy].plans.iter().map(|plan| {
            let key = Key::standing_for(&typed.label.kind);
            let mut limits = [CompiledLimit::new(policy, [plan.part, 0], terms, key, plan.options.clone())];
            plan.assign_counters(&config, &mut limits, |_| None);
            let [limit] = limits;
            claim(limit)
        });
        let case = Case { planned: planned.collect(), config, claims, keys: vec![(policy, typed)], is_blind };
        (is_blind || !case.claims.is_empty()).then_some(case)
    }
}
