use super::observer::{Event, Observer, Outcome};
use crate::store::Reason;

/// An [`Observer`] that reports through the `metrics` crate, version 0.24 or 0.25. Feature `metrics`.
///
/// The application installs the recorder. The manual's page on metrics lists the names.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Metrics {}

/// Each version has a recorder of its own, which hears nothing of the other's.
macro_rules! report {
    ($version:ident, $event:ident) => {{
        use $version::{counter, gauge, histogram};
        let by = |policy: &str| [("policy", policy.to_owned())];
        match *$event {
            Event::Request { policy, outcome, .. } => {
                let result = result(outcome);
                counter!("ratelimit_requests_total", "policy" => policy.to_owned(), "result" => result)
                    .increment(1);
            }
            Event::Queued { policy } => gauge!("ratelimit_queued_requests", &by(policy)).increment(1),
            Event::Dequeued { policy, waited } => {
                gauge!("ratelimit_queued_requests", &by(policy)).decrement(1);
                histogram!("ratelimit_time_in_queue_seconds", &by(policy)).record(waited);
            }
            Event::PermitTaken { policy } => gauge!("ratelimit_permits_held", &by(policy)).increment(1),
            Event::PermitReleased { policy, held } => {
                gauge!("ratelimit_permits_held", &by(policy)).decrement(1);
                histogram!("ratelimit_permit_duration_seconds", &by(policy)).record(held);
            }
            Event::KeyFallback { policy } => {
                counter!("ratelimit_key_fallbacks_total", &by(policy)).increment(1);
            }
            Event::Keys { policy, growth, evictions } => {
                gauge!("ratelimit_tracked_keys", &by(policy)).increment(growth as f64);
                counter!("ratelimit_evictions_total", &by(policy)).increment(evictions);
            }
            Event::StoreFailed { policy } => {
                counter!("ratelimit_store_failures_total", &by(policy)).increment(1);
            }
            Event::StoreState { available } => gauge!("ratelimit_store_available").set(u8::from(available)),
        }
    }};
}

impl Observer for Metrics {
    #[expect(clippy::cast_precision_loss, reason = "no table has 2^53 keys")]
    fn observe(&self, event: &Event<'_>) {
        report!(metrics, event);
        report!(metrics_0_24, event);
    }
}

fn result(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Admitted => "admitted",
        Outcome::Refused(Reason::StoreUnavailable | Reason::Misconfigured) => "error",
        Outcome::Refused(_) => "refused",
        Outcome::WouldRefuse(_) => "would_refuse",
        Outcome::Cancelled => "cancelled",
    }
}
