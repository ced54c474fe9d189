//! Draws up a request's claims at a checkpoint: for each limit a key and a cost.

use std::{mem, sync::Arc};

use axum::http::request::Parts;
use smallvec::SmallVec;

use super::{
    booking::Booking,
    checkpoint::{Checkpoint, Stop},
    claim::{Claim, Claims, Measure, Origin},
    compiled::{CompiledLimit, CompiledPlan},
    mistakes::unknown,
    plan::Chosen,
    registry::Use,
    subject::{Answer, Need, Stage, Subject},
};
use crate::policy::{Chooser, Policy};

/// Claims in the making.
pub(super) struct Draft<'a, 's> {
    pub at: &'a Checkpoint<'a>,
    pub subject: &'a mut Subject<'s>,
    pub claims: &'a mut Claims,
}

impl Checkpoint<'_> {
    /// The claims that can be known before the request gets here. Middleware has yet to run, so no
    /// closure of the user's may be called.
    pub(super) fn foresee(&self, request: &mut Parts) -> Booking {
        let mut claims = Claims::new();
        for (policy, named) in self.policies().flatten().filter(|_| !self.exempts_client()) {
            for index in policy.limits(self.lifted.is_some()) {
                let CompiledLimit { key, options, .. } = &self.config.limits[index];
                let is_known = !(key.may_come_later() || named.has_key && key.takes_manual())
                    || self.lifted.is_some() && self.client.is_some();
                let located = (is_known && options.apply_to(request))
                    .then(|| self.locate(key, &mut Subject::new(request, Stage::Only)));
                let measure = |(key, _)| Measure { key, permits: named.cost, is_metered: false };
                claims.extend(located.flatten().map(|it| Claim::new(Origin::Declared(index), measure(it))));
            }
        }
        self.config.apply_overrides(&mut claims);
        Booking::new(self.config.clone(), claims)
    }
}

impl Draft<'_, '_> {
    /// Adds a claim on each limit of the subject's stage, other than those of asynchronous plans.
    #[inline(always)]
    pub fn draw(&mut self) -> Result<(), Stop> {
        let (at, mut outcome) = (self.at, Ok(()));
        for policy in at.policies() {
            let (policy, named) = policy.map_err(|name| unknown(&at.target, name))?;
            self.subject.turn_to(named);
            for index in policy.limits(at.lifted.is_some()) {
                let limit = &at.config.limits[index];
                if self.has_turn(limit, named)
                    && let Some(measure) = self.measure(limit, named)?
                {
                    self.claims.push(Claim::new(Origin::Declared(index), measure));
                }
            }
            for plan in policy.plans.iter().filter(|_| at.lifted.is_none()) {
                match &plan.plan.chooser {
                    _ if !self.is_due(plan) => {}
                    Chooser::Plain(choose) => {
                        self.add_answer(plan, choose(self.subject.inputs()), named)?;
                    }
                    Chooser::Async(_) => outcome = Err(Stop::Plans),
                }
            }
        }
        if let Stage::AfterExtractors { postponed, .. } | Stage::TurnedAway(postponed) =
            &mut self.subject.stage
        {
            for Answer { plan: (policy, place), chosen, named } in mem::take(&mut postponed.answers) {
                self.subject.turn_to(named);
                self.add_chosen(&at.config.policies[policy].plans[place], chosen, named, false)?;
            }
        }
        outcome
    }

    /// Adds the claims that [`draw`](Self::draw) left out.
    pub async fn await_plans(&mut self) -> Result<(), Stop> {
        for (policy, named) in self.at.policies().flatten().collect::<Vec<_>>() {
            self.subject.turn_to(named);
            for plan in &policy.plans {
                if let (Chooser::Async(choose), true) = (&plan.plan.chooser, self.is_due(plan)) {
                    let answer = choose(self.subject.inputs());
                    let chosen = if let Some(answer) = answer { Some(answer.await) } else { None };
                    self.add_answer(plan, chosen, named)?;
                }
            }
        }
        Ok(())
    }

    fn is_due(&mut self, CompiledPlan { plan, options, .. }: &CompiledPlan) -> bool {
        self.subject.request().is_none_or(|request| options.apply_to(request))
            && self.subject.is_due(|takes, inserted| match plan.wants {
                Some(wanted) if wanted.is_argument(takes, inserted) => Need::Argument,
                _ => Need::Nothing,
            })
    }

    /// With nothing `chosen`, the subject lacks what the plan chooses by.
    #[inline(never)]
    fn add_answer(
        &mut self,
        plan: &CompiledPlan,
        chosen: Option<Policy>,
        named: &'static Use,
    ) -> Result<(), Stop> {
        let Subject { request, text, stage, .. } = &mut *self.subject;
        // By hand, only a bare address is anonymous. Anything else was meant to be the caller.
        let is_anonymous = request.is_some() || matches!((text, &stage), (None, Stage::ByHand(None)));
        let anonymous = || plan.options.anonymous.as_deref().filter(|_| is_anonymous).cloned();
        let Some(chosen) = chosen.or_else(anonymous) else {
            let name = plan.plan.wants.map_or("request", |wanted| wanted.name);
            let fix = match request {
                Some(_) => "have middleware insert one or the handler take one, or add `.anonymous(…)`",
                None => "give the handle `ManualKey::of(&value)`",
            };
            let fault = format_args!("its plan needs a `{name}`: {fix}");
            return self.at.cannot_apply(plan.policy, &plan.options, &fault);
        };
        if let (Stage::BeforeExtractors(postponed), Some(request)) = (&mut *stage, request)
            && (named.has_key
                || named.has_cost
                || chosen.limits().any(|(_, key)| key.reads_argument(postponed.takes, &request.extensions)))
        {
            postponed.answers.push(Answer { plan: (plan.policy, plan.place), chosen: chosen.clone(), named });
        }
        let is_last_turn = matches!(stage, Stage::AfterExtractors { .. });
        self.add_chosen(plan, chosen, named, is_last_turn)
    }

    /// Adds the limits whose turn it is, or `all` of them.
    fn add_chosen(
        &mut self,
        plan: &CompiledPlan,
        chosen: Policy,
        named: &Use,
        all: bool,
    ) -> Result<(), Stop> {
        let (at, config) = (self.at, &*self.at.config);
        let mut limits = Chosen::new();
        if let Err(fault) = plan.compile(chosen, self.subject.inputs(), &mut limits) {
            return at.cannot_apply(
                plan.policy,
                &plan.options,
                &format_args!("its plan chose wrongly: {fault}"),
            );
        }
        let mut claims = SmallVec::<[_; 2]>::new();
        for limit in &limits {
            claims.push(if all || self.has_turn(limit, named) { self.measure(limit, named)? } else { None });
        }
        plan.assign_counters(config, &mut limits, |index| claims[index].map(|it| it.key));
        for (limit, claim) in limits.drain(..).zip(&claims) {
            self.claims.extend(claim.map(|measure| Claim::new(Origin::Chosen(Arc::new(limit)), measure)));
        }
        Ok(())
    }

    /// The key and the permits, unless the limit is for other methods, or is report-only and cannot be applied.
    #[inline(always)]
    fn measure(&mut self, limit: &CompiledLimit, named: &Use) -> Result<Option<Measure>, Stop> {
        if self.subject.request().is_some_and(|request| !limit.options.apply_to(request)) {
            return Ok(None);
        }
        let Some((key, fell_back)) = self.at.locate(&limit.key, self.subject) else {
            return self.at.lacks_key(limit, self.subject).map(|()| None);
        };
        if let Some(request) = self.subject.request().filter(|_| fell_back) {
            self.at.note_fallback(limit, request);
        }
        if !limit.terms.rule.is_timed() {
            return Ok(Some(Measure { key, permits: 1, is_metered: false }));
        }
        let own = limit.options.cost.as_ref().zip(self.subject.request()).map_or(1, |(cost, it)| cost(it));
        let permits = [own, named.cost, self.subject.weight]
            .into_iter()
            .fold(1, |all, it| it.max(1).saturating_mul(all));
        let is_metered = named.is_metered || limit.options.cost.is_some() || self.subject.request.is_none();
        Ok(Some(Measure { key, permits, is_metered }))
    }

    #[inline(always)]
    fn has_turn(&mut self, limit @ CompiledLimit { key, terms, .. }: &CompiledLimit, named: &Use) -> bool {
        self.subject.is_due(|takes, inserted| match named.has_cost && terms.rule.is_timed() {
            _ if named.has_key && key.takes_manual() || key.reads_argument(takes, inserted) => Need::Argument,
            true if limit.counts_turned_away() => Need::Cost,
            true => Need::Argument,
            false => Need::Nothing,
        })
    }
}
