//! Checks what handlers, groups, handles and `policies!` name against the policies that there are.

use super::{
    compiled::{Compiled, CompiledPolicy},
    registry::{Declaration, Use},
};
use crate::{algorithm::Rule, error::Problem, policy::GLOBAL};

/// What names a policy after `build`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holder {
    Group,
    Handle,
}

pub(super) fn audit(config: &Compiled, problems: &mut Vec<Problem>) {
    if config.global.is_some_and(|global| needs_manual(config, &config.policies[global])) {
        problems.push(Problem::policy(GLOBAL, "nothing can supply its `Key::manual()`"));
    }
    let scope = &config.setup.scope;
    for declaration in scope.handlers() {
        audit_handler(config, declaration, problems);
    }
    for list in scope.name_lists() {
        let missing = list.names.iter().filter(|name| config.policy(name).is_none());
        problems.extend(missing.map(|name| Problem::ListedButMissing {
            name: (*name).into(),
            file: list.file,
            line: list.line,
            nearest: config.nearest(name),
        }));
    }
}

pub(super) fn audit_holder(config: &Compiled, name: &str, holder: Holder) -> Option<Problem> {
    let global = config.global.filter(|_| name == GLOBAL && holder == Holder::Handle);
    let Some(policy) = global.map(|index| &config.policies[index]).or_else(|| config.policy(name)) else {
        return Some(Problem::UnknownPolicy {
            name: name.into(),
            handler: None,
            nearest: config.nearest(name),
        });
    };
    let fault = match holder {
        Holder::Group if needs_manual(config, policy) => {
            "a group cannot supply its `Key::manual()`; name it in an attribute with `key = …`"
        }
        Holder::Handle if policy.plans.iter().any(|plan| plan.plan.wants.is_none()) => {
            "a plan that reads the request cannot be used by hand; use `Policy::plan_for`"
        }
        _ => return None,
    };
    Some(Problem::policy(name, fault))
}

fn needs_manual(config: &Compiled, policy: &CompiledPolicy) -> bool {
    config.limits[policy.limits.clone()].iter().any(|limit| limit.key.needs_manual())
}

/// A plan may choose a manual key, and a policy that a config has lifted may have had one.
fn may_take_manual(config: &Compiled, policy: &CompiledPolicy) -> bool {
    let limits = &config.limits[policy.limits.clone()];
    !policy.plans.is_empty() || limits.is_empty() || limits.iter().any(|limit| limit.key.takes_manual())
}

fn audit_handler(config: &Compiled, declaration: &Declaration, problems: &mut Vec<Problem>) {
    let handler = declaration.handler;
    let mut queueing = Vec::new();
    for (position, &Use { policy: name, cost, attribute, has_key, .. }) in declaration.uses.iter().enumerate()
    {
        if declaration.uses[..position].iter().any(|earlier| earlier.policy == name) {
            let conflict = format!("names the policy {name:?} twice");
            problems.push(Problem::Conflict { handler, conflict });
            continue;
        }
        let Some(policy) = config.policy(name) else {
            problems.push(Problem::UnknownPolicy {
                name: name.into(),
                handler: Some(handler),
                nearest: config.nearest(name),
            });
            continue;
        };
        let mut fellows = declaration.uses.iter().filter(|other| other.attribute == attribute);
        if has_key && !fellows.any(|it| config.policy(it.policy).is_none_or(|it| may_take_manual(config, it)))
        {
            let conflict =
                format!("gives a `key`, but the policy {name:?} has no `Key::manual()` for it to fill");
            problems.push(Problem::Conflict { handler, conflict });
        } else if !has_key && needs_manual(config, policy) {
            let conflict = format!("must give `key = …`, since the policy {name:?} has a `Key::manual()`");
            problems.push(Problem::Conflict { handler, conflict });
        }
        let limits = &config.limits[policy.limits.clone()];
        let timed = limits.iter().map(|limit| limit.terms.rule).filter(Rule::is_timed);
        if let Some(limit) =
            timed.map(|rule| rule.capacity).filter(|it| *it > 0).min().filter(|limit| cost > *limit)
        {
            problems.push(Problem::CostTooHigh { handler, policy: name.into(), cost, limit });
        }
        if limits.iter().any(|limit| limit.terms.has_queue()) {
            queueing.push(name);
        }
    }
    if queueing.len() > 1 {
        let conflict = format!("has a queue in each of the policies {queueing:?}, and may have only one");
        problems.push(Problem::Conflict { handler, conflict });
    }
}
