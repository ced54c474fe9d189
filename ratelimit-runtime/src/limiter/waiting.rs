//! A request's wait for one claim, in a queue or for the remote store.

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
    store::{Demand, Progress, Reason},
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
    let (terms, policy) = (claims[next].limit(config).terms, &*claims[next].policy(config).name);
    let seat = terms.can_wait().then(|| config.setup.waiting_room.enter(client)).flatten();
    let max_wait = if seat.is_some() { terms.queue.max_wait } else { 0 };

    let untaken = claims[next..].iter().take_while(|claim| claim.grant.is_none());
    let demands: SmallVec<[_; 2]> = untaken.map(|claim| claim.demand(config)).collect();
    let mut waiting = Waiting { watch: &config.setup.watch, policy, behind, since: None, has_failed: false };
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

/// The observer hears how the wait goes, even if the request is dropped.
struct Waiting<'a> {
    watch: &'a Watch,
    policy: &'a str,
    behind: Option<&'a Bookings>,
    since: Option<Micros>,
    has_failed: bool,
}

impl Waiting<'_> {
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
            self.watch.tell(Event::Request { policy: self.policy, outcome: Outcome::Cancelled });
        }
    }
}
