//! A short memory of refusals, so that a flood from a refused client barely reaches the backend.

use std::hash::{BuildHasher, Hash, Hasher};

use ahash::RandomState;

use crate::{
    algorithm::Micros,
    store::{
        Clock,
        claim::{Claim, Denial},
        counter::{Counter, Partition},
        lock::Lock,
    },
};

/// So also how long another process's refund or reset can go unnoticed.
const REMEMBER_FOR: Micros = 100_000;
const SLOTS: usize = 4096;

#[derive(Clone, Copy)]
struct Memory {
    /// Of all the claims together, since the wait covers them all.
    fingerprint: u64,
    at: Micros,
    /// `Ok` for a check that passed, which a refusal by another limit repeats just as often.
    outcome: Result<(), Denial>,
}

/// A fixed number of slots, chosen by the key that was refused. A newer refusal overwrites.
pub(super) struct Refusals {
    slots: Box<[Lock<Option<Memory>>]>,
    hasher: RandomState,
    clock: Clock,
}

impl Refusals {
    pub fn new(clock: Clock) -> Self {
        Self { slots: (0..SLOTS).map(|_| Lock::new(None)).collect(), hasher: RandomState::new(), clock }
    }

    #[expect(clippy::cast_possible_truncation, reason = "any bits of the hash will do")]
    fn slot(&self, counter: &Counter, key: Partition) -> &Lock<Option<Memory>> {
        &self.slots[self.hasher.hash_one((&counter.name, key)) as usize % SLOTS]
    }

    fn fingerprint(&self, claims: &[Claim<'_>]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        for claim in claims {
            (&claim.counter.name, claim.key, claim.ask.rule, claim.ask.permits, claim.id).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// A refusal is kept only if it is time that will lift it.
    pub fn remember(&self, claims: &[Claim<'_>], outcome: Result<(), Denial>) {
        let deciding = match outcome {
            Ok(()) => claims.first(),
            Err(denial) => {
                denial.refusal.retry_after().and(claims.iter().find(|claim| claim.id == denial.id))
            }
        };
        if let Some(claim) = deciding {
            let memory = Memory { fingerprint: self.fingerprint(claims), at: self.clock.now(), outcome };
            *self.slot(claim.counter, claim.key).lock() = Some(memory);
        }
    }

    pub fn recall(&self, claims: &[Claim<'_>]) -> Option<Result<(), Denial>> {
        let mut memories = claims.iter().filter_map(|claim| *self.slot(claim.counter, claim.key).lock());
        let memory = memories.find(|memory| memory.fingerprint == self.fingerprint(claims))?;
        let age = Some(self.clock.now().saturating_sub(memory.at)).filter(|age| *age < REMEMBER_FOR)?;
        Some(match memory.outcome {
            Ok(()) => Ok(()),
            Err(denial) => Err(Denial { refusal: denial.refusal.after(age)?, ..denial }),
        })
    }

    pub fn forget(&self, counter: &Counter, key: Partition) {
        *self.slot(counter, key).lock() = None;
    }
}
