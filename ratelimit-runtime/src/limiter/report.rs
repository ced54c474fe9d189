//! What the observer and the log hear of a request's claims.

use std::sync::Arc;

use axum::extract::MatchedPath;

use super::{checkpoint::Checkpoint, claim::Claim, snapshot::Snapshot, subject::Subject};
use crate::{
    algorithm::Micros,
    observe::{Event, Outcome},
    store::{Grant, Lease, Lender, Reason, Refusal},
};

const REFUSALS_LOGGED_PER_SECOND: u64 = 10;

impl Checkpoint<'_> {
    /// Tells of a refusal, real or report-only.
    pub(super) fn report(&self, claim: &Claim, refusal: &Refusal, subject: &mut Subject<'_>) {
        let (config, watch) = (&*self.config, &self.config.setup.watch);
        let (policy, is_real) = (claim.policy(config), !claim.limit(config).options.report_only);
        let outcome = if is_real { Outcome::Refused } else { Outcome::WouldRefuse }(refusal.reason);
        if watch.observer.is_some() {
            watch.tell(Event::Request {
                policy: &policy.name,
                outcome,
                key: Some(&self.label(claim, subject).text),
            });
        }
        if is_real {
            self.track_refused(claim, subject);
        }
        // An outage is logged once, by the store.
        if !tracing::enabled!(target: "ratelimit", tracing::Level::INFO)
            || refusal.reason == Reason::StoreUnavailable
        {
            return;
        }
        let Some(left_out) = policy.refusals.admit(watch.clock.now(), REFUSALS_LOGGED_PER_SECOND) else {
            return;
        };
        // Only a digest has a low half, and an address is in `client` already.
        let key =
            (claim.key.low != 0 && !claim.limit(config).is_shadow).then(|| self.label(claim, subject).text);
        let request = subject.request();
        tracing::info!(
            target: "ratelimit",
            policy = &*policy.name,
            client = self.client.map(|client| display(client.ip())),
            key = key.as_deref(),
            method = request.map(|request| request.method.as_str()),
            route = request.and_then(|request| request.extensions.get()).map(MatchedPath::as_str),
            reason = ?refusal.reason,
            retry_after = refusal.retry_after().map(|wait| wait.as_secs_f64()),
            left_out = Some(left_out).filter(|left_out| *left_out > 0),
            "{}",
            if is_real { "request refused" } else { "request would be refused" },
        );
    }
}

#[cfg(not(feature = "admin"))]
#[expect(clippy::unused_self, reason = "only the admin router tracks keys")]
impl Checkpoint<'_> {
    pub(super) fn track_admitted(&self, _: &[Claim], _: &mut Subject<'_>) {}

    fn track_refused(&self, _: &Claim, _: &mut Subject<'_>) {}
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
