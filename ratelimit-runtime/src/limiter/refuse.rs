//! Works out what to tell a client that is refused: the wait for every limit that a retry must pass.

use axum::{http::StatusCode, response::IntoResponse};

use super::{
    booking::{Booking, Bookings, Lifts},
    checkpoint::{Checkpoint, Stop},
    claim::Claim,
    compiled::{Compiled, Setup},
    subject::Subject,
};
use crate::{
    algorithm::Quota,
    observe::{Event, Outcome, complain},
    policy::GLOBAL,
    rejection::{Announcement, QuotaHeaders, Rejection},
    store::{Clock, Freshness, Outlook, Partition, Reason, Refusal},
};

const LOOKUPS_PER_SECOND: u64 = 10;

/// The checkpoints on either side of one, which a retry must pass too.
#[derive(Default)]
pub(crate) struct Surroundings {
    pub behind: Option<Bookings>,
    pub ahead: Vec<Checkpoint<'static>>,
}

impl Surroundings {
    /// For a refusal by the claim at an index.
    #[cold]
    pub(super) async fn refuse(
        &self,
        at: &Checkpoint<'_>,
        claims: &[Claim],
        (index, mut refusal): (usize, Refusal),
        subject: &mut Subject<'_>,
    ) -> Rejection {
        let (config, mut around) = (&*at.config, Vec::new());
        for booking in
            self.behind.as_ref().map(|behind| behind.lock()).iter_mut().flat_map(|behind| behind.iter_mut())
        {
            // A request that a limit refuses is no miss.
            booking.lift(Lifts::Everything);
            around.push(booking.copy());
        }

        // Of the limits that pass or refuse together, the one with the longest wait is named.
        let (mut refuser, asker) = (&claims[index], claims[index].key);
        let is_over_limit = Rejection::status_for(refusal.reason).is_none();
        let is_known = is_over_limit && !refusal.is_provisional;
        let is_barred = matches!(refusal.reason, Reason::Banned | Reason::Blocked);
        let first = refusal;
        for (place, claim) in claims.iter().enumerate().filter(|_| is_known) {
            let own =
                if place == index && !is_barred { Some(first) } else { obstacle(config, claim, asker).await };
            if let Some(own) = own.filter(|_| !is_barred) {
                at.note_offence(claim, &own, subject).await;
            }
            if let Some(other) = with_bar(config, claim, own)
                .filter(|other| other.outlasts(&refusal) || place == index && !refusal.outlasts(other))
            {
                (refuser, refusal) = (claim, other);
            }
        }
        let status = Rejection::status_for(refusal.reason).unwrap_or(config.status);

        if let (Some(_), Some(request)) = (refusal.retry_after(), &mut subject.request) {
            around.extend(self.ahead.iter().map(|checkpoint| checkpoint.foresee(request)));
        }
        let longest = lengthen(&mut refusal, status, &around, asker).await.unwrap_or((config, refuser));

        at.report(refuser, &refusal, subject);
        let own_responder = refuser.limit(config).options.on_rejected.as_ref();
        let responder = own_responder.or(config.setup.on_rejected.as_ref()).cloned();
        let format = longest
            .0
            .quota_headers
            .or(config.quota_headers)
            .or_else(|| around.iter().find_map(|it| it.config.quota_headers));
        let announcement = announce(format, longest, &refusal).await.filter(|_| is_over_limit);
        let (policy, by_hand) =
            (refuser.policy(config).name.clone(), subject.request.is_none().then_some(asker));
        Rejection { policy, refusal, status, announcement, responder, by_hand }
    }
}

impl Checkpoint<'_> {
    /// Refuses a client that is on the deny list, or that may be.
    #[inline(never)]
    pub(super) fn screen(&self, subject: &Subject<'_>) -> Result<(), Stop> {
        let reason = match self.client {
            Some(client) if self.config.deny.contains(client) => Reason::Denied,
            None if subject.request.is_some() => {
                let fault = self.no_address();
                complain(&self.config.setup.complaints, format_args!("`deny` cannot be applied: {fault}"));
                Reason::Misconfigured
            }
            _ => return Ok(()),
        };
        self.config.tell(Event::Request { policy: GLOBAL, outcome: Outcome::Refused(reason), key: None });
        let responder = self.config.setup.on_rejected.clone().filter(|_| reason == Reason::Denied);
        Err(Stop::Rejected(Box::new(Rejection { responder, ..Rejection::without_limit(GLOBAL, reason) })))
    }
}

/// Has a refusal by hand, of the key `asker`, cover the limits that its request had passed.
pub(crate) async fn cover_route(rejection: &mut Rejection, asker: Partition, passed: &Bookings) {
    let around: Vec<_> = passed.lock().iter().map(Booking::copy).collect();
    if let Some(longest) = lengthen(&mut rejection.refusal, rejection.status, &around, asker).await {
        let format = longest.0.quota_headers.or(rejection.announcement.as_ref().map(|it| it.format));
        rejection.announcement = announce(format, longest, &rejection.refusal).await;
    }
}

/// Makes a wait as long as any of the claims `around` needs, and says which that is.
async fn lengthen<'a>(
    refusal: &mut Refusal,
    status: StatusCode,
    around: &'a [Booking],
    asker: Partition,
) -> Option<(&'a Compiled, &'a Claim)> {
    refusal.retry_after()?;
    let mut longest = None;
    for Booking { config, claims, .. } in around {
        for claim in claims {
            // A pending permit of this request's comes back, unless a refusal counts.
            let stays = || claim.grant.is_some() && claim.limit(config).counts(&status.into_response());
            if let Some(other) = with_bar(config, claim, obstacle(config, claim, asker).await)
                && other.wait > refusal.wait
                && (!other.is_provisional || stays())
            {
                (refusal.wait, longest) = (other.wait, Some((&**config, claim)));
            }
        }
    }
    longest
}

/// A ban or a block gives the reason, and a retry must outwait both it and the `own` refusal.
fn with_bar(config: &Compiled, claim: &Claim, own: Option<Refusal>) -> Option<Refusal> {
    let Some(bar) = config.bar(claim).filter(|_| !claim.limit(config).options.report_only) else {
        return own;
    };
    Some(match own.filter(|own| own.outlasts(&bar)) {
        Some(own) => Refusal { reason: if own.wait.is_some() { bar.reason } else { own.reason }, ..own },
        None => bar,
    })
}

async fn outlook(config: &Compiled, claim: &Claim, freshness: Freshness) -> Option<Outlook> {
    claim.demand(config).outlook(claim.grant.is_some(), freshness).await.ok()
}

/// What the same claim would meet now, of what time can lift. `asker` is the key that was refused.
async fn obstacle(config: &Compiled, claim: &Claim, asker: Partition) -> Option<Refusal> {
    let (limit, Setup { lookups, salter, .. }) = (claim.limit(config), &*config.setup);
    if limit.options.report_only || !limit.terms.rule.is_timed() {
        return None;
    }
    // A flood that one limit refuses must not reach the remote store for the sake of another.
    let throttle = || &lookups[usize::from(salter.hash_one(asker).to_le_bytes()[0]) % lookups.len()];
    let may_ask =
        limit.shared.is_some() && throttle().admit(Clock::default().now(), LOOKUPS_PER_SECOND).is_some();
    outlook(config, claim, if may_ask { Freshness::Recent } else { Freshness::Any }).await?.refusal
}

/// Quota headers that agree with `Retry-After`.
async fn announce(
    format: Option<QuotaHeaders>,
    (config, claim): (&Compiled, &Claim),
    refusal: &Refusal,
) -> Option<Box<Announcement>> {
    let format = format?;
    let quota = outlook(config, claim, Freshness::Any).await?.quota;
    // Permits that would have been enough belong to those in the queue.
    let remaining = if quota.remaining < claim.permits { quota.remaining } else { 0 };
    let quota = Quota { remaining, ..quota.waiting(refusal.retry_after()) };
    Some(Box::new(Announcement { format, policy: claim.limit(config).name(config).clone(), quota }))
}
