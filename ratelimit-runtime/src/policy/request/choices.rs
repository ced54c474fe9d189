//! What a request's plans choose.

use axum::http::request::Parts;
use smallvec::SmallVec;

use super::order::Target;
use crate::policy::{
    definition::{Body, Part, Planner, Policy},
    settings::{ActivePlan, Settings},
};

/// One policy for each of a target's plans that has been asked, in the plans' order.
#[derive(Default)]
pub(crate) struct Choices(pub(super) SmallVec<[Policy; 1]>);

impl Choices {
    /// Asks the plans, and says whether all is chosen and can be decided without a future.
    #[inline]
    pub(super) fn make_now(&mut self, settings: &Settings, target: &Target, request: &Parts) -> bool {
        let is_immediate = |Part { body, options }: &Part| {
            !options.report_only && matches!(body, Body::Limit(limit, _) if limit.queue == 0)
        };
        plans(settings, target).all(|plan| match &plan.planner {
            Planner::Plain(choose) => self.keep(plan, choose(request)).iter().all(is_immediate),
            Planner::Async(_) => false,
        })
    }

    /// Asks the plans that [`make_now`](Self::make_now) did not get to.
    pub(super) async fn make(&mut self, settings: &Settings, target: &Target, request: &Parts) {
        for plan in plans(settings, target).skip(self.0.len()) {
            let chosen = match &plan.planner {
                Planner::Plain(choose) => choose(request),
                Planner::Async(choose) => choose(request).await,
            };
            self.keep(plan, chosen);
        }
    }

    fn keep(&mut self, plan: &ActivePlan, mut chosen: Policy) -> &[Part] {
        chosen.parts.iter_mut().for_each(|part| part.options.inherit(&plan.options));
        self.0.push(chosen);
        self.0.last().map_or(&[], |chosen| &chosen.parts)
    }
}

fn plans<'a>(settings: &'a Settings, target: &'a Target) -> impl Iterator<Item = &'a ActivePlan> {
    target.policies(settings).flatten().flat_map(|(policy, _)| &policy.plans)
}
