//! A short memory of refusals, so that a flood from a refused client barely reaches the backend.

use std::hash::{BuildHasher, Hash, Hasher};

use ahash::RandomState;

use crate::{
    algorithm::Micros,
    store::{
        Clock,
        claim::{Claim, Denial},
        counter::Partition,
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
    denial: Denial,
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
    fn slot(&self, key: Partition) -> &Lock<Option<Memory>> {
        &self.slots[self.hasher.hash_one(key) as usize % SLOTS]
    }

    fn fingerprint(&self, claims: &[Claim<'_>]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        for claim in claims {
            (&claim.counter.name, claim.key, claim.ask.rule, claim.ask.permits, claim.id).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Keeps a refusal that only time can lift.
    pub fn remember(&self, claims: &[Claim<'_>], denial: Denial) {
        if let Some(refused) = claims.iter().find(|claim| claim.id == denial.id)
            && denial.refusal.retry_after().is_some()
        {
            *self.slot(refused.key).lock() =
                Some(Memory { fingerprint: self.fingerprint(claims), at: self.clock.now(), denial });
        }
    }

    pub fn recall(&self, claims: &[Claim<'_>]) -> Option<Denial> {
        let mut memories = claims.iter().filter_map(|claim| *self.slot(claim.key).lock());
        let memory = memories.find(|memory| memory.fingerprint == self.fingerprint(claims))?;
        let age = self.clock.now().saturating_sub(memory.at);
        let refusal = memory.denial.refusal.after(age).filter(|_| age < REMEMBER_FOR)?;
        Some(Denial { refusal, ..memory.denial })
    }

    pub fn forget(&self, key: Partition) {
        *self.slot(key).lock() = None;
    }
}
