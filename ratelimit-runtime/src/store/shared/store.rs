use smallvec::SmallVec;

use super::{
    backend::{Backend, Entry, Operation, Outage, Reply},
    lines::{Lines, Turn},
    refusals::Refusals,
};
use crate::{
    algorithm::{Meter, Micros, Quota, Receipt, Usage},
    store::{
        Clock,
        claim::{Book, Claim, Denial, Grants},
        counter::{Counter, Partition},
        decision::{Ask, Decision, Mode, Reason, Refusal},
        forecast::Standing,
        queue::QueueRule,
    },
};

/// How often the first waiter asks again, since another process's release sends no word...
const CONCURRENCY_RETRY: Micros = 20_000;
/// ...and nor does a refund or a reset.
const TIMED_RETRY: Micros = 100_000;

/// What a replica does with requests while it cannot use Redis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnOutage {
    /// Enforces the same limits on counters of its own.
    #[default]
    LimitLocally,
    /// Lets every request through.
    Allow,
    /// Answers 503.
    Refuse,
}

pub(crate) struct Shared {
    backend: Box<dyn Backend>,
    pub on_outage: OnOutage,
    refusals: Refusals,
    lines: Lines,
}

type Outcome = Result<Grants, Denial>;

impl Shared {
    pub fn new(backend: impl Backend + 'static, on_outage: OnOutage) -> Self {
        // The backend keeps real time, whichever clock the limiter has.
        let clock = Clock::default();
        Self {
            backend: Box::new(backend),
            on_outage,
            refusals: Refusals::new(clock),
            lines: Lines::new(clock),
        }
    }

    pub fn is_atomic_across(&self, one: Partition, other: Partition) -> bool {
        one == other || self.backend.is_atomic_across_keys()
    }

    async fn run(&self, operation: Operation, claims: &[Claim<'_>]) -> Result<Reply, Outage> {
        let entries: SmallVec<[_; 2]> =
            claims.iter().map(|claim| entry(claim.counter, claim.key, &claim.ask)).collect();
        self.backend.start(operation, &entries).await
    }

    /// Answers for all the claims in one step. A check that passes grants nothing.
    pub async fn decide(&self, claims: &[Claim<'_>], mode: Mode) -> Result<Outcome, Outage> {
        match self.refusals.recall(claims) {
            Some(Err(denial)) => return Ok(Err(denial)),
            Some(Ok(())) if mode == Mode::Check => return Ok(Ok(Grants::new())),
            _ => {}
        }
        let operation = if mode == Mode::Spend { Operation::Spend } else { Operation::Read };
        let reply = self.run(operation, claims).await?;
        if reply.spent {
            for claim in claims {
                self.refusals.forget(claim.counter, claim.key);
            }
            return Ok(granted(claims, reply));
        }
        let denials = claims.iter().zip(&reply.readings).filter_map(|(claim, reading)| {
            let key = standing(claim, &reading.usage, reply.now);
            let fits = key.usage.fits(key.rule, key.now, claim.ask.permits);
            (!fits).then(|| denial(claim, key, Reason::LimitReached, key.wait(claim.ask.permits)))
        });
        match denials.reduce(Denial::longer) {
            Some(denial) => {
                self.refusals.remember(claims, Err(denial));
                Ok(Err(denial))
            }
            None if mode == Mode::Check => {
                self.refusals.remember(claims, Ok(()));
                Ok(Ok(Grants::new()))
            }
            // The backend refused what fits, so its answers cannot be relied on.
            None => Err(Outage),
        }
    }

    /// Spends permits, and waits for them in this process's queue if they are not there.
    pub async fn wait(
        &self,
        claim: &Claim<'_>,
        queue: &QueueRule,
        on_queued: impl FnOnce(),
    ) -> Result<Outcome, Outage> {
        let claims = std::slice::from_ref(claim);
        let permits = claim.ask.permits;
        let must_queue = self.lines.blocks_newcomers(claim);
        let mut reply = self.run(if must_queue { Operation::Read } else { Operation::Spend }, claims).await?;
        if reply.spent {
            return Ok(granted(claims, reply));
        }
        let key = only_standing(claim, &reply)?;
        if permits > key.rule.capacity {
            return Ok(Err(denial(claim, key, Reason::CostTooHigh, None)));
        }
        let mut place = match self.lines.join(claim, queue, key) {
            Ok(place) => place,
            Err(refusal) => return Ok(Err(Denial { id: claim.id, refusal, quota: Some(key.quota()) })),
        };
        on_queued();
        loop {
            let due_in = only_standing(claim, &reply)?.wait(permits);
            let turn = place.turn(due_in.map_or(CONCURRENCY_RETRY, |due_in| due_in.min(TIMED_RETRY))).await;
            if let Turn::Refused(reason) = turn {
                drop(place);
                let reply = self.run(Operation::Read, claims).await?;
                let key = only_standing(claim, &reply)?;
                return Ok(Err(denial(claim, key, reason, self.lines.wait_behind_all(claim, key))));
            }
            reply = self.run(Operation::Spend, claims).await?;
            if reply.spent {
                return Ok(granted(claims, reply));
            }
        }
    }

    pub fn refund(&self, counter: &Counter, key: Partition, ask: &Ask, receipt: Receipt) {
        self.refusals.forget(counter, key);
        drop(self.backend.start(Operation::Refund(receipt), &[entry(counter, key, ask)]));
    }

    pub async fn peek(&self, claim: &Claim<'_>) -> Result<Quota, Outage> {
        let reply = self.run(Operation::Read, std::slice::from_ref(claim)).await?;
        Ok(only_standing(claim, &reply)?.quota())
    }

    pub async fn reset(&self, claim: &Claim<'_>) -> Result<(), Outage> {
        self.run(Operation::Reset, std::slice::from_ref(claim)).await?;
        self.refusals.forget(claim.counter, claim.key);
        Ok(())
    }
}

fn entry<'a>(counter: &'a Counter, key: Partition, ask: &'a Ask) -> Entry<'a> {
    Entry { counter: &counter.name, key, ask }
}

fn standing<'a>(claim: &'a Claim<'_>, usage: &'a Usage, now: Micros) -> Standing<'a> {
    Standing { rule: &claim.ask.rule, usage, now }
}

fn only_standing<'a>(claim: &'a Claim<'_>, reply: &'a Reply) -> Result<Standing<'a>, Outage> {
    Ok(standing(claim, &reply.readings.first().ok_or(Outage)?.usage, reply.now))
}

fn granted(claims: &[Claim<'_>], reply: Reply) -> Outcome {
    let grants = claims.iter().zip(reply.readings).map(|(claim, reading)| {
        let quota = standing(claim, &reading.usage, reply.now).quota();
        let mut taken = claim.outcome(Decision::granted(reply.now, Some(quota)), Book::Shared)?;
        taken.grant.lease = reading.lease;
        Ok(taken)
    });
    grants.collect()
}

fn denial(claim: &Claim<'_>, key: Standing<'_>, reason: Reason, wait: Option<Micros>) -> Denial {
    let refusal = if claim.ask.permits > key.rule.capacity {
        Refusal::new(Reason::CostTooHigh, None)
    } else {
        Refusal::new(reason, wait)
    };
    Denial { id: claim.id, refusal, quota: Some(key.quota()) }
}
