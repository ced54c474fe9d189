//! Draws up a request's claims at a checkpoint: for each limit a key and a cost.

use std::{fmt, sync::Arc};

use axum::{extract::MatchedPath, http::request::Parts};
use smallvec::SmallVec;

use super::{
    checkpoint::{Checkpoint, Stop, Target},
    claim::{Claim, Claims, Origin},
    compiled::{CompiledLimit, CompiledPlan, CompiledPolicy},
    partition::Subject,
    plan::Chosen,
    reservation::Reservation,
};
use crate::{
    observe::{Event, Outcome, complain},
    policy::{Key, Options, Planner, Policy, Source},
    rejection::Rejection,
    store::{Partition, Reason},
};

/// Claims in the making.
pub(super) struct Draft<'a, 's> {
    pub at: &'a Checkpoint<'a>,
    pub subject: &'a mut Subject<'s>,
    pub claims: &'a mut Claims,
}

impl Checkpoint<'_> {
    /// The claims that can be known before the request gets here. Middleware has yet to run, so no
    /// closure of the user's may be called.
    pub(super) fn foresee(&self, request: &mut Parts) -> Reservation {
        let mut claims = Claims::new();
        for (policy, permits) in self.policies().flatten().filter(|_| !self.exempts_client()) {
            for index in policy.limits(self.lifted.is_some()) {
                let key = &self.config.limits[index].key;
                let located = (!key.may_come_later() || self.lifted.is_some() && self.client.is_some())
                    .then(|| self.locate(key, &mut Subject::Request(request)));
                let origin = Origin::Declared(index);
                claims.extend(located.flatten().map(|(key, _)| Claim { origin, key, permits, grant: None }));
            }
        }
        Reservation::new(self.config.clone(), claims)
    }

    /// A report-only limit lets every request through, even so.
    #[cold]
    fn cannot_apply(&self, policy: usize, options: &Options, fault: &dyn fmt::Display) -> Result<(), Stop> {
        let policy = &self.config.policies[policy];
        if options.report_only {
            complain_of(policy, fault);
            return Ok(());
        }
        Err(self.misconfigured(policy, fault))
    }

    #[cold]
    pub(super) fn misconfigured(&self, policy: &CompiledPolicy, fault: &dyn fmt::Display) -> Stop {
        complain_of(policy, fault);
        self.config
            .tell(Event::Request { policy: &policy.name, outcome: Outcome::Refused(Reason::Misconfigured) });
        Stop::Misconfigured(Box::new(Rejection::without_limit(&policy.name, Reason::Misconfigured)))
    }
}

impl Draft<'_, '_> {
    /// Adds a claim on each limit, other than those of asynchronous plans.
    #[inline(always)]
    pub fn draw(&mut self) -> Result<(), Stop> {
        let (at, mut outcome) = (self.at, Ok(()));
        for policy in at.policies() {
            let (policy, cost) = policy.map_err(|name| unknown(&at.target, name))?;
            for index in policy.limits(at.lifted.is_some()) {
                if let Some((key, permits)) = self.measure(&at.config.limits[index], cost)? {
                    self.claims.push(Claim { origin: Origin::Declared(index), key, permits, grant: None });
                }
            }
            for plan in policy.plans.iter().filter(|_| at.lifted.is_none()) {
                match (&plan.planner, self.subject.request()) {
                    (Planner::Plain(choose), Some(request)) => {
                        self.add_chosen(plan, choose(request), cost)?;
                    }
                    (Planner::Async(_), Some(_)) => outcome = Err(Stop::Plans),
                    (_, None) => return Err(at.misconfigured(policy, &"a plan cannot be used by hand")),
                }
            }
        }
        outcome
    }

    /// Adds the claims that [`draw`](Self::draw) left out.
    pub async fn await_plans(&mut self) -> Result<(), Stop> {
        for (policy, cost) in self.at.policies().flatten().collect::<Vec<_>>() {
            for plan in &policy.plans {
                if let (Planner::Async(choose), Some(request)) = (&plan.planner, self.subject.request()) {
                    let chosen = choose(request).await;
                    self.add_chosen(plan, chosen, cost)?;
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn add_chosen(&mut self, plan: &CompiledPlan, chosen: Policy, cost: u64) -> Result<(), Stop> {
        let (at, config) = (self.at, &*self.at.config);
        let mut limits = Chosen::new();
        if let Err(fault) = plan.compile(chosen, self.subject.request(), &mut limits) {
            return at.cannot_apply(
                plan.policy,
                &plan.options,
                &format_args!("its plan chose wrongly: {fault}"),
            );
        }
        let mut claims = SmallVec::<[_; 2]>::new();
        for limit in &limits {
            claims.push(self.measure(limit, cost)?);
        }
        plan.assign_counters(config, &mut limits, |index| claims[index].map(|(key, _)| key));
        for (limit, claim) in limits.drain(..).zip(&claims) {
            if let Some((key, permits)) = *claim {
                self.claims.push(Claim {
                    origin: Origin::Chosen(Arc::new(limit)),
                    key,
                    permits,
                    grant: None,
                });
            }
        }
        Ok(())
    }

    /// The key and the permits, unless a report-only limit cannot be applied.
    #[inline(always)]
    fn measure(&mut self, limit: &CompiledLimit, cost: u64) -> Result<Option<(Partition, u64)>, Stop> {
        let Some((key, fell_back)) = self.at.locate(&limit.key, self.subject) else {
            let fault = if self.subject.request().is_some() { NO_ADDRESS } else { NO_MANUAL_ADDRESS };
            return self.at.cannot_apply(limit.policy, &limit.options, &fault).map(|()| None);
        };
        if let Some(request) = self.subject.request().filter(|_| fell_back) {
            self.note_fallback(limit, request);
        }
        let weight = match (&*self.subject, &limit.options.cost) {
            (Subject::Request(request), Some(cost)) if limit.terms.rule.is_timed() => cost(request),
            (Subject::Request(_), _) => 1,
            (Subject::ByHand { cost, .. }, _) => *cost,
        };
        let permits = if limit.terms.rule.is_timed() { weight.max(1).saturating_mul(cost.max(1)) } else { 1 };
        Ok(Some((key, permits)))
    }

    #[cold]
    fn note_fallback(&self, limit: &CompiledLimit, request: &Parts) {
        let CompiledPolicy { name, fallback_warning, .. } = &self.at.config.policies[limit.policy];
        self.at.config.tell(Event::KeyFallback { policy: name });
        if fallback_warning.is_to_come()
            && let Some(advice) = advice_on_lacking(&limit.key, &self.at.target, request)
        {
            fallback_warning.warn(format_args!(
                "a request lacked the key of the policy {name:?}, and was counted under its address. {advice}"
            ));
        }
    }
}

/// Only a handler can name an unknown policy, and only if `build` was told not to check it.
#[cold]
fn unknown(target: &Target, name: &str) -> Stop {
    if let Target::Handler(declaration) = target {
        let (handler, fix) = (declaration.handler, format!("Declare the policy with `.policy({name:?}, …)`"));
        let fault = "which its limiter does not have, so it answers 500";
        complain(&declaration.complaints, format_args!("{handler} uses the policy {name:?}, {fault}. {fix}"));
    }
    Stop::Misconfigured(Box::new(Rejection::without_limit(name, Reason::Misconfigured)))
}

/// What to mend, if it may be the set-up's fault that a request lacked `key`.
fn advice_on_lacking(key: &Key, target: &Target, request: &Parts) -> Option<&'static str> {
    let route = || request.extensions.get::<MatchedPath>();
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
