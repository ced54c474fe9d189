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
        decision::{Ask, Decision, Reason},
        queue::{Ending, Position, Ticket},
    },
};

/// A place in a key's queue. Dropping it frees the place, and any permits granted meanwhile.
pub(super) struct Waiter<'a, K: Hash> {
    shard: &'a Shard<K>,
    cell: usize,
    /// `None` once the wait is over, when the cell may be gone.
    ticket: Option<Ticket>,
    ask: &'a Ask,
    deadline: Micros,
    alarm: Alarm,
}

impl<'a, K: Hash> Waiter<'a, K> {
    pub fn new(shard: &'a Shard<K>, cell: usize, ticket: Ticket, ask: &'a Ask, max_wait: Micros) -> Self {
        Self {
            shard,
            cell,
            ticket: Some(ticket),
            ask,
            deadline: shard.clock.now() + max_wait,
            alarm: Alarm::default(),
        }
    }

    /// The decision, or how long to sleep unless woken.
    fn check(
        &self,
        cell: &mut Cell,
        ticket: Ticket,
        now: Micros,
        waker: &Waker,
    ) -> ControlFlow<Decision, Micros> {
        let due_in = cell.standing(now).wait(self.ask.permits);
        let time_left = self.deadline.saturating_sub(now);
        let queue = cell.queue.get_or_insert_default();
        match queue.position(ticket, waker) {
            Position::Ended(Ending::Granted { at, quota }) => Break(Decision::granted(at, Some(quota))),
            Position::Ended(Ending::Refused(reason)) => Break(cell.refuse(reason, self.ask, now)),
            _ if time_left == 0 => {
                queue.leave(ticket);
                Break(cell.refuse(Reason::WaitTooLong, self.ask, now))
            }
            Position::Next => Continue(due_in.map_or(time_left, |due_in| due_in.min(time_left))),
            Position::Behind => Continue(time_left),
        }
    }
}

impl<K: Hash> Future for Waiter<'_, K> {
    type Output = Decision;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Decision> {
        let Some(ticket) = self.ticket else { return Poll::Pending };
        let check = |cell: &mut Cell, now| self.check(cell, ticket, now, cx.waker());
        match self.shard.visit(self.cell, self.shard.clock.now(), check) {
            Break(decision) => {
                self.ticket = None;
                Poll::Ready(decision)
            }
            Continue(sleep) => {
                self.alarm.set(sleep, cx);
                Poll::Pending
            }
        }
    }
}

impl<K: Hash> Drop for Waiter<'_, K> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        self.shard.visit(self.cell, self.shard.clock.now(), |cell, now| {
            let ending = cell.queue.as_mut().and_then(|queue| queue.leave(ticket));
            if let Some(Ending::Granted { at, quota }) = ending {
                let remaining = quota.remaining;
                cell.refund(Receipt { at, remaining }, self.ask.permits, now);
            }
        });
    }
}
