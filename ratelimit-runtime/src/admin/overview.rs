//! All that the page shows, as JSON.

use axum::{Json, extract::State};
use serde_json::{Value, json};

use crate::{
    HandlerInfo, PolicyInfo, RateLimiter,
    algorithm::Micros,
    limiter::Oversight,
    observe::{SPAN_SECONDS, STEP_SECONDS, Summary},
    store::{Label, Numbers, Partition},
};

/// Of a policy's rulings, those that end last are listed.
const MOST_RULINGS: usize = 200;

pub(super) async fn serve(State(limiter): State<RateLimiter>) -> Json<Value> {
    let (table, oversight) = (limiter.policies(), limiter.oversee().await);
    let (kind, is_available) = oversight.store();
    Json(json!({
        "enabled": table.enabled,
        "store": { "kind": kind, "available": is_available },
        "step_seconds": STEP_SECONDS,
        "policies": table.policies.iter().map(|it| policy(it, &oversight)).collect::<Value>(),
    }))
}

fn policy(PolicyInfo { name, limits, handlers }: &PolicyInfo, oversight: &Oversight) -> Value {
    let none = Summary::default();
    let traffic = oversight.traffic.get(name).unwrap_or(&none);
    let series = |verdict: usize| -> Value {
        let steps = (0..SPAN_SECONDS / STEP_SECONDS)
            .rev()
            .map(|age| oversight.last_step.checked_sub(age * STEP_SECONDS));
        steps.map(|step| step.and_then(|step| traffic.steps.get(&step)).map_or(0, |it| it[verdict])).collect()
    };
    let rows = |keys: Vec<Partition>| -> Value {
        let known = keys.into_iter().filter_map(|key| Some((key, traffic.keys.get(&key)?)));
        known
            .map(|(key, (label, counts))| {
                about(key, label, json!({ "admitted": counts[0], "refused": counts[1] }))
            })
            .collect()
    };
    let (rulings, ruling_count) = rulings(oversight, name, None);
    json!({
        "name": name,
        "limits": limits,
        "handlers": handlers.iter().map(HandlerInfo::path).collect::<Value>(),
        "admitted": series(0),
        "refused": series(1),
        "busiest": rows(traffic.busiest()),
        "most_refused": rows(traffic.most_refused()),
        "rulings": rulings,
        "ruled_keys": ruling_count,
    })
}

/// Adds to `facts` what names a key.
pub(super) fn about(Partition { high, low }: Partition, label: &Label, mut facts: Value) -> Value {
    facts["id"] = format!("{high:016x}{low:016x}").into();
    facts["kind"] = label.kind.as_str().into();
    facts["label"] = label.text.as_str().into();
    facts
}

/// The bans, blocks and overrides of a policy or `only` one key, and how many keys have any but a config's.
pub(super) fn rulings(oversight: &Oversight, policy: &str, only: Option<Partition>) -> (Vec<Value>, usize) {
    let is_wanted = |own: &str, key| own == policy && only.is_none_or(|only| only == key);
    let seconds_to = |time: Micros| time.saturating_sub(oversight.now).div_ceil(1_000_000);
    let numbers = |Numbers { limit, count, burst, until }: &Numbers, in_config: bool| {
        json!({
            "type": "override", "name": limit, "limit": count, "burst": burst,
            "ends_in": until.map(seconds_to), "in_config": in_config,
        })
    };
    let mut ruled: Vec<_> =
        oversight.rulings.iter().filter(|(it, _)| is_wanted(&it.policy, it.key)).collect();
    ruled.sort_unstable_by_key(|(whose, ruling)| (std::cmp::Reverse(ruling.expiry()), whose.key));
    let mut rows = Vec::new();
    for (whose, ruling) in ruled.iter().take(MOST_RULINGS) {
        let bar = (oversight.now < ruling.bar.until).then(|| {
            json!({ "type": if ruling.bar.is_ban { "ban" } else { "block" }, "ends_in": seconds_to(ruling.bar.until) })
        });
        let all = bar.into_iter().chain(ruling.overrides.iter().map(|it| numbers(it, false)));
        rows.extend(all.map(|facts| about(whose.key, &ruling.label, facts)));
    }
    let mut declared: Vec<_> = oversight.declared_overrides().filter(|it| is_wanted(it.0, it.1)).collect();
    declared.sort_by_key(|it| it.1);
    rows.extend(
        declared
            .into_iter()
            .take(MOST_RULINGS)
            .map(|(_, key, label, it)| about(key, label, numbers(it, true))),
    );
    (rows, ruled.len())
}
