//! Works out what to tell a client that is refused: the wait for every limit that a retry must pass.

use axum::{extract::MatchedPath, response::IntoResponse};

use super::{
    checkpoint::Checkpoint,
    partition::Subject,
    reservation::{Claims, Lifts, LimitRef, SharedReservation},
};
use crate::{
    algorithm::Quota,
    observe::{Event, Outcome},
    rejection::{Announcement, Rejection},
    store::{Claim, Freshness, Outlook, Reason, Refusal},
};

const REFUSALS_LOGGED_PER_SECOND: u64 = 10;

/// For a `refusal` by the claim at `index`. None of `claims` is taken any more.
#[cold]
pub(super) async fn refuse(
    claims: &[Claim<LimitRef>],
    index: usize,
    mut refusal: Refusal,
    behind: Option<&SharedReservation>,
    ahead: &[Checkpoint<'_>],
    subject: &mut Subject<'_>,
) -> Rejection {
    let mut passed = Claims::new();
    if let Some(mut behind) = behind.map(|behind| behind.lock()) {
        // A request that a limit refuses is no miss.
        behind.lift(Lifts::Everything);
        passed = behind.copy().claims;
    }

    // Of the limits that pass or refuse together, the one with the longest wait is named.
    let mut refuser = &claims[index];
    let is_clients_fault = Rejection::status_for(refusal.reason).is_none();
    for (_, claim) in claims.iter().enumerate().filter(|(other, _)| is_clients_fault && *other != index) {
        if let Some(other) = obstacle(claim).await.filter(|other| other.outlasts(&refusal)) {
            (refuser, refusal) = (claim, other);
        }
    }
    let config = &refuser.limit.config;
    let status = Rejection::status_for(refusal.reason).unwrap_or(config.status);

    let (mut longest, mut foreseen) = (refuser, Claims::new());
    if refusal.retry_after().is_some() {
        for checkpoint in ahead {
            let Some(request) = subject.request.as_deref_mut() else { break };
            let client = checkpoint.config.resolver.client(&request.headers, &request.extensions);
            checkpoint.foresee(&mut Subject::new(request, client), &mut foreseen);
        }
        for claim in passed.iter().chain(&foreseen) {
            let Some(other) = obstacle(claim).await.filter(|other| other.wait > refusal.wait) else {
                continue;
            };
            // This request's own pending permit comes back, unless a refusal counts.
            if !other.is_provisional || claim.is_taken() && claim.limit.counts(&status.into_response()) {
                refusal.wait = other.wait;
                longest = if claim.limit.config.quota_headers.is_some() { claim } else { longest };
            }
        }
    }

    report(refuser, &refusal, Outcome::Refused(refusal.reason), subject);
    let responder = refuser.limit.options.on_rejected.as_ref().or(config.setup.on_rejected.as_ref()).cloned();
    let announcement = announce(longest, &refusal).await.filter(|_| is_clients_fault);
    Rejection { policy: refuser.limit.policy().name.clone(), refusal, status, announcement, responder }
}

/// What the same claim would meet now.
async fn obstacle(claim: &Claim<LimitRef>) -> Option<Refusal> {
    if claim.limit.options.report_only || !claim.limit.terms.rule.is_timed() {
        return None;
    }
    claim.outlook(Freshness::Recent).await.ok()?.refusal
}

/// Quota headers that agree with `Retry-After`.
async fn announce(claim: &Claim<LimitRef>, refusal: &Refusal) -> Option<Box<Announcement>> {
    let format = claim.limit.config.quota_headers?;
    let Outlook { quota, .. } = claim.outlook(Freshness::Recent).await.ok()?;
    // Permits that would have been enough belong to those in the queue.
    let remaining = if quota.remaining < claim.permits { quota.remaining } else { 0 };
    let quota = Quota { remaining, more_in: refusal.retry_after(), ..quota };
    Some(Box::new(Announcement { format, policy: claim.limit.policy().name.clone(), quota }))
}

/// Tells the observer and the log.
pub(super) fn report(claim: &Claim<LimitRef>, refusal: &Refusal, outcome: Outcome, subject: &Subject<'_>) {
    let (policy, watch) = (claim.limit.policy(), &claim.limit.config.setup.watch);
    watch.tell(Event::Request { policy: &policy.name, outcome });
    // An outage is logged once, by the store.
    if !tracing::enabled!(target: "ratelimit", tracing::Level::INFO)
        || refusal.reason == Reason::StoreUnavailable
    {
        return;
    }
    let Some(left_out) = policy.refusals.admit(watch.clock.now(), REFUSALS_LOGGED_PER_SECOND) else {
        return;
    };
    let request = subject.request.as_deref();
    // Only a digest has a low half, and an address is in `client` already.
    let is_digest = claim.key.low != 0 && !claim.limit.is_shadow;
    tracing::info!(
        target: "ratelimit",
        policy = &*policy.name,
        client = subject.client.map(|client| display(client.ip())),
        key = is_digest.then(|| display(format!("{:016x}", claim.key.high))),
        method = request.map(|request| request.method.as_str()),
        route = request.and_then(|request| request.extensions.get()).map(MatchedPath::as_str),
        reason = ?refusal.reason,
        retry_after = refusal.retry_after().map(|wait| wait.as_secs_f64()),
        left_out = Some(left_out).filter(|left_out| *left_out > 0),
        "{}",
        if matches!(outcome, Outcome::WouldRefuse(_)) { "request would be refused" } else { "request refused" },
    );
}
