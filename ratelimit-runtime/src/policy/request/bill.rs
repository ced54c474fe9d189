//! What one request owes each of its limits.

use std::fmt;

use axum::extract::MatchedPath;
use smallvec::SmallVec;

use super::order::{Purpose, Target};
use crate::{
    algorithm::Algorithm,
    policy::{
        definition::{Body, Options, Part, Policy},
        key::{Key, Source},
        limit::Terms,
        log::complain,
        observer::{Event, Outcome},
        partition::Subject,
        rejection::Rejection,
        settings::{ActiveLimit, ActivePlan, ActivePolicy, Counters, MAX_LIMITS, Settings, Slot},
    },
    store::{Ask, Claim, Reason},
};

pub(super) struct Bill<'a> {
    settings: &'a Settings,
    purpose: Purpose,
    pub claims: SmallVec<[Claim<'a>; 2]>,
    /// The claims of report-only limits.
    pub trials: Vec<Claim<'a>>,
    /// Indexed by a claim's id.
    pub items: SmallVec<[Item<'a>; 2]>,
}

pub(super) struct Item<'a> {
    pub policy: &'a ActivePolicy,
    pub options: &'a Options,
    /// The limit's key, if the request lacked it.
    lacked: Option<&'a Key>,
}

/// One limit as it applies to one request.
#[derive(Clone, Copy)]
struct Line<'a, 't> {
    policy: &'a ActivePolicy,
    terms: &'t Terms,
    key: &'a Key,
    options: &'a Options,
    counters: &'a Counters,
    cost: u64,
}

impl<'a> Bill<'a> {
    #[inline]
    pub fn new(settings: &'a Settings, purpose: Purpose) -> Self {
        Self { settings, purpose, claims: SmallVec::new(), trials: Vec::new(), items: SmallVec::new() }
    }

    /// Adds the target's limits, and those that its plans chose.
    #[inline]
    pub fn add_limits(
        &mut self,
        target: &Target,
        choices: &'a [Policy],
        subject: &mut Subject<'_>,
    ) -> Result<(), Rejection> {
        let mut choices = choices.iter();
        target.policies(self.settings).try_for_each(|policy| {
            let (policy, cost) = policy.map_err(|name| target.unknown(name))?;
            for ActiveLimit { terms, key, options, counters } in &policy.limits {
                self.add(Line { policy, terms, key, options, counters, cost }, subject)?;
            }
            if !policy.plans.is_empty() && matches!(self.purpose, Purpose::ByHand { .. }) {
                return Err(misconfigured(
                    self.settings,
                    policy,
                    format_args!("a plan cannot be used by hand"),
                ));
            }
            for (plan, chosen) in policy.plans.iter().zip(&mut choices) {
                self.add_chosen(policy, plan, chosen, cost, subject)?;
            }
            Ok(())
        })
    }

    #[inline(never)]
    fn add_chosen(
        &mut self,
        policy: &'a ActivePolicy,
        plan: &'a ActivePlan,
        chosen: &'a Policy,
        cost: u64,
        subject: &mut Subject<'_>,
    ) -> Result<(), Rejection> {
        let settings = self.settings;
        let fault = |fault: &dyn fmt::Display| {
            misconfigured(settings, policy, format_args!("its plan chose wrongly: {fault}"))
        };
        if chosen.parts.len() > MAX_LIMITS {
            return Err(fault(&format_args!("over {MAX_LIMITS} limits")));
        }
        let mut earlier = SmallVec::<[_; MAX_LIMITS]>::new();
        for Part { body, options } in &chosen.parts {
            let Body::Limit(limit, key) = body else {
                return Err(fault(&"another plan"));
            };
            let terms = &limit.terms().map_err(|errors| fault(&errors[0]))?;
            key.fault().map_or(Ok(()), |error| Err(fault(&error)))?;
            let timed = limit.algorithm != Algorithm::Concurrency;
            let counters = &plan.counters[Slot::of(timed, key, earlier.iter().copied()).index()];
            earlier.push((timed, key));
            counters.real.cap(terms.max_keys);
            self.add(Line { policy, terms, key, options, counters, cost }, subject)?;
        }
        Ok(())
    }

    #[inline]
    fn add(&mut self, line: Line<'a, '_>, subject: &mut Subject<'_>) -> Result<(), Rejection> {
        let Line { policy, terms, key, options, counters, cost } = line;
        if matches!(self.purpose, Purpose::Foresee) && key.may_come_later() {
            return Ok(());
        }
        let partitioner = &self.settings.partitioner;
        let located = partitioner.locate(key, subject);
        let mut claim = Claim {
            counter: &counters.real,
            key: 0.into(),
            ask: Ask {
                rule: terms.rule,
                permits: 1,
                // A refund needs the quota too.
                report: self.settings.quota_headers.is_some()
                    || options.count_if.is_some()
                    || !matches!(self.purpose, Purpose::Enforce),
            },
            queue: terms.queue.filter(|_| !options.report_only),
            shared: !options.local,
            common: matches!(key.source, Source::Everyone),
            id: self.items.len(),
        };
        match (self.purpose, located) {
            (Purpose::Prepay { .. }, _) if options.report_only => return Ok(()),
            (Purpose::Prepay { salt }, _) => {
                claim.key = partitioner.salted(located.map(|located| located.partition), salt);
                (claim.counter, claim.queue, claim.shared) = (&counters.twin, None, false);
            }
            (_, Some(located)) => {
                claim.key = located.partition;
                if terms.rule.is_timed() {
                    claim.ask.permits = self.weigh(cost, options, subject);
                }
            }
            (Purpose::Foresee, None) => return Ok(()),
            (purpose, None) => {
                let fault =
                    if matches!(purpose, Purpose::ByHand { .. }) { NO_MANUAL_ADDRESS } else { NO_ADDRESS };
                if !options.report_only {
                    return Err(misconfigured(self.settings, policy, format_args!("{fault}")));
                }
                complain_of(policy, format_args!("{fault}"));
                return Ok(());
            }
        }
        if options.report_only {
            self.trials.push(claim);
        } else {
            self.claims.push(claim);
        }
        let lacked = located.is_some_and(|located| located.fell_back).then_some(key);
        self.items.push(Item { policy, options, lacked });
        Ok(())
    }

    #[inline]
    fn weigh(&self, declared: u64, options: &Options, subject: &Subject<'_>) -> u64 {
        match (self.purpose, &options.cost, subject.request.as_deref()) {
            (Purpose::ByHand { cost }, ..) => cost,
            (Purpose::Enforce, Some(computed), Some(request)) => {
                computed(request).saturating_mul(declared).max(declared)
            }
            _ => declared,
        }
        .max(1)
    }

    /// Reports the limits whose key the request lacked.
    #[inline]
    pub fn note_fallbacks(&self, target: &Target, subject: &Subject<'_>) {
        if !matches!(self.purpose, Purpose::Enforce) {
            return;
        }
        for Item { policy, lacked, .. } in &self.items {
            let Some(key) = lacked else { continue };
            self.settings.watch.tell(Event::KeyFallback { policy: &policy.name });
            if policy.fallback_warning.is_to_come()
                && let Some(advice) = advice_on_lacking(key, target, subject)
            {
                policy.fallback_warning.warn(format_args!(
                    "a request lacked the key of the policy {:?}, and was counted under its address. {advice}",
                    policy.name
                ));
            }
        }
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

#[cold]
fn complain_of(policy: &ActivePolicy, fault: fmt::Arguments<'_>) {
    complain(&policy.complaints, format_args!("the policy {:?} cannot be applied: {fault}", policy.name));
}

#[cold]
fn misconfigured(settings: &Settings, policy: &ActivePolicy, fault: fmt::Arguments<'_>) -> Rejection {
    complain_of(policy, fault);
    let outcome = Outcome::Refused(Reason::Misconfigured);
    settings.watch.tell(Event::Request { policy: &policy.name, outcome });
    Rejection::without_limit(&policy.name, Reason::Misconfigured)
}
