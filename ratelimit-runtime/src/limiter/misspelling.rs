//! Finds policies in a config that were meant to change another, and so change nothing.
//!
//! Groups and handles come after `build`, so a policy that nothing uses yet is no mistake in itself.

use std::collections::BTreeSet;

use super::compiled::Compiled;
use crate::{error::Problem, policy::GLOBAL, warning::warn};

/// Each is compared with every known name.
const MOST_COMPARED: usize = 100;

/// `elsewhere` has the names in code, and those that groups and handles hold.
pub(super) fn misspellings<'a>(config: &Compiled, elsewhere: impl Iterator<Item = &'a str>) -> Vec<Problem> {
    let scope = &config.setup.scope;
    let mut known: BTreeSet<&str> = elsewhere.chain([GLOBAL]).collect();
    known.extend(scope.handlers().flat_map(|handler| handler.uses).map(|named| named.policy));
    known.extend(scope.name_lists().flat_map(|list| list.names));
    let unused = config.policies.iter().map(|policy| &*policy.name).filter(|name| !known.contains(name));
    let mut problems = Vec::new();
    for name in unused.take(MOST_COMPARED) {
        let plain = letters_and_digits(name);
        let near =
            known.iter().map(|known| (strsim::osa_distance(&plain, &letters_and_digits(known)), known)).min();
        match near {
            Some((0, meant)) => {
                let fault = format!(
                    "only the config has this name, and it differs from {meant:?} just in case or punctuation"
                );
                problems.push(Problem::policy(name, fault));
            }
            Some((1, meant)) => warn(format_args!(
                "the config's policy {name:?} changes nothing, unless a group or a handle uses it. Was {meant:?} meant?"
            )),
            _ => {}
        }
    }
    problems
}

fn letters_and_digits(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|it| it.to_ascii_lowercase()).collect()
}
