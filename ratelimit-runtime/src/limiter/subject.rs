//! What is asking for permits, and how much is known of it so far.

use std::any::Any;

use axum::http::{Extensions, request::Parts};

use super::registry::Use;
use crate::policy::{Inputs, Policy, Takes, Values};

pub(crate) struct Subject<'a> {
    /// Unless it is by hand.
    pub request: Option<&'a mut Parts>,
    /// For the policy in hand: what fills a manual key, and what multiplies the cost.
    pub text: Option<&'a str>,
    pub weight: u64,
    pub stage: Stage<'a>,
}

pub(crate) enum Stage<'a> {
    /// There is nothing more to know.
    Only,
    ByHand(Option<&'a (dyn Any + Send + Sync)>),
    BeforeExtractors(&'a mut Postponed),
    TurnedAway(&'a mut Postponed),
    /// An argument need not be `Sync`, so they are lent mutably.
    AfterExtractors {
        postponed: &'a mut Postponed,
        arguments: &'a mut dyn Values,
        supplied: &'a [Supplied],
    },
}

/// What a limit lacks until the extractors have run.
#[derive(PartialEq)]
pub(super) enum Need {
    Nothing,
    /// It has its key, and counts 1 for a request that an extractor turns away.
    Cost,
    Argument,
}

/// The limits that wait for a handler's arguments.
pub(crate) struct Postponed {
    pub(super) takes: Takes,
    pub is_any: bool,
    /// What plans chose meanwhile, if it has limits that wait, so that none is asked twice.
    pub(super) answers: Vec<Answer>,
}

pub(super) struct Answer {
    /// The index of the plan's policy, and its place there.
    pub plan: (usize, usize),
    pub chosen: Policy,
    pub named: &'static Use,
}

/// What one attribute works out from a handler's arguments.
#[derive(Debug)]
pub struct Supplied {
    /// Its `key`.
    pub key: Option<String>,
    /// Its `cost`, or 1.
    pub cost: u64,
}

impl Postponed {
    pub fn new(takes: Takes) -> Self {
        Self { takes, is_any: false, answers: Vec::new() }
    }
}

impl<'a> Subject<'a> {
    #[inline]
    pub fn new(request: &'a mut Parts, stage: Stage<'a>) -> Self {
        Self { request: Some(request), text: None, weight: 1, stage }
    }

    #[inline]
    pub(super) fn request(&self) -> Option<&Parts> {
        self.request.as_deref()
    }

    pub(super) fn inputs(&self) -> Inputs<'_> {
        let values: Option<&dyn Values> = match &self.stage {
            Stage::ByHand(Some(value)) => Some(value),
            Stage::AfterExtractors { arguments, .. } => Some(&**arguments),
            _ => None,
        };
        Inputs { request: self.request(), values }
    }

    /// Takes up what the attribute that names a policy supplies.
    #[inline]
    pub(super) fn turn_to(&mut self, named: &Use) {
        if let Stage::AfterExtractors { supplied, .. } = self.stage {
            let supplied = supplied.get(named.attribute);
            self.text = supplied.and_then(|it| it.key.as_deref());
            self.weight = supplied.map_or(1, |it| it.cost);
        }
    }

    /// Whether a limit or a plan, which may `need` an argument, belongs to this stage.
    #[inline]
    pub(super) fn is_due(&mut self, need: impl FnOnce(Takes, &Extensions) -> Need) -> bool {
        let Some(Parts { extensions, .. }) = self.request.as_deref() else { return true };
        match &mut self.stage {
            Stage::BeforeExtractors(postponed) => {
                let is_due = need(postponed.takes, extensions) == Need::Nothing;
                postponed.is_any |= !is_due;
                is_due
            }
            Stage::TurnedAway(postponed) => need(postponed.takes, extensions) == Need::Cost,
            Stage::AfterExtractors { postponed, .. } => need(postponed.takes, extensions) != Need::Nothing,
            Stage::Only | Stage::ByHand(_) => true,
        }
    }
}
