//! Which limits a request meets at one place on its way, and what it claims from each.

use std::{borrow::Cow, fmt, ops::Range, sync::Arc};

use axum::{extract::MatchedPath, http::request::Parts};
use smallvec::SmallVec;

use super::{
    claim::{Claim, Claims, Origin},
    compiled::{CompiledLimit, CompiledPlan, CompiledPolicy, CounterRank, MAX_LIMITS},
    partition::{Located, Subject},
    registry::Declaration,
    reservation::Reservation,
    snapshot::Snapshot,
};
use crate::{
    observe::{Event, Outcome, complain},
    policy::{GLOBAL, Key, Part, PartKind, Planner, Policy, Source},
    rejection::Rejection,
    store::{Reason, Refusal},
};

/// The layer, a group, a handler or a handle, under one config.
pub(crate) struct Checkpoint<'a> {
    pub config: Snapshot,
    pub target: Cow<'a, Target>,
    /// Set where a nearer declaration lifts the target, so that its shadow limits apply instead.
    /// They are counted apart for each value.
    pub lifted: Option<[u64; 2]>,
}

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Global,
    Named(Arc<str>),
    Handler(&'static Declaration),
}

/// Why a request was not admitted at once.
pub(crate) enum Stop {
    /// Some plans are asynchronous.
    Plans,
    /// The first claim that is not taken must wait.
    Wait,
    /// By the claim with this index.
    Refused(usize, Refusal),
    Misconfigured(Box<Rejection>),
}

impl Checkpoint<'_> {
    pub fn detached(&self) -> Checkpoint<'static> {
        let target = Cow::Owned(Target::clone(&self.target));
        Checkpoint { config: self.config.clone(), target, lifted: self.lifted }
    }

    /// Whether the response, or its end, has any bearing on what was taken.
    #[inline]
    pub fn awaits_response(&self, claims: &[Claim]) -> bool {
        claims.iter().any(|claim| claim.is_leased() || claim.limit(&self.config).options.count_if.is_some())
    }

    /// Each policy with the request's cost to it, or the name that this config lacks.
    #[inline]
    pub(super) fn policies(&self) -> impl Iterator<Item = Result<(&CompiledPolicy, u64), &str>> {
        let count = match &*self.target {
            Target::Global => usize::from(self.config.has_global()),
            Target::Named(_) => 1,
            Target::Handler(declaration) => declaration.uses.len(),
        };
        (0..count).map(|index| self.policy(index))
    }

    #[inline(always)]
    fn policy(&self, index: usize) -> Result<(&CompiledPolicy, u64), &str> {
        let (name, cost) = match &*self.target {
            Target::Global => return Ok((&self.config.policies[self.config.global.ok_or(GLOBAL)?], 1)),
            Target::Named(name) => (&**name, 1),
            Target::Handler(declaration) => (declaration.uses[index].policy, declaration.uses[index].cost),
        };
        Ok((self.config.policy(name).ok_or(name)?, cost))
    }

    #[inline]
    pub(super) fn exempts(&self, subject: &Subject<'_>) -> bool {
        !self.config.enabled || subject.client.is_some_and(|client| self.config.allow.contains(client))
    }

    #[inline]
    fn declared_limits(&self, policy: &CompiledPolicy) -> Range<usize> {
        if self.lifted.is_some() { policy.shadows.clone() } else { policy.limits.clone() }
    }

    /// Adds a claim on each limit, other than those of asynchronous plans.
    #[inline(always)]
    pub(super) fn claim(&self, subject: &mut Subject<'_>, claims: &mut Claims) -> Result<(), Stop> {
        let mut outcome = Ok(());
        for policy in self.policies() {
            let (policy, cost) = policy.map_err(|name| self.unknown(name))?;
            for index in self.declared_limits(policy) {
                self.add(Origin::Declared(index), cost, subject, claims)?;
            }
            for plan in policy.plans.iter().filter(|_| self.lifted.is_none()) {
                match (&plan.planner, subject.request.as_deref()) {
                    (Planner::Plain(choose), Some(request)) => {
                        self.add_chosen(plan, choose(request), cost, subject, claims)?;
                    }
                    (Planner::Async(_), Some(_)) => outcome = Err(Stop::Plans),
                    (_, None) => return Err(self.misconfigured(policy, &"a plan cannot be used by hand")),
                }
            }
        }
        outcome
    }

    /// Adds the claims that [`claim`](Self::claim) left out.
    pub(super) async fn await_plans(
        &self,
        subject: &mut Subject<'_>,
        claims: &mut Claims,
    ) -> Result<(), Stop> {
        let policies: SmallVec<[_; 2]> = self.policies().flatten().collect();
        for (policy, cost) in policies {
            for plan in &policy.plans {
                if let (Planner::Async(choose), Some(request)) = (&plan.planner, subject.request.as_deref()) {
                    self.add_chosen(plan, choose(request).await, cost, subject, claims)?;
                }
            }
        }
        Ok(())
    }

    /// The claims that can be known before the request gets here. Middleware has yet to run, so no
    /// closure of the user's may be called.
    pub(super) fn foresee(&self, request: &mut Parts) -> Reservation {
        let client = self.config.resolver.client(&request.headers, &request.extensions);
        let (subject, mut claims) = (&mut Subject::new(request, client), Claims::new());
        for (policy, cost) in self.policies().flatten() {
            for index in self.declared_limits(policy) {
                let limit = &self.config.limits[index];
                if !(self.exempts(subject) || limit.key.may_come_later())
                    && let Some(located) = self.locate(limit, subject)
                {
                    let origin = Origin::Declared(index);
                    claims.push(Claim { origin, key: located.partition, permits: cost, grant: None });
                }
            }
        }
        Reservation::new(self.config.clone(), claims)
    }

    #[inline(never)]
    fn add_chosen(
        &self,
        plan: &CompiledPlan,
        chosen: Policy,
        cost: u64,
        subject: &mut Subject<'_>,
        claims: &mut Claims,
    ) -> Result<(), Stop> {
        let fault = |fault: &dyn fmt::Display| {
            self.misconfigured(
                &self.config.policies[plan.policy],
                &format_args!("its plan chose wrongly: {fault}"),
            )
        };
        if chosen.parts.len() > MAX_LIMITS {
            return Err(fault(&format_args!("over {MAX_LIMITS} limits")));
        }
        let first = claims.len();
        for Part { kind, mut options } in chosen.parts {
            let PartKind::Limit(limit, key) = kind else { return Err(fault(&"another plan")) };
            let terms = limit.terms().map_err(|errors| fault(&errors[0]))?;
            key.fault().map_or(Ok(()), |error| Err(fault(&error)))?;
            options.inherit(&plan.options);
            let rank =
                CounterRank::of(&terms, &key, claims[first..].iter().map(|claim| claim.limit(&self.config)));
            let limit = CompiledLimit::new(plan.policy, plan.counters[rank.index()], terms, key, options);
            self.config.counters[limit.counter].settings.cap(terms.max_keys);
            self.add(Origin::Chosen(Arc::new(limit)), cost, subject, claims)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn locate(&self, limit: &CompiledLimit, subject: &mut Subject<'_>) -> Option<Located> {
        let partitioner = &self.config.partitioner;
        match self.lifted {
            Some(salt) => {
                Some(Located { partition: partitioner.of_client(subject.client, salt), fell_back: false })
            }
            None => partitioner.locate(&limit.key, subject),
        }
    }

    #[inline(always)]
    fn add(
        &self,
        origin: Origin,
        cost: u64,
        subject: &mut Subject<'_>,
        claims: &mut Claims,
    ) -> Result<(), Stop> {
        let limit = origin.limit(&self.config);
        let Some(Located { partition: key, fell_back }) = self.locate(limit, subject) else {
            return self.lacks_address(limit, subject);
        };
        if fell_back && subject.request.is_some() {
            self.note_fallback(limit, subject);
        }
        let permits = match (&limit.options.cost, subject.request.as_deref()) {
            _ if !limit.terms.rule.is_timed() => 1,
            (Some(computed), Some(request)) => computed(request).max(1).saturating_mul(cost),
            _ => subject.cost.saturating_mul(cost),
        };
        claims.push(Claim { origin, key, permits: permits.max(1), grant: None });
        Ok(())
    }

    #[cold]
    fn note_fallback(&self, limit: &CompiledLimit, subject: &Subject<'_>) {
        let policy = &self.config.policies[limit.policy];
        self.config.setup.watch.tell(Event::KeyFallback { policy: &policy.name });
        if policy.fallback_warning.is_to_come()
            && let Some(advice) = advice_on_lacking(&limit.key, &self.target, subject)
        {
            policy.fallback_warning.warn(format_args!(
                "a request lacked the key of the policy {:?}, and was counted under its address. {advice}",
                policy.name
            ));
        }
    }

    #[cold]
    fn lacks_address(&self, limit: &CompiledLimit, subject: &Subject<'_>) -> Result<(), Stop> {
        let policy = &self.config.policies[limit.policy];
        let fault = if subject.request.is_some() { NO_ADDRESS } else { NO_MANUAL_ADDRESS };
        if limit.options.report_only {
            complain_of(policy, &fault);
            return Ok(());
        }
        Err(self.misconfigured(policy, &fault))
    }

    #[cold]
    pub(super) fn misconfigured(&self, policy: &CompiledPolicy, fault: &dyn fmt::Display) -> Stop {
        complain_of(policy, fault);
        let outcome = Outcome::Refused(Reason::Misconfigured);
        self.config.setup.watch.tell(Event::Request { policy: &policy.name, outcome });
        Stop::Misconfigured(Box::new(Rejection::without_limit(&policy.name, Reason::Misconfigured)))
    }

    /// Only a handler can name an unknown policy, and only if `build` was told not to check it.
    #[cold]
    fn unknown(&self, name: &str) -> Stop {
        if let Target::Handler(Declaration { handler, complaints, .. }) = &*self.target {
            complain(
                complaints,
                format_args!(
                    "{handler} uses the policy {name:?}, which its limiter does not have, so it answers 500. \
                     Declare the policy with `.policy({name:?}, …)`"
                ),
            );
        }
        Stop::Misconfigured(Box::new(Rejection::without_limit(name, Reason::Misconfigured)))
    }
}

/// What to mend, if it may be the set-up's fault that a request lacked `key`.
fn advice_on_lacking(key: &Key, target: &Target, subject: &Subject<'_>) -> Option<&'static str> {
    let route = || subject.request.as_deref()?.extensions.get::<MatchedPath>();
    let is_not_in_route = |source: &Source| match source {
        Source::PathParam(name) => {
            route().is_some_and(|route| !route.as_str().split(['{', '}', '*']).any(|piece| piece == &**name))
        }
        _ => false,
    };
    if key.find(is_not_in_route).is_some() {
        return Some("Check the path parameter's name against the route");
    }
    // A handler's policy runs after all middleware, but a layer may sit too far out.
    (key.may_come_later() && !matches!(target, Target::Handler(_)))
        .then_some("If middleware supplies the key, add it after the limiter's layer, so that it runs first")
}

const NO_MANUAL_ADDRESS: &str = "its key has an address in it: give the handle `(text, address)`";
const NO_ADDRESS: &str = "it needs the client's address, and the request has none. Serve the app with \
    `.into_make_service_with_connect_info::<SocketAddr>()`; in a test, add `MockConnectInfo` after the \
    limiter's layer; on a Unix socket, set a `proxy`";

fn complain_of(policy: &CompiledPolicy, fault: &dyn fmt::Display) {
    complain(&policy.complaints, format_args!("the policy {:?} cannot be applied: {fault}", policy.name));
}
