//! Permits that this process takes ahead for a busy key, and spends with no call.
//!
//! The backend sets them aside, so nobody else can have them. What is spent goes to it as a charge
//! with its true date, and each renewal says anew how many to set aside. If none comes, the
//! backend counts them all as spent.

use super::lineup::Shared;
use crate::algorithm::{Micros, Rule};

/// A process holds at most this part of a limit, and so nothing of a small one.
const SHARE: u64 = 100;
/// Demand is halved this often.
const HALF_LIFE: Micros = 500_000;
/// Fewer requests than this are cheaper to ask for one by one.
const BUSY: u64 = 4;
/// Unused permits go back at the second renewal, which the backend's task is up to 100 ms late for.
const RENEW_AFTER: Micros = 350_000;
/// From when they were asked for. The backend keeps them twice as long.
const GOOD_FOR: Micros = 1_000_000;

/// What a renewal tells the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Renewal {
    /// What it has set aside so far, and when by its clock it counts that as spent.
    pub held: u64,
    pub expiry: Micros,
    /// Of those, how many may yet be spent. It must go on holding them.
    pub kept: u64,
}

/// For one limit of one key. Times are by our clock.
pub(super) struct Ahead {
    pub limit: Shared,
    left: u64,
    good_until: Micros,
    held: u64,
    expiry: Micros,
    demand: Demand,
    phase: Phase,
    asked_at: Micros,
    /// The key is near its limit, and has none taken ahead until then.
    paused_until: Micros,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Settled,
    /// The backend's task has been told that a renewal is due.
    Due,
    Asked {
        kept: u64,
    },
}

#[derive(Default)]
struct Demand {
    requests: u64,
    permits: u64,
    halved_at: Micros,
    last_at: Micros,
}

impl Demand {
    fn decay(&mut self, now: Micros) {
        if now >= self.halved_at + HALF_LIFE {
            let halvings = ((now - self.halved_at) / HALF_LIFE).min(63);
            (self.requests, self.permits, self.halved_at) =
                (self.requests >> halvings, self.permits >> halvings, now);
        }
    }
}

impl Ahead {
    /// How long after it sets permits aside the backend counts them as spent.
    pub const LIFETIME: Micros = 2 * GOOD_FOR;

    pub fn suits(rule: &Rule) -> bool {
        rule.is_timed() && rule.capacity >= 2 * SHARE
    }

    pub fn new(limit: Shared) -> Self {
        let (demand, phase) = (Demand::default(), Phase::Settled);
        Self {
            limit,
            left: 0,
            good_until: 0,
            held: 0,
            expiry: 0,
            demand,
            phase,
            asked_at: 0,
            paused_until: 0,
        }
    }

    /// Notes a request, and says whether its permits are here. They are good only under the limits they were taken for.
    pub fn covers(&mut self, limit: &Shared, permits: u64, now: Micros) -> bool {
        if self.limit != *limit {
            self.limit = limit.clone();
            self.give_up(now);
        }
        self.demand.decay(now);
        if permits <= limit.rule().capacity / SHARE {
            let Demand { requests, permits: all, last_at, .. } = &mut self.demand;
            (*requests, *all, *last_at) = (*requests + 1, *all + permits, now);
        }
        now < self.good_until && permits <= self.left
    }

    pub fn spend(&mut self, permits: u64) {
        self.left -= permits;
    }

    /// For permits that were spent since the last renewal.
    pub fn refund(&mut self, permits: u64) {
        self.left = self.held.min(self.left + permits);
    }

    /// Has all that is held go back, and takes no more for a while.
    pub fn give_up(&mut self, now: Micros) {
        (self.good_until, self.paused_until) = (0, now + HALF_LIFE);
    }

    pub fn is_in_use(&self) -> bool {
        self.held > 0 || matches!(self.phase, Phase::Asked { .. })
    }

    /// About two seconds' worth at most.
    fn target(&self, now: Micros) -> u64 {
        let Demand { requests, permits, last_at, .. } = self.demand;
        let is_busy = requests >= BUSY && last_at >= self.asked_at && now >= self.paused_until;
        if is_busy { (2 * permits).min(self.limit.rule().capacity / SHARE) } else { 0 }
    }

    fn is_due(&self, now: Micros) -> bool {
        let is_stale = now >= self.good_until || now >= self.asked_at + RENEW_AFTER;
        self.held > 0 && is_stale || self.left <= self.held / 2 && self.target(now) > self.left
    }

    /// Whether the backend's task must be told that a renewal is due.
    pub fn falls_due(&mut self, now: Micros) -> bool {
        let falls_due = self.phase == Phase::Settled && self.is_due(now);
        if falls_due {
            self.phase = Phase::Due;
        }
        falls_due
    }

    pub fn is_to_renew(&self, now: Micros) -> bool {
        self.phase == Phase::Due || self.phase == Phase::Settled && self.is_due(now)
    }

    /// The renewal and how many permits it asks for in all, if one is due.
    pub fn renew(&mut self, now: Micros) -> Option<(Renewal, u64)> {
        if !self.is_to_renew(now) {
            return None;
        }
        self.demand.decay(now);
        let target = self.target(now);
        self.left = if now < self.good_until { self.left.min(target) } else { 0 };
        if self.held + target == 0 {
            self.phase = Phase::Settled;
            return None;
        }
        (self.phase, self.asked_at) = (Phase::Asked { kept: self.left }, now);
        Some((Renewal { held: self.held, expiry: self.expiry, kept: self.left }, target))
    }

    /// The backend now holds this many, since its time `at`. With no answer, none can be relied on.
    pub fn renewed(&mut self, answer: Option<(u64, Micros)>, is_far_from_limit: bool, now: Micros) {
        let Phase::Asked { kept } = std::mem::replace(&mut self.phase, Phase::Settled) else { return };
        let (held, at) = answer.unwrap_or_default();
        self.left = (self.left + held).saturating_sub(kept).min(held);
        (self.held, self.expiry) = (held, at + Self::LIFETIME);
        if !is_far_from_limit {
            self.give_up(now);
        } else if self.asked_at >= self.paused_until {
            self.good_until = self.asked_at + GOOD_FOR;
        }
    }
}
