//! This process's queues for shared limits.
//!
//! Nobody here can hand out permits, so the waiter who is next asks the backend for its own.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

use ahash::HashMap;

use super::backend::Entry;
use crate::{
    algorithm::Micros,
    lock::Lock,
    store::{
        Clock,
        alarm::Alarm,
        decision::{Partition, Reason},
        queue::{Ending, Position, Queue, Ticket},
    },
};

/// By counter and key.
#[derive(Default)]
pub(super) struct Queues(Lock<HashMap<(Arc<str>, Partition), Queue>>);

/// A place in a queue, which is freed when dropped.
pub(super) struct Place<'a> {
    pub queues: &'a Queues,
    pub entry: &'a Entry<'a>,
    pub ticket: Ticket,
    pub deadline: Micros,
}

impl Queues {
    /// Lends an entry's queue, which is empty if it has none.
    pub fn visit<R>(&self, entry: &Entry<'_>, visit: impl FnOnce(&mut Queue) -> R) -> R {
        if !entry.terms.can_wait() {
            return visit(&mut Queue::default());
        }
        let id = (entry.counter.clone(), entry.key);
        let mut queues = self.0.lock();
        let queue = queues.entry(id.clone()).or_default();
        let (result, wakers) = (visit(queue), queue.take_wakers());
        if queue.is_unused() {
            queues.remove(&id);
            let room = (queues.len() * 4).max(64);
            queues.shrink_to(room);
        }
        drop(queues);
        wakers.into_iter().for_each(Waker::wake);
        result
    }
}

impl Place<'_> {
    /// Waits until this place is next and `due_in` has passed, unless the wait ends first.
    pub async fn turn(&self, clock: Clock, due_in: Micros) -> Result<(), Ending> {
        let due = clock.now() + due_in;
        let mut alarm = Alarm::default();
        poll_fn(|cx| {
            let position = self.queues.visit(self.entry, |queue| queue.position(self.ticket, cx.waker()));
            let now = clock.now();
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
        self.queues.visit(self.entry, |queue| queue.leave(self.ticket));
    }
}
