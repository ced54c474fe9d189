//! Mistakes in the set-up that show only with a request: what is logged, and what the request gets.

use std::fmt;

use axum::{extract::MatchedPath, http::request::Parts};

use super::{
    checkpoint::{Checkpoint, Stop, Target},
    compiled::{CompiledLimit, CompiledPolicy},
    subject::Subject,
};
use crate::{
    observe::{Event, Outcome, complain},
    policy::{Computed, Key, Options, Source},
    rejection::Rejection,
    store::Reason,
};

impl Checkpoint<'_> {
    /// For a subject that has neither a limit's key nor an address.
    #[cold]
    pub(super) fn lacks_key(&self, limit: &CompiledLimit, subject: &Subject<'_>) -> Result<(), Stop> {
        let fault = match subject.request() {
            None => format!(
                "the handle was not given all of the key `{}`. Add an address as `(key, address)`",
                limit.key
            ),
            Some(_) if subject.text.is_none() && limit.key.needs_manual() => {
                "nothing supplies its `Key::manual()`: add `key = …` to the handler's attribute".into()
            }
            Some(_) => self.no_address(),
        };
        self.cannot_apply(limit.policy, &limit.options, &fault)
    }

    pub(super) fn no_address(&self) -> String {
        format!("it needs the client's address, and the request has none. {}", self.config.resolver.advice())
    }

    #[cold]
    pub(super) fn note_fallback(&self, limit: &CompiledLimit, request: &Parts) {
        let CompiledPolicy { name, fallback_warning, .. } = &self.config.policies[limit.policy];
        self.config.tell(Event::KeyFallback { policy: name });
        if fallback_warning.is_to_come()
            && let Some(advice) = advice_on_lacking(&limit.key, &self.target, request)
        {
            fallback_warning.warn(format_args!(
                "a request lacked the key of the policy {name:?}, and was counted under its address. {advice}"
            ));
        }
    }

    /// A report-only limit lets every request through, even so.
    #[cold]
    pub(super) fn cannot_apply(
        &self,
        policy: usize,
        options: &Options,
        fault: &dyn fmt::Display,
    ) -> Result<(), Stop> {
        let policy = &self.config.policies[policy];
        if options.report_only {
            complain_of(policy, fault);
            return Ok(());
        }
        Err(self.misconfigured(policy, fault))
    }

    #[cold]
    pub(super) fn misconfigured(&self, policy: &CompiledPolicy, fault: &dyn fmt::Display) -> Stop {
        self.config.tell(Event::Request {
            policy: &policy.name,
            outcome: Outcome::Refused(Reason::Misconfigured),
            key: None,
        });
        Stop::Rejected(Box::new(rejection_for(policy, fault)))
    }
}

/// Only a handler can name an unknown policy, and only if `build` was told not to check it.
#[cold]
pub(super) fn unknown(target: &Target, name: &str) -> Stop {
    if let Target::Handler(declaration) = target {
        let (handler, fix) = (declaration.handler, format!("Declare the policy with `.policy({name:?}, …)`"));
        let fault = "which its limiter does not have, so it answers 500";
        complain(&declaration.complaints, format_args!("{handler} uses the policy {name:?}, {fault}. {fix}"));
    }
    Stop::Rejected(Box::new(Rejection::without_limit(name, Reason::Misconfigured)))
}

/// What to mend, if it may be the set-up's fault that a request lacked `key`.
fn advice_on_lacking(key: &Key, target: &Target, request: &Parts) -> Option<String> {
    let route = || request.extensions.get::<MatchedPath>();
    let is_not_in_route = |source: &Source| match source {
        Source::PathParam(name) => {
            route().is_some_and(|route| !route.as_str().split(['{', '}', '*']).any(|piece| piece == &**name))
        }
        _ => false,
    };
    if key.find(is_not_in_route).is_some() {
        return Some("Check the path parameter's name against the route".into());
    }
    if let Target::Handler(declaration) = target {
        let (name, handler) =
            (key.closures().into_iter().find_map(Computed::wanted)?.name, declaration.handler);
        return Some(format!(
            "Unless the caller was anonymous, have middleware insert a `{name}`, or {handler} take one as an argument"
        ));
    }
    let advice = "If middleware supplies the key, add it after the limiter's layer, so that it runs first. If an \
                  extractor does, name the policy in the handler's attribute";
    key.may_come_later().then(|| advice.into())
}

/// Logs the fault, which the client is not told.
pub(super) fn rejection_for(policy: &CompiledPolicy, fault: &dyn fmt::Display) -> Rejection {
    complain_of(policy, fault);
    Rejection::without_limit(&policy.name, Reason::Misconfigured)
}

fn complain_of(policy: &CompiledPolicy, fault: &dyn fmt::Display) {
    complain(&policy.complaints, format_args!("the policy {:?} cannot be applied: {fault}", policy.name));
}
