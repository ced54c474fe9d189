use std::sync::Arc;

use smallvec::SmallVec;

use crate::algorithm::Rule;

/// The shared limits that a policy or a plan has on one kind of key: all time-based, or all on concurrency.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Lineup {
    /// The same in every process.
    pub name: Arc<str>,
    pub rules: SmallVec<[Rule; 2]>,
    /// Each rule's place as it was declared, where local limits count too.
    pub ranks: SmallVec<[u8; 8]>,
}

/// One limit of a lineup.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shared {
    pub lineup: Arc<Lineup>,
    pub index: usize,
}

impl Shared {
    pub fn rule(&self) -> &Rule {
        &self.lineup.rules[self.index]
    }
}
