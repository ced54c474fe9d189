//! Looks a key up, resets it, blocks it or overrides it. Keys come in bodies, since URLs get logged.

use std::time::{Duration, SystemTime};

use axum::{
    Extension, Json,
    extract::{State, rejection::JsonRejection},
    http::StatusCode,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    failure::Failure,
    guard::Operator,
    overview::{about, rulings},
};
use crate::{
    Override, RateLimiter,
    limiter::{Case, Oversight, Wanted},
    store::{Label, Partition},
};

type Body = Result<Json<Order>, JsonRejection>;
type Outcome = Result<StatusCode, Failure>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Order {
    policy: String,
    key: Option<String>,
    id: Option<String>,
    kind: Option<String>,
    seconds: Option<u32>,
    name: Option<String>,
    limit: Option<u64>,
    burst: Option<u64>,
    #[serde(default)]
    unlimited: bool,
}

impl Order {
    fn cases(&self, oversight: &Oversight) -> Result<Vec<(Partition, Label, Case)>, Failure> {
        let id = self.id.as_deref().map(|id| u128::from_str_radix(id, 16));
        let wanted = match (self.key.as_deref(), id, self.kind.as_deref()) {
            (Some(text), None, kind) => Wanted::Typed { text: text.trim(), kind },
            (None, Some(Ok(id)), Some(kind)) => Wanted::Listed { key: id.into(), kind },
            _ => return Err(Failure::Invalid("give a `key`, or else an `id` and a `kind` from a list")),
        };
        let cases = oversight.cases(&self.policy, &wanted).ok_or(Failure::NoSuchPolicy)?;
        if cases.is_empty() { Err(Failure::NoSuchKey) } else { Ok(cases) }
    }

    fn time(&self) -> Result<Option<Duration>, Failure> {
        match self.seconds {
            Some(0) => Err(Failure::Invalid("`seconds` must be at least 1")),
            seconds => Ok(seconds.map(|seconds| Duration::from_secs(seconds.into()))),
        }
    }

    /// Makes a change to the one key that is meant, and logs it.
    async fn carry_out<F: Future<Output = Result<(), impl Into<Failure>>>>(
        &self,
        limiter: &RateLimiter,
        Operator(operator): &Operator,
        action: &str,
        change: impl FnOnce(Case) -> F,
    ) -> Outcome {
        let Ok([(_, label, case)]) = <[_; 1]>::try_from(self.cases(&limiter.oversee().await)?) else {
            return Err(Failure::Invalid(
                "this can be several kinds of key: give the `kind` that a lookup shows",
            ));
        };
        let outcome = change(case).await.map_err(Into::into);
        let Self { policy, seconds, name, limit, burst, .. } = self;
        let error = outcome.as_ref().err().map(ToString::to_string);
        let key = label.text;
        tracing::warn!(
            target: "ratelimit::admin",
            operator, action, policy, key, seconds, name, limit, burst, error,
            "an operator made a change",
        );
        outcome.map(|()| StatusCode::NO_CONTENT)
    }
}

pub(super) async fn look_up(State(limiter): State<RateLimiter>, body: Body) -> Result<Json<Value>, Failure> {
    let (Json(order), oversight) = (body?, limiter.oversee().await);
    let mut found = Vec::new();
    for (key, label, case) in order.cases(&oversight)? {
        let usage = case.under_overrides().await.usage().await.ok();
        let (rulings, _) = rulings(&oversight, &order.policy, Some(key));
        found.push(about(key, &label, json!({ "usage": usage, "rulings": rulings })));
    }
    Ok(Json(found.into()))
}

pub(super) async fn reset(
    State(limiter): State<RateLimiter>,
    operator: Extension<Operator>,
    body: Body,
) -> Outcome {
    body?.carry_out(&limiter, &operator, "reset", Case::reset).await
}

pub(super) async fn block(
    State(limiter): State<RateLimiter>,
    operator: Extension<Operator>,
    body: Body,
) -> Outcome {
    let Json(order) = body?;
    let time = order.time()?.ok_or(Failure::Invalid("a block needs `seconds`"))?;
    order.carry_out(&limiter, &operator, "block", |case| case.block(time)).await
}

pub(super) async fn set_override(
    State(limiter): State<RateLimiter>,
    operator: Extension<Operator>,
    body: Body,
) -> Outcome {
    let Json(order) = body?;
    if order.limit.is_some() == order.unlimited {
        return Err(Failure::Invalid("an override needs either `limit` or `unlimited`"));
    }
    let until = order.time()?.map(|time| SystemTime::now() + time);
    let numbers = Override { name: order.name.clone(), count: order.limit, burst: order.burst, until };
    order.carry_out(&limiter, &operator, "override", |case| case.set_override(numbers)).await
}

pub(super) async fn clear_overrides(
    State(limiter): State<RateLimiter>,
    operator: Extension<Operator>,
    body: Body,
) -> Outcome {
    body?.carry_out(&limiter, &operator, "clear overrides", Case::clear_overrides).await
}
