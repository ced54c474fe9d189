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
/// Only the backend can hand out permits, so the waiter who is next asks for its own.
pub(super) struct Place<'a> {
    pub ask: Ask<'a>,
    pub ticket: Ticket,
    pub deadline: Micros,
}

impl Ask<'_> {
    /// A request that has waited must not bring an old rule back.
    pub fn follow_reloads(&mut self) {
        if let Some(limit) = self.declared.lock().clone() {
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
        self.terms.can_wait() && self.visit(|_, queue| queue.blocks_newcomers())
    }

    /// As far as the view knows.
    pub fn outlook(&self) -> Outlook {
        self.visit(|key, queue| queue::outlook(key, Some(queue), self.permits))
    }
}

impl Place<'_> {
    /// Waits until this place is next and `due_in` has passed, unless the wait ends first.
    pub async fn turn(&mut self, due_in: Micros) -> Result<(), Ending> {
        let due = self.ask.clock.now() + due_in;
        let mut alarm = Alarm::default();
        poll_fn(|cx| {
            self.ask.follow_reloads();
            let position = self.ask.visit(|_, queue| queue.position(self.ticket, cx.waker()));
            let now = self.ask.clock.now();
            let wake_at = match position {
                Position::Ended(ending) => return Poll::Ready(Err(ending)),
                _ if self.deadline <= now => return Poll::Ready(Err(Ending::Refused(Reason::WaitTooLong))),
                Position::Next if due <= now => return Poll::Ready(Ok(())),
                Position::Next => due.min(self.deadline),
                Position::Behind => self.deadline,
            };
            alarm.set(wake_at - now, cx);
            Poll::Pending
        })
        .await
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.ask.follow_reloads();
        self.ask.visit(|_, queue| queue.leave(self.ticket));
    }
}
