//! What the observer and the log hear of a request's claims.

use std::sync::Arc;

use axum::extract::MatchedPath;

use super::{claim::Claim, compiled::Compiled, snapshot::Snapshot, subject::Subject};
use crate::{
    algorithm::Micros,
    client::Address,
    observe::{Event, Outcome},
    store::{Grant, Lease, Lender, Reason, Refusal},
};

const REFUSALS_LOGGED_PER_SECOND: u64 = 10;

/// Tells of a refusal, real or report-only.
pub(super) fn report(
    config: &Compiled,
    claim: &Claim,
    refusal: &Refusal,
    client: Option<Address>,
    subject: &Subject<'_>,
) {
    let (policy, watch) = (claim.policy(config), &config.setup.watch);
    let is_real = !claim.limit(config).options.report_only;
    let outcome = if is_real { Outcome::Refused } else { Outcome::WouldRefuse };
    watch.tell(Event::Request { policy: &policy.name, outcome: outcome(refusal.reason) });
    // An outage is logged once, by the store.
    if !tracing::enabled!(target: "ratelimit", tracing::Level::INFO)
        || refusal.reason == Reason::StoreUnavailable
    {
        return;
    }
    let Some(left_out) = policy.refusals.admit(watch.clock.now(), REFUSALS_LOGGED_PER_SECOND) else {
        return;
    };
    let request = subject.request();
    // Only a digest has a low half, and an address is in `client` already.
    let is_digest = claim.key.low != 0 && !claim.limit(config).is_shadow;
    tracing::info!(
        target: "ratelimit",
        policy = &*policy.name,
        client = client.map(|client| display(client.ip())),
        key = is_digest.then(|| display(format!("{:016x}", claim.key.high))),
        method = request.map(|request| request.method.as_str()),
        route = request.and_then(|request| request.extensions.get()).map(MatchedPath::as_str),
        reason = ?refusal.reason,
        retry_after = refusal.retry_after().map(|wait| wait.as_secs_f64()),
        left_out = Some(left_out).filter(|left_out| *left_out > 0),
        "{}",
        if is_real { "request refused" } else { "request would be refused" },
    );
}

/// Tells of the concurrency permits among `claims`, now and when they come back.
pub(super) fn watch_leases<'a>(config: &Snapshot, claims: impl IntoIterator<Item = &'a mut Claim>) {
    let watch = &config.setup.watch;
    for claim in claims.into_iter().filter(|_| watch.observer.is_some()) {
        let (policy, is_timed) = (claim.limit(config).policy, claim.limit(config).terms.rule.is_timed());
        if let Some(Grant { lease: held @ Some(_), .. }) = claim.grant.as_mut().filter(|_| !is_timed) {
            watch.tell(Event::PermitTaken { policy: &config.policies[policy].name });
            let lender =
                WatchedLease { _lease: held.take(), config: config.clone(), since: watch.clock.now() };
            *held = Some(Lease { lender: Arc::new(lender), id: policy, permits: 1 });
        }
    }
}

struct WatchedLease {
    _lease: Option<Lease>,
    config: Snapshot,
    since: Micros,
}

impl Lender for WatchedLease {
    fn release(&self, policy: usize, _: u64) {
        let (policy, watch) = (&*self.config.policies[policy].name, &self.config.setup.watch);
        watch.tell(Event::PermitReleased { policy, held: watch.since(self.since) });
    }
}
