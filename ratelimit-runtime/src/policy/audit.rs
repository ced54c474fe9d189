//! Checks what handlers and `policies!` name against the policies that there are.

use super::{
    problem::Problem,
    registry::{Declaration, Scope, Use},
    settings::{ActiveLimit, Settings},
};
use crate::algorithm::Rule;

pub(super) fn audit(settings: &Settings, scope: &Scope, problems: &mut Vec<Problem>) {
    for declaration in scope.handlers() {
        audit_handler(settings, declaration, problems);
    }
    for list in scope.name_lists() {
        let missing = list.names.iter().filter(|name| !settings.policies.contains_key(**name));
        problems.extend(missing.map(|name| Problem::ListedButMissing {
            name: (*name).into(),
            file: list.file,
            line: list.line,
            nearest: settings.nearest(name),
        }));
    }
}

fn audit_handler(settings: &Settings, declaration: &Declaration, problems: &mut Vec<Problem>) {
    let handler = declaration.handler;
    let mut queueing = Vec::new();
    for (position, &Use { policy: name, cost }) in declaration.uses.iter().enumerate() {
        if declaration.uses[..position].iter().any(|earlier| earlier.policy == name) {
            let conflict = format!("names the policy {name:?} twice");
            problems.push(Problem::Conflict { handler, conflict });
            continue;
        }
        let Some(policy) = settings.policies.get(name) else {
            problems.push(Problem::UnknownPolicy {
                name: name.into(),
                handler: Some(handler),
                nearest: settings.nearest(name),
            });
            continue;
        };
        let timed = policy.limits.iter().map(|limit| limit.terms.rule).filter(Rule::is_timed);
        if let Some(limit) = timed.map(|rule| rule.capacity).min().filter(|limit| cost > *limit) {
            problems.push(Problem::CostTooHigh { handler, policy: name.into(), cost, limit });
        }
        if policy.limits.iter().any(ActiveLimit::queues) {
            queueing.push(name);
        }
    }
    if queueing.len() > 1 {
        let conflict = format!("has a queue in each of the policies {queueing:?}, and may have only one");
        problems.push(Problem::Conflict { handler, conflict });
    }
}
