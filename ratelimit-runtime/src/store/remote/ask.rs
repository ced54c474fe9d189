//! One request's business with one shared limit, and its place in that limit's queue.

use std::{future::poll_fn, ptr, sync::Arc, task::Poll};

use super::{action::Item, lineup::Shared, link::Entry, view::View};
use crate::{
    algorithm::Micros,
    lock::Lock,
    store::{
        Clock,
        alarm::Alarm,
        decision::{Outlook, Reason},
        forecast::Standing,
        queue::{self, Ending, Position, Queue, Ticket},
        terms::Terms,
    },
};

/// How often the first waiter asks again, since the end of another process's lease sends no word...
pub(super) const LEASE_RETRY: Micros = 20_000;
/// ...and nor does a refund or a reset.
const TIMED_RETRY: Micros = 100_000;

#[derive(Clone)]
pub(crate) struct Ask<'a> {
    pub view: Arc<View>,
    pub limit: Shared,
    /// The limit since the last reload, unless a plan chose it. Its address names the limit's queue.
    pub declared: &'a Lock<Option<Shared>>,
    pub terms: &'a Terms,
    pub permits: u64,
    pub clock: Clock,
}

/// A place in this process's queue, which is freed when dropped.
///
/// Only the backend can hand out permits, so the waiter who is next asks for its own. If the view has
/// them, it steps out of line meanwhile: then the next can ask too, and one call serves many.
pub(super) struct Place<'a> {
    pub ask: Ask<'a>,
    pub ticket: Ticket,
    pub deadline: Micros,
}

impl Ask<'_> {
    /// A request that has waited must not bring an old rule back.
    pub fn follow_reloads(&mut self) {
        if let Some(limit) = self.declared.lock().clone().filter(|_| !self.terms.is_override) {
            self.limit = limit;
        }
    }

    pub(super) fn entry(&self, lease: Option<usize>) -> Entry {
        Entry {
            view: self.view.clone(),
            item: Item { limit: self.limit.clone(), permits: self.permits, lease },
        }
    }

    pub(super) fn visit<R>(&self, visit: impl FnOnce(Standing<'_>, &mut Queue) -> R) -> R {
        let queue = ptr::from_ref(self.declared).addr();
        self.view.visit((&self.limit, self.terms.pends), queue, self.clock.now(), visit)
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.view.has_queues() && self.visit(|_, queue| queue.blocks_newcomers())
    }

    /// As far as the view knows.
    pub fn outlook(&self) -> Outlook {
        self.visit(|key, queue| queue::outlook(key, Some(queue), self.permits))
    }
}

impl Place<'_> {
    /// Waits until this place is next and it is time to ask, unless the wait ends first.
    pub async fn turn(&mut self) -> Result<(), Ending> {
        let (since, mut alarm) = (self.ask.clock.now(), Alarm::default());
        poll_fn(|cx| {
            self.ask.follow_reloads();
            let now = self.ask.clock.now();
            let wake_at = self.ask.visit(|key, queue| match queue.position(self.ticket, cx.waker()) {
                Position::Ended(ending) => Err(ending),
                _ if self.deadline <= now => Err(Ending::Refused(Reason::WaitTooLong)),
                Position::Behind => Ok(self.deadline),
                Position::Next => {
                    let needed = queue.permits_asked_for() + self.ask.permits;
                    if key.fits(needed) {
                        queue.step_out(self.ticket);
                        return Ok(now);
                    }
                    let retry = since
                        + if key.pending > 0 || !key.rule.is_timed() { LEASE_RETRY } else { TIMED_RETRY };
                    let due = key.wait(needed).filter(|_| needed <= key.rule.capacity).map(|wait| now + wait);
                    Ok(due.map_or(retry, |due| due.min(retry)).min(self.deadline))
                }
            })?;
            if wake_at <= now {
                return Poll::Ready(Ok(()));
            }
            alarm.set(wake_at - now, cx);
            Poll::Pending
        })
        .await
    }

    /// After the backend has refused.
    pub fn step_back(&self) {
        self.ask.visit(|key, queue| {
            queue.step_back(self.ticket);
            queue.dismiss_provisional(key);
        });
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.ask.follow_reloads();
        self.ask.visit(|_, queue| queue.leave(self.ticket));
    }
}
