//! The one loop that admits a request. It finishes at once, or goes on in an [`Admission`].

use std::{mem, sync::Arc};

use super::{
    checkpoint::{Checkpoint, Stop},
    partition::Subject,
    refuse::{refuse, report},
    reservation::{Claims, LimitRef, Reservation, SharedReservation},
};
use crate::{
    algorithm::Micros,
    observe::{Event, Outcome},
    rejection::Rejection,
    store::{Claim, Lease, Lender, Obstacle, Progress, Reason, Refusal, StoredLimit},
};

impl Checkpoint<'_> {
    /// Admits a request, unless that takes waiting or ends in a refusal. Then the reservation is for
    /// an [`Admission`] to go on with.
    #[inline]
    pub fn admit(&self, subject: &mut Subject<'_>, reservation: &mut Reservation) -> Result<(), Stop> {
        if !self.exempts(subject) {
            let claims = &mut reservation.claims;
            self.claim(subject, claims)?;
            self.put_in_order(claims)?;
            take(claims)?;
            self.tell_admitted(claims, &[]);
        }
        Ok(())
    }

    /// One policy's own limits are in order already.
    #[inline]
    fn put_in_order(&self, claims: &mut [Claim<LimitRef>]) -> Result<(), Stop> {
        if claims.len() < 2 {
            return Ok(());
        }
        claims.sort_by(|one, other| {
            // Requests that wait for two limits in opposite orders would wait for each other.
            let name = |claim| waitable_name(claim);
            // On a cluster, only neighbours with one key go in one call.
            let key = |claim: &Claim<LimitRef>| claim.limit.remote().map(|_| claim.key);
            (one.limit.order(), name(one), key(one)).cmp(&(other.limit.order(), name(other), key(other)))
        });
        match claims.iter().filter(|claim| claim.limit.terms.has_queue()).nth(1) {
            Some(second) => Err(self.misconfigured(
                second.limit.policy(),
                &"with what a plan chose, the request has two limits with a queue, and may have only one",
            )),
            None => Ok(()),
        }
    }

    #[inline]
    fn tell_admitted(&self, claims: &mut [Claim<LimitRef>], over_limit: &[(Claim<LimitRef>, Refusal)]) {
        let watch = &self.config.setup.watch;
        if watch.observer.is_some() && self.lifted.is_none() {
            for (policy, _) in self.policies().flatten() {
                if !over_limit.iter().any(|(claim, _)| std::ptr::eq(claim.limit.policy(), policy)) {
                    watch.tell(Event::Request { policy: &policy.name, outcome: Outcome::Admitted });
                }
            }
            claims.iter_mut().for_each(WatchedLease::wrap);
        }
    }
}

fn waitable_name(claim: &Claim<LimitRef>) -> Option<&str> {
    claim.limit.terms.can_wait().then(|| &*claim.limit.counter().name)
}

/// Takes claims in order, from the first that is not taken up to the first that cannot be now.
#[inline]
fn take(claims: &mut [Claim<LimitRef>]) -> Result<(), Stop> {
    let next = claims.iter().take_while(|claim| claim.is_taken()).count();
    // Looking first means that a refused request touches nothing that others depend on. Taking the
    // first is as good as looking at it, unless that would make it wait.
    let skipped =
        claims.get(next).is_some_and(|claim| next + 1 == claims.len() || !claim.limit.terms.can_wait());
    for (index, claim) in claims.iter().enumerate().skip(next + usize::from(skipped)) {
        match claim.check() {
            Ok(()) => {}
            Err(Obstacle::MustWait) => break,
            Err(Obstacle::Refused(_)) if claim.limit.options.report_only => break,
            Err(Obstacle::Refused(refusal)) => return Err(Stop::Refused(index, refusal)),
        }
    }
    claims.iter_mut().enumerate().skip(next).try_for_each(|(index, claim)| {
        claim.take().map_err(|obstacle| match obstacle {
            Obstacle::MustWait => Stop::Wait,
            Obstacle::Refused(refusal) => Stop::Refused(index, refusal),
        })
    })
}

/// The checkpoints on either side of one, which a retry must pass too.
#[derive(Default)]
pub(crate) struct Surroundings {
    /// What those further out took.
    pub behind: Option<SharedReservation>,
    pub ahead: Vec<Checkpoint<'static>>,
}

/// A request that a checkpoint could not admit at once. If dropped, it gives back what it took.
pub(crate) struct Admission {
    checkpoint: Checkpoint<'static>,
    reservation: Reservation,
    surroundings: Surroundings,
    /// Where, behind, the last few claims belong. They were given up for a wait.
    borrowed: Vec<usize>,
}

impl Admission {
    pub fn new(checkpoint: Checkpoint<'_>, reservation: Reservation, surroundings: Surroundings) -> Self {
        Self { checkpoint: checkpoint.into_owned(), reservation, surroundings, borrowed: Vec::new() }
    }

    /// Deals with what stopped the loop, and goes on with it.
    pub async fn finish(
        mut self,
        mut stop: Stop,
        subject: &mut Subject<'_>,
    ) -> Result<Reservation, Rejection> {
        let mut over_limit = Vec::new();
        loop {
            let Self { checkpoint, reservation: Reservation { claims, .. }, surroundings, .. } = &mut self;
            let progress = match stop {
                Stop::Plans => checkpoint
                    .await_plans(subject, claims)
                    .await
                    .and_then(|()| checkpoint.put_in_order(claims)),
                Stop::Wait => self.wait(subject).await,
                Stop::Refused(index, refusal) if claims[index].limit.options.report_only => {
                    over_limit.push((set_aside(claims, index), refusal));
                    Ok(())
                }
                Stop::Refused(index, refusal) => {
                    claims.iter_mut().rev().for_each(Claim::give_back);
                    let Surroundings { behind, ahead } = surroundings;
                    return Err(refuse(claims, index, refusal, behind.as_ref(), ahead, subject).await);
                }
                Stop::Misconfigured(rejection) => return Err(*rejection),
            };
            match progress.and_then(|()| take(&mut self.reservation.claims)) {
                Ok(()) => break,
                Err(next) => stop = next,
            }
        }
        self.return_borrowed();
        for (claim, refusal) in &over_limit {
            report(claim, refusal, Outcome::WouldRefuse(refusal.reason), subject);
        }
        self.checkpoint.tell_admitted(&mut self.reservation.claims, &over_limit);
        Ok(mem::replace(&mut self.reservation, Reservation::empty()))
    }

    /// Waits for the first claim that is not taken.
    async fn wait(&mut self, subject: &Subject<'_>) -> Result<(), Stop> {
        let claims = &mut self.reservation.claims;
        let next = claims.iter().take_while(|claim| claim.is_taken()).count();
        let Some(limit) = claims.get(next).map(|claim| claim.limit.clone()) else { return Ok(()) };
        let client = limit.config.partitioner.of_client(subject.client, [0; 2]);
        let seat = limit.terms.can_wait().then(|| limit.config.setup.waiting_room.enter(client)).flatten();
        let max_wait = if seat.is_some() { limit.terms.queue.max_wait } else { 0 };
        let behind = self.surroundings.behind.as_ref();
        let mut waiting = Waiting { limit: &limit, behind, since: None, given_up: Vec::new() };
        let outcome = Claim::wait(&mut claims[next..], max_wait, &mut waiting).await;
        waiting.end();
        for (index, claim) in mem::take(&mut waiting.given_up) {
            self.borrowed.push(index);
            claims.push(claim);
        }
        outcome.map_err(|(index, mut refusal)| {
            if seat.is_none() && claims[next + index].limit.terms.waits_out(&refusal) {
                refusal.reason = Reason::QueueFull;
            }
            Stop::Refused(next + index, refusal)
        })
    }

    fn return_borrowed(&mut self) {
        let Some(behind) = &self.surroundings.behind else { return };
        while let Some(index) = self.borrowed.pop()
            && let Some(mut claim) = self.reservation.claims.pop()
        {
            WatchedLease::wrap(&mut claim);
            behind.lock().claims[index] = claim;
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.reservation.claims.iter_mut().rev().for_each(Claim::give_back);
    }
}

/// Takes a report-only claim out, and with it the others of its policy, which pass or fail together.
fn set_aside(claims: &mut Claims, index: usize) -> Claim<LimitRef> {
    let refused = claims.remove(index);
    claims.retain(|claim| {
        let goes_too = claim.limit.options.report_only && claim.limit.is_of_same_policy(&refused.limit);
        if goes_too {
            claim.give_back();
        }
        !goes_too
    });
    refused
}

/// One wait. The observer hears how it goes, even if the request is dropped.
struct Waiting<'a> {
    limit: &'a LimitRef,
    behind: Option<&'a SharedReservation>,
    since: Option<Micros>,
    /// Claims to take again, each with its index behind.
    given_up: Vec<(usize, Claim<LimitRef>)>,
}

impl Waiting<'_> {
    fn end(&mut self) {
        if let Some(since) = self.since.take() {
            let watch = &self.limit.config.setup.watch;
            watch.tell(Event::Dequeued { policy: &self.limit.policy().name, waited: watch.since(since) });
        }
    }
}

impl Progress for Waiting<'_> {
    /// A request that waits holds nothing that is everyone's.
    fn queued(&mut self) {
        let watch = &self.limit.config.setup.watch;
        if self.since.is_none() {
            self.since = Some(watch.clock.now());
            watch.tell(Event::Queued { policy: &self.limit.policy().name });
        }
        let Some(mut behind) = self.behind.map(|behind| behind.lock()) else { return };
        let mut place = 0;
        for (index, claim) in behind.claims.iter_mut().enumerate() {
            if claim.limit.is_common && claim.lease.is_some() {
                claim.give_back();
                // The nearest checkpoint's come first. Others wait there with nothing from further out.
                let follows =
                    self.given_up.first().is_some_and(|(_, it)| it.limit.is_of_same_policy(&claim.limit));
                place = if follows { place + 1 } else { 0 };
                self.given_up.insert(place, (index, claim.clone()));
            }
        }
    }

    fn store_failed(&mut self) {
        self.limit.config.setup.watch.tell(Event::StoreFailed { policy: &self.limit.policy().name });
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.since.is_some() {
            self.end();
            let policy = &*self.limit.policy().name;
            self.limit.config.setup.watch.tell(Event::Request { policy, outcome: Outcome::Cancelled });
        }
    }
}

/// A concurrency permit whose coming and going the observer hears of.
struct WatchedLease {
    _lease: Lease,
    limit: LimitRef,
    since: Micros,
}

impl WatchedLease {
    fn wrap(claim: &mut Claim<LimitRef>) {
        let (limit, watch) = (&claim.limit, &claim.limit.config.setup.watch);
        if let Some(lease) = claim.lease.take_if(|_| watch.observer.is_some() && !limit.terms.rule.is_timed())
        {
            watch.tell(Event::PermitTaken { policy: &limit.policy().name });
            let lender = Arc::new(Self { _lease: lease, limit: limit.clone(), since: watch.clock.now() });
            claim.lease = Some(Lease { lender, id: 0, permits: 1 });
        }
    }
}

impl Lender for WatchedLease {
    fn release(&self, _: usize, _: u64) {
        let watch = &self.limit.config.setup.watch;
        watch
            .tell(Event::PermitReleased { policy: &self.limit.policy().name, held: watch.since(self.since) });
    }
}
