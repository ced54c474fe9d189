use std::{
    hash::Hash,
    ops::ControlFlow::{self, Break, Continue},
    pin::Pin,
    task::{Context, Poll, Waker},
};

use super::{cell::Cell, shard::Shard};
use crate::{
    algorithm::{Micros, Receipt},
    store::{
        alarm::Alarm,
        decision::{Reason, Refusal},
        queue::{Ending, Position, Ticket},
    },
};

/// The wait in a key's queue. Dropping it frees the place, and any permits granted meanwhile.
pub(super) struct Wait<'a, K: Hash> {
    pub shard: &'a Shard<K>,
    pub cell: usize,
    /// `None` once the wait is over, when the cell may be gone.
    pub ticket: Option<Ticket>,
    pub permits: u64,
    /// Whether granted permits come with a lease.
    pub is_leased: bool,
    pub deadline: Micros,
    pub alarm: Alarm,
}

/// `None` for a request that must ask again.
type Verdict = Option<Result<Receipt, Refusal>>;

impl<K: Hash> Wait<'_, K> {
    /// The verdict, or how long to sleep unless woken.
    fn check(
        &self,
        cell: &mut Cell,
        ticket: Ticket,
        now: Micros,
        waker: &Waker,
    ) -> ControlFlow<Verdict, Micros> {
        let (key, queue) = cell.standing(now);
        let (queue, time_left) = (queue.get_or_insert_default(), self.deadline.saturating_sub(now));
        let reason = match queue.position(ticket, waker) {
            Position::Ended(Ending::Granted(receipt)) => return Break(Some(Ok(receipt))),
            Position::Ended(Ending::AskAgain) => return Break(None),
            Position::Ended(Ending::Refused(reason)) => reason,
            _ if time_left == 0 => Reason::WaitTooLong,
            Position::Next => {
                return Continue(key.wait(self.permits).map_or(time_left, |due| due.min(time_left)));
            }
            Position::Behind => return Continue(time_left),
        };
        queue.leave(ticket);
        Break(Some(Err(cell.refuse(reason, self.permits, now))))
    }
}

impl<K: Hash> Future for Wait<'_, K> {
    type Output = Verdict;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Verdict> {
        let Some(ticket) = self.ticket else { return Poll::Pending };
        match self.shard.visit(self.cell, |cell, now| self.check(cell, ticket, now, cx.waker())) {
            Break(verdict) => {
                self.ticket = None;
                Poll::Ready(verdict)
            }
            Continue(sleep) => {
                self.alarm.set(sleep, cx);
                Poll::Pending
            }
        }
    }
}

impl<K: Hash> Drop for Wait<'_, K> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        self.shard.visit(self.cell, |cell, now| {
            if let Some(Ending::Granted(receipt)) = cell.queue.as_mut().and_then(|queue| queue.leave(ticket))
            {
                cell.settle(receipt, self.permits, 0, now);
                cell.release(if self.is_leased { self.permits } else { 0 });
            }
        });
    }
}
