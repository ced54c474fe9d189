//! What has been decided about one key. These types are stored, in postcard's encoding.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{algorithm::Micros, store::decision::Partition};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Whose {
    pub policy: String,
    pub key: Partition,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ruling {
    pub label: Label,
    pub bar: Bar,
    pub overrides: Vec<Numbers>,
}

/// What may be shown of a key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub kind: String,
    /// One line, and never a secret. A digest starts with `#`.
    pub text: String,
}

/// A ban or a block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Bar {
    pub until: Micros,
    pub is_ban: bool,
    pub offences: usize,
    pub last_offence: Micros,
    pub forgotten_at: Micros,
}

/// An override.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Numbers {
    /// The limit's name. Without one it is for the key's first limit, or for all if it has no count.
    pub limit: Option<String>,
    pub count: Option<u64>,
    pub burst: Option<u64>,
    pub until: Option<Micros>,
}

/// Making one twice is the same as making it once, so it can be made again on another process's ruling.
#[derive(Clone, Debug)]
pub(crate) enum Change {
    /// The key went over a limit that has these bans.
    Offend {
        at: Micros,
        bans: Arc<[Micros]>,
    },
    Block {
        until: Micros,
    },
    Pardon,
    Override(Numbers),
    ClearOverrides,
}

impl Numbers {
    pub fn holds_at(&self, now: Micros) -> bool {
        self.until.is_none_or(|until| now < until)
    }
}

impl Ruling {
    /// When it no longer matters.
    pub fn expiry(&self) -> Micros {
        let overrides = self.overrides.iter().map(|it| it.until.unwrap_or(Micros::MAX));
        overrides.fold(self.bar.until.max(self.bar.forgotten_at), Micros::max)
    }

    pub(super) fn apply(&mut self, change: &Change) {
        let bar = &mut self.bar;
        match change {
            Change::Offend { at, .. } if *at < bar.until => {}
            Change::Offend { at, bans } => {
                let earlier = if *at < bar.forgotten_at { bar.offences } else { 0 };
                let until = at + bans.get(earlier).or(bans.last()).unwrap_or(&0);
                let forgotten_at = until + bans.iter().max().unwrap_or(&0);
                *bar = Bar { until, is_ban: true, offences: earlier + 1, last_offence: *at, forgotten_at };
            }
            Change::Block { until } if *until > bar.until => (bar.until, bar.is_ban) = (*until, false),
            Change::Block { .. } => {}
            Change::Pardon => *bar = Bar::default(),
            Change::Override(numbers) => {
                self.overrides.retain(|earlier| earlier.limit != numbers.limit);
                self.overrides.push(numbers.clone());
            }
            Change::ClearOverrides => self.overrides.clear(),
        }
    }
}
