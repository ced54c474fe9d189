//! A policy's section in a config.

use std::{fmt, sync::Arc, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{
        MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};

use super::values::{Status, Text};
use crate::{
    algorithm::Algorithm,
    error::Problem,
    policy::{Key, Limit, Options, Part, PartKind, Policy},
    store::QueueOrder,
};

#[derive(Clone, Debug)]
pub(super) enum PolicySection {
    Table(Box<LimitTable>),
    /// For combined limits.
    List(Vec<LimitTable>),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table that describes a limit")]
pub(super) struct LimitTable {
    name: Option<String>,
    algorithm: Option<Algorithm>,
    limit: Option<u64>,
    window: Option<Text<Duration>>,
    per: Option<Text<Key>>,
    burst: Option<u64>,
    segments: Option<u64>,
    queue: Option<u64>,
    queue_order: Option<QueueOrder>,
    max_wait: Option<Text<Duration>>,
    max_keys: Option<u64>,
    count_statuses: Option<Vec<Status>>,
    report_only: Option<bool>,
    local: Option<bool>,
    unlimited: bool,
}

impl PolicySection {
    /// The first entry changes the first limit in code, and so on. Any beyond those add limits.
    /// A lone table of options changes every limit.
    pub fn lay_over(self, name: &str, code: Option<Policy>, problems: &mut Vec<Problem>) -> Policy {
        let mut in_code = code.map(|policy| policy.parts).unwrap_or_default().into_iter();
        let entries = match self {
            Self::Table(entry) if entry.describes_a_limit() => vec![*entry],
            Self::Table(options) => vec![*options; in_code.len().max(1)],
            Self::List(entries) => entries,
        };
        if entries.is_empty() {
            problems.push(Problem::policy(name, "its list of limits is empty"));
        }
        let mut parts = Vec::new();
        for entry in entries {
            let code = in_code.next();
            match entry.lay_over(code) {
                Ok(part) => parts.extend(part),
                Err(fault) => problems.push(Problem::policy(name, fault)),
            }
        }
        parts.extend(in_code);
        Policy { parts }
    }
}

impl LimitTable {
    fn lay_over(mut self, code: Option<Part>) -> Result<Option<Part>, String> {
        if self.unlimited {
            let contradicted = self.describes_a_limit();
            return if contradicted {
                Err("`unlimited` cannot be combined with a limit".into())
            } else {
                Ok(None)
            };
        }
        let (kind, options) = code.map(|part| (part.kind, part.options)).unzip();
        let options = self.options(options.unwrap_or_default())?;
        let kind = match kind {
            Some(plan @ PartKind::Plan(_)) if !self.describes_a_limit() => plan,
            Some(PartKind::Limit(limit, key)) => self.limit(Some(limit), Some(key))?,
            Some(PartKind::Plan(_)) | None => self.limit(None, None)?,
        };
        Ok(Some(Part { kind, options }))
    }

    fn describes_a_limit(&self) -> bool {
        let counts = [self.limit, self.burst, self.segments, self.queue, self.max_keys];
        counts.iter().any(Option::is_some)
            || [&self.window, &self.max_wait].iter().any(|time| time.is_some())
            || self.algorithm.is_some()
            || self.queue_order.is_some()
            || self.per.is_some()
            || self.name.is_some()
    }

    fn options(&mut self, mut options: Options) -> Result<Options, String> {
        if let Some(statuses) = self.count_statuses.take() {
            if statuses.is_empty() {
                return Err("`count_statuses` is empty, so nothing would be counted".into());
            }
            let counts = move |response: &axum::response::Response| {
                statuses.iter().any(|status| status.0 == response.status())
            };
            options.count_if = Some(Arc::new(counts));
        }
        options.name = self.name.as_deref().map(Arc::from).or(options.name);
        options.report_only = self.report_only.unwrap_or(options.report_only);
        options.local = self.local.unwrap_or(options.local);
        Ok(options)
    }

    fn limit(self, code: Option<Limit>, key: Option<Key>) -> Result<PartKind, String> {
        let algorithm = self.algorithm.or(code.map(|limit| limit.algorithm));
        let count = self.limit.or(code.map(|limit| limit.count));
        let window = match (self.window, algorithm) {
            (Some(Text(window)), _) => Some(window),
            (None, Some(Algorithm::Concurrency)) => Some(Duration::ZERO),
            (None, _) => code.map(|limit| limit.window).filter(|window| !window.is_zero()),
        };
        let key = self.per.map(|per| per.0).or(key);
        let given = [
            ("`algorithm`", algorithm.is_some()),
            ("`limit`", count.is_some()),
            ("`window`", window.is_some()),
            ("`per`", key.is_some()),
        ];
        let (Some(algorithm), Some(count), Some(window), Some(key)) = (algorithm, count, window, key) else {
            let missing: Vec<_> = given.iter().filter(|(_, given)| !given).map(|(name, _)| *name).collect();
            return Err(format!("the config lacks {}, and no limit in code supplies it", missing.join(", ")));
        };
        let code = code.unwrap_or(Limit::new(algorithm, count, window));
        let same_algorithm = |_: &u64| code.algorithm == algorithm;
        let limit = Limit {
            algorithm,
            count,
            window,
            burst: self.burst.or(code.burst.filter(same_algorithm)),
            segments: self.segments.or(code.segments.filter(same_algorithm)),
            queue: self.queue.unwrap_or(code.queue),
            queue_order: self.queue_order.unwrap_or(code.queue_order),
            max_wait: self.max_wait.map(|wait| wait.0).or(code.max_wait),
            max_keys: self.max_keys.unwrap_or(code.max_keys),
            name: code.name,
        };
        Ok(PartKind::Limit(limit, key))
    }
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
