//! Checks what handlers and `policies!` name against the policies that there are.

use super::{
    compiled::Compiled,
    registry::{Declaration, Use},
};
use crate::{algorithm::Rule, error::Problem};

pub(super) fn audit(config: &Compiled, problems: &mut Vec<Problem>) {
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

fn audit_handler(config: &Compiled, declaration: &Declaration, problems: &mut Vec<Problem>) {
    let handler = declaration.handler;
    let mut queueing = Vec::new();
    for (position, &Use { policy: name, cost }) in declaration.uses.iter().enumerate() {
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
        let limits = &config.limits[policy.limits.clone()];
        let timed = limits.iter().map(|limit| limit.terms.rule).filter(Rule::is_timed);
        if let Some(limit) = timed.map(|rule| rule.capacity).min().filter(|limit| cost > *limit) {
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
