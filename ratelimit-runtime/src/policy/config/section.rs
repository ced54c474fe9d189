//! A policy's section in a config, and which limit below each of its entries changes.

use std::{fmt, sync::Arc};

use serde::{
    Deserialize, Deserializer,
    de::{
        MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};

use super::entry::LimitTable;
use crate::{
    error::Problem,
    policy::{Part, Policy},
};

#[derive(Clone, Debug)]
pub(super) enum PolicySection {
    Table(Box<LimitTable>),
    /// For combined limits.
    List(Vec<LimitTable>),
}

impl PolicySection {
    /// A lone table of options changes every limit. Those under `named` come last.
    pub fn lay_over(self, name: &str, below: Option<Policy>, problems: &mut Vec<Problem>) -> Policy {
        let (mut parts, mut faults) = (below.map(|policy| policy.parts).unwrap_or_default(), Vec::new());
        match self {
            Self::Table(mut table) => {
                let named = table.take_named();
                let times = match (table.describes_a_limit(), named.is_empty()) {
                    (true, _) => 1,
                    (false, true) => parts.len().max(1),
                    (false, false) => parts.len(),
                };
                parts = change(parts, vec![*table; times], false, &mut faults);
                parts = change(parts, named, true, &mut faults);
            }
            Self::List(entries) if entries.is_empty() => faults.push("its list of limits is empty".into()),
            Self::List(entries) => parts = change(parts, entries, false, &mut faults),
        }
        problems.extend(faults.into_iter().map(|fault| Problem::policy(name, fault)));
        Policy { parts }
    }
}

/// An entry changes the limit that has its name. The others change the remaining limits in order,
/// unless they go `by_name_only`, or would rename one. Any left over add limits.
fn change(
    parts: Vec<Part>,
    entries: Vec<LimitTable>,
    by_name_only: bool,
    faults: &mut Vec<String>,
) -> Vec<Part> {
    let names: Vec<_> = parts.iter().map(|part| part.options.name.clone()).collect();
    let place_of = |entry: &LimitTable| {
        let name = entry.name.as_deref()?;
        let find = |is_it: fn(&str, &str) -> bool| {
            names.iter().position(|own| own.as_deref().is_some_and(|own| is_it(own, name)))
        };
        find(|own, name| own == name).or_else(|| find(is_same_name))
    };
    let by_name: Vec<_> = entries.iter().map(place_of).collect();
    let mut remaining =
        (0..names.len()).filter(|place| !by_name_only && !by_name.contains(&Some(*place))).peekable();
    let mut parts: Vec<_> = parts.into_iter().map(Some).collect();
    for (mut entry, own) in entries.into_iter().zip(&by_name) {
        entry.name.take_if(|_| own.is_some());
        let place =
            own.or_else(|| remaining.next_if(|place| entry.name.is_none() || names[*place].is_none()));
        let unknown = entry.name.clone().filter(|_| place.is_none());
        let place = place.unwrap_or_else(|| {
            parts.push(None);
            parts.len() - 1
        });
        match (entry.lay_over(parts[place].take()), unknown) {
            (Ok(None), Some(name)) => faults.push(unknown_name(&name, &names)),
            (Ok(part), _) => parts[place] = part,
            (Err(fault), Some(name)) => {
                faults.push(format!("{}, and as a new limit {fault}", unknown_name(&name, &names)));
            }
            (Err(fault), None) => faults.push(fault),
        }
    }
    parts.into_iter().flatten().collect()
}

/// An environment variable's name has lost its case, and has `_` for any punctuation.
fn is_same_name(one: &str, other: &str) -> bool {
    let fold = |byte: u8| if byte.is_ascii_alphanumeric() { byte.to_ascii_lowercase() } else { b'_' };
    one.bytes().map(fold).eq(other.bytes().map(fold))
}

fn unknown_name(name: &str, names: &[Option<Arc<str>>]) -> String {
    format!("{name:?} is not among its limits' names {:?}", names.iter().flatten().collect::<Vec<_>>())
}

// By hand, since an untagged enum would hide which key was wrong, and on which line.
impl<'de> Deserialize<'de> for PolicySection {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany;

        impl<'de> Visitor<'de> for OneOrMany {
            type Value = PolicySection;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table that describes a limit, or a list of them")
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<PolicySection, A::Error> {
                Deserialize::deserialize(MapAccessDeserializer::new(table)).map(PolicySection::Table)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<PolicySection, A::Error> {
                Deserialize::deserialize(SeqAccessDeserializer::new(list)).map(PolicySection::List)
            }
        }

        deserializer.deserialize_any(OneOrMany)
    }
}
