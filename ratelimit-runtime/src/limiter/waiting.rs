//! A request's wait for one claim, in a queue or for the remote store.

use std::time::Duration;

use smallvec::SmallVec;

use super::{
    booking::{Booking, Bookings},
    checkpoint::Stop,
    claim::Claim,
    compiled::Compiled,
};
use crate::{
    algorithm::Micros,
    observe::{Event, Outcome, Watch},
    store::{Demand, Progress, Reason, Refusal, Remote},
};

/// Waits for the first claim that is not taken. If it has to queue, the bookings `behind` give
/// up what is everyone's: a request that waits holds up nobody else.
pub(super) async fn wait(
    config: &Compiled,
    claims: &mut [Claim],
    behind: Option<&Bookings>,
    client: u128,
) -> Result<(), Stop> {
    let Some(next) = claims.iter().position(|claim| claim.grant.is_none()) else { return Ok(()) };
    let terms = claims[next].limit(config).terms;
    let seat = terms.can_wait().then(|| config.setup.waiting_room.enter(client)).flatten();
    let max_wait = if seat.is_some() { terms.queue.max_wait } else { 0 };

    let untaken = claims[next..].iter().take_while(|claim| claim.grant.is_none());
    let demands: SmallVec<[_; 2]> = untaken.map(|claim| claim.demand(config)).collect();
    let mut waiting = Waiting::new(config, &claims[next], behind);
    let outcome = Demand::wait(&demands, max_wait, &mut waiting).await;
    waiting.end();
    let grants = outcome.map_err(|(index, mut refusal)| {
        if seat.is_none() && demands[index].terms.waits_out(&refusal) {
            refusal.reason = Reason::QueueFull;
        }
        Stop::Refused(next + index, refusal)
    })?;
    drop(demands);
    claims[next..].iter_mut().zip(grants).for_each(|(claim, grant)| claim.grant = Some(grant));
    Ok(())
}

/// Whether a blocked request can wait in its limit's queue until the block ends.
pub(super) fn can_sit_out(
    config: &Compiled,
    claim: &Claim,
    refusal: &Refusal,
    since: &mut Option<Micros>,
) -> bool {
    let terms = &claim.limit(config).terms;
    refusal.reason == Reason::Blocked && terms.has_queue() && {
        let now = config.setup.now();
        now + refusal.wait.unwrap_or(0) <= *since.get_or_insert(now) + terms.queue.max_wait
    }
}

/// Waits until the block on the claim at an index ends, is lifted or grows longer.
pub(super) async fn sit_out(
    config: &Compiled,
    claims: &[Claim],
    (index, refusal): (usize, Refusal),
    behind: Option<&Bookings>,
    client: u128,
) -> Result<(), Stop> {
    const LOOK_EVERY: Micros = 250_000;
    let (claim, mut left) = (&claims[index], refusal.wait.unwrap_or(0));
    let (room, limit) = (&config.setup.waiting_room, claim.limit(config));
    // The store's queue knows nothing of blocks, so the room counts this key's as if it were a client.
    let queue = config.setup.salter.hash_one((limit.policy, claim.key)).into();
    let Some(_seats) =
        room.enter(client).zip(room.enter_up_to(queue, limit.terms.queue.size / claim.permits))
    else {
        return Err(Stop::Refused(index, Refusal { reason: Reason::QueueFull, ..refusal }));
    };
    let mut waiting = Waiting::new(config, claim, behind);
    waiting.queued();
    while let Some(wait) = config.bar(claim).and_then(|it| it.wait).filter(|wait| *wait <= left) {
        tokio::time::sleep(Duration::from_micros(wait.min(LOOK_EVERY))).await;
        config.setup.remote.as_ref().map(Remote::refresh_rulings);
        left = wait;
    }
    waiting.end();
    config.find_bar(claims)
}

/// The observer hears how the wait goes, even if the request is dropped.
struct Waiting<'a> {
    watch: &'a Watch,
    policy: &'a str,
    behind: Option<&'a Bookings>,
    since: Option<Micros>,
    has_failed: bool,
}

impl<'a> Waiting<'a> {
    fn new(config: &'a Compiled, claim: &Claim, behind: Option<&'a Bookings>) -> Self {
        Self {
            watch: &config.setup.watch,
            policy: &claim.policy(config).name,
            behind,
            since: None,
            has_failed: false,
        }
    }

    fn end(&mut self) {
        if let Some(since) = self.since.take() {
            self.watch.tell(Event::Dequeued { policy: self.policy, waited: self.watch.since(since) });
        }
    }
}

impl Progress for Waiting<'_> {
    fn queued(&mut self) {
        if self.since.is_none() {
            self.since = Some(self.watch.clock.now());
            self.watch.tell(Event::Queued { policy: self.policy });
            self.behind.inspect(|behind| behind.lock().iter_mut().for_each(Booking::give_up_common));
        }
    }

    fn store_failed(&mut self) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.watch.tell(Event::StoreFailed { policy: self.policy });
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.since.is_some() {
            self.end();
            self.watch.tell(Event::Request { policy: self.policy, outcome: Outcome::Cancelled, key: None });
        }
    }
}
