//! One limit's entry in a config.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use axum::http::{Method, StatusCode};
use serde::Deserialize;

use super::values::{Text, value};
use crate::{
    algorithm::{Algorithm, micros},
    policy::{Key, Limit, Methods, Options, Part, PartKind, calendar::Dates},
    store::QueueOrder,
};
#[cfg(feature = "calendar")]
use crate::{
    algorithm::{Period, zone::Zone},
    policy::calendar::Start,
};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table that describes a limit")]
pub(super) struct LimitTable {
    pub name: Option<String>,
    algorithm: Option<Text<Algorithm>>,
    limit: Option<Text<u64>>,
    window: Option<Text<Duration>>,
    #[cfg(feature = "calendar")]
    period: Option<Text<Period>>,
    #[cfg(feature = "calendar")]
    time_zone: Option<Text<&'static Zone>>,
    #[cfg(feature = "calendar")]
    starting_at: Option<Text<Start>>,
    per: Option<Text<Key>>,
    burst: Option<Text<u64>>,
    segments: Option<Text<u64>>,
    queue: Option<Text<u64>>,
    queue_order: Option<Text<QueueOrder>>,
    max_wait: Option<Text<Duration>>,
    max_keys: Option<Text<u64>>,
    methods: Option<Vec<Text<Method>>>,
    count_statuses: Option<Vec<Text<StatusCode>>>,
    ban: Option<Vec<Text<Duration>>>,
    readable: Option<Text<bool>>,
    report_only: Option<Text<bool>>,
    local: Option<Text<bool>>,
    unlimited: Option<Text<bool>>,
    /// Only in a policy's own table.
    named: BTreeMap<String, Self>,
}

impl LimitTable {
    pub fn take_named(&mut self) -> Vec<Self> {
        mem::take(&mut self.named)
            .into_iter()
            .map(|(name, entry)| Self { name: Some(name), ..entry })
            .collect()
    }

    pub fn lay_over(mut self, code: Option<Part>) -> Result<Option<Part>, String> {
        if !self.named.is_empty() {
            return Err("`named` belongs in the policy's own table, not in one limit's".into());
        }
        if value(self.unlimited) == Some(true) {
            return if (Self { name: None, ..self }).describes_a_limit() {
                Err("`unlimited` cannot be combined with a limit".into())
            } else {
                Ok(None)
            };
        }
        let (kind, options) = code.map(|part| (part.kind, part.options)).unzip();
        let mut options = self.options(options.unwrap_or_default())?;
        // A limit takes the place of a whole plan.
        options.anonymous.take_if(|_| self.describes_a_limit());
        let kind = match kind {
            Some(plan @ PartKind::Plan(_)) if !self.describes_a_limit() => plan,
            Some(PartKind::Limit(limit, key)) => self.limit(Some(limit), Some(key))?,
            Some(PartKind::Plan(_)) | None => self.limit(None, None)?,
        };
        Ok(Some(Part { kind, options }))
    }

    pub fn describes_a_limit(&self) -> bool {
        let counts = [self.limit, self.burst, self.segments, self.queue, self.max_keys];
        counts.iter().any(Option::is_some)
            || [&self.window, &self.max_wait].iter().any(|time| time.is_some())
            || self.algorithm.is_some()
            || self.queue_order.is_some()
            || self.per.is_some()
            || self.calendar() != (None, Dates::NONE)
            || self.name.is_some()
    }

    /// The length of any `period`, and where it begins.
    #[cfg(feature = "calendar")]
    fn calendar(&self) -> (Option<Duration>, Dates) {
        let dates = Dates { zone: value(self.time_zone).map(Ok), start: value(self.starting_at) };
        (value(self.period).map(Period::length), dates)
    }

    #[cfg(not(feature = "calendar"))]
    #[expect(clippy::unused_self, reason = "it has fields with the feature")]
    fn calendar(&self) -> (Option<Duration>, Dates) {
        (None, Dates::NONE)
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
        options.methods = self.methods.take().map(|it| Methods::new(Text::values(it))).or(options.methods);
        options.bans =
            self.ban.take().map(|times| times.iter().map(|it| micros(it.0)).collect()).or(options.bans);
        options.name = self.name.as_deref().map(Arc::from).or(options.name);
        options.report_only = value(self.report_only).unwrap_or(options.report_only);
        options.local = value(self.local).unwrap_or(options.local);
        Ok(options)
    }

    fn limit(self, code: Option<Limit>, key: Option<Key>) -> Result<PartKind, String> {
        let (period, dates) = self.calendar();
        let algorithm = value(self.algorithm)
            .or(period.map(|_| Algorithm::Calendar))
            .or(code.map(|limit| limit.algorithm));
        let count = value(self.limit).or(code.map(|limit| limit.count));
        let is_calendar = algorithm == Some(Algorithm::Calendar);
        if is_calendar && self.window.is_some() || !is_calendar && period.is_some() {
            return Err("a calendar quota has a `period`, and any other limit a `window`".into());
        }
        let window = match (value(self.window).or(period), algorithm) {
            (Some(window), _) => Some(window),
            (None, Some(Algorithm::Concurrency)) => Some(Duration::ZERO),
            (None, _) => code.map(|limit| limit.window).filter(|window| !window.is_zero()),
        };
        let key = value(self.per)
            .or(key)
            .map(|key| Key { is_readable: value(self.readable).unwrap_or(key.is_readable), ..key });
        let given = [
            ("`algorithm`", algorithm.is_some()),
            ("`limit`", count.is_some()),
            (if is_calendar { "`period`" } else { "`window`" }, window.is_some()),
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
            burst: value(self.burst).or(code.burst.filter(same_algorithm)),
            segments: value(self.segments).or(code.segments.filter(same_algorithm)),
            queue: value(self.queue).unwrap_or(code.queue),
            queue_order: value(self.queue_order).unwrap_or(code.queue_order),
            max_wait: value(self.max_wait).or(code.max_wait),
            max_keys: value(self.max_keys).unwrap_or(code.max_keys),
            name: code.name,
            dates: if is_calendar { dates.or(code.dates) } else { dates },
        };
        Ok(PartKind::Limit(limit, key))
    }
}
