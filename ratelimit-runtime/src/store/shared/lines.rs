//! This process's queues for shared limits.
//!
//! Nobody here can hand out permits, so the waiter who is next asks the backend for its own.

use std::{
    collections::hash_map::Entry,
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

use ahash::HashMap;

use crate::{
    algorithm::Micros,
    store::{
        Clock,
        alarm::Alarm,
        claim::Claim,
        counter::Partition,
        decision::{Reason, Refusal},
        forecast::Standing,
        lock::Lock,
        queue::{Ending, Position, Queue, QueueRule, Ticket},
    },
};

/// A counter's address, which its waiters keep in use, and a key.
type LineId = (usize, Partition);

pub(super) struct Lines {
    queues: Lock<HashMap<LineId, Queue>>,
    clock: Clock,
}

/// A place in a line, which is freed when dropped.
pub(super) struct Place<'a> {
    lines: &'a Lines,
    line: LineId,
    ticket: Ticket,
    deadline: Micros,
}

pub(super) enum Turn {
    Come,
    Refused(Reason),
}

fn line_of(claim: &Claim<'_>) -> LineId {
    (Arc::as_ptr(claim.counter).addr(), claim.key)
}

impl Lines {
    pub fn new(clock: Clock) -> Self {
        Self { queues: Lock::new(HashMap::default()), clock }
    }

    fn visit<R>(&self, line: LineId, visit: impl FnOnce(&mut Queue) -> R) -> R {
        let mut queues = self.queues.lock();
        let mut queue = match queues.entry(line) {
            Entry::Occupied(queue) => queue,
            Entry::Vacant(vacancy) => vacancy.insert_entry(Queue::default()),
        };
        let result = visit(queue.get_mut());
        let wakers = queue.get_mut().take_wakers();
        if queue.get().is_unused() {
            queue.remove();
            let room = (queues.len() * 4).max(64);
            queues.shrink_to(room);
        }
        drop(queues);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    pub fn blocks_newcomers(&self, claim: &Claim<'_>) -> bool {
        self.queues.lock().get(&line_of(claim)).is_some_and(Queue::blocks_newcomers)
    }

    pub fn wait_behind_all(&self, claim: &Claim<'_>, key: Standing<'_>) -> Option<Micros> {
        self.visit(line_of(claim), |queue| queue.wait_behind_all(key, claim.ask.permits))
    }

    pub fn join(&self, claim: &Claim<'_>, rule: &QueueRule, key: Standing<'_>) -> Result<Place<'_>, Refusal> {
        let line = line_of(claim);
        let ticket = self.visit(line, |queue| {
            // Other processes spend from this key too.
            queue.note_surprise();
            queue.join(rule, key, claim.ask.permits)
        })?;
        Ok(Place { lines: self, line, ticket, deadline: self.clock.now() + rule.max_wait })
    }
}

impl Place<'_> {
    /// Waits until this place is next, and `due_in` has passed.
    pub async fn turn(&mut self, due_in: Micros) -> Turn {
        let clock = self.lines.clock;
        let due = clock.now() + due_in;
        let mut alarm = Alarm::default();
        poll_fn(|cx| {
            let position = self.lines.visit(self.line, |queue| queue.position(self.ticket, cx.waker()));
            let now = clock.now();
            let wake_at = match position {
                Position::Ended(Ending::Refused(reason)) => return Poll::Ready(Turn::Refused(reason)),
                Position::Next if due <= now && due <= self.deadline => return Poll::Ready(Turn::Come),
                _ if self.deadline <= now => return Poll::Ready(Turn::Refused(Reason::WaitTooLong)),
                Position::Next => due.min(self.deadline),
                _ => self.deadline,
            };
            alarm.set(wake_at - now, cx);
            Poll::Pending
        })
        .await
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.lines.visit(self.line, |queue| queue.leave(self.ticket));
    }
}
