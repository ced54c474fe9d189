//! What one request asks of one limit, and what it got.

use std::sync::Arc;

use smallvec::SmallVec;

use super::compiled::{Compiled, CompiledLimit, CompiledPolicy, MAX_LIMITS};
use crate::store::{Demand, Grant, Partition};

pub(crate) type Claims = SmallVec<[Claim; 1]>;

/// It means something only with the config that it was drawn up under.
#[derive(Clone)]
pub(crate) struct Claim {
    pub(super) origin: Origin,
    pub(super) key: Partition,
    pub(super) permits: u64,
    pub(super) grant: Option<Grant>,
    /// Whether its permits are an estimate, which a reservation has yet to settle.
    pub(super) is_metered: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Measure {
    pub key: Partition,
    pub permits: u64,
    pub is_metered: bool,
}

#[derive(Clone)]
pub(super) enum Origin {
    /// An index into the config's limits.
    Declared(usize),
    Chosen(Arc<CompiledLimit>),
}

impl Origin {
    #[inline(always)]
    pub fn limit<'a>(&'a self, config: &'a Compiled) -> &'a CompiledLimit {
        match self {
            Self::Declared(index) => &config.limits[*index],
            Self::Chosen(limit) => limit,
        }
    }

    #[inline(always)]
    fn demand<'a>(&'a self, config: &'a Compiled, key: Partition, permits: u64) -> Demand<'a> {
        let CompiledLimit { terms, counter, shared, .. } = self.limit(config);
        let remote = shared.as_ref().and_then(|shared| Some((config.setup.remote.as_ref()?, shared)));
        Demand { terms, counter: &config.counters[*counter], remote, key, permits }
    }
}

impl Claim {
    #[inline(always)]
    pub(super) fn new(origin: Origin, Measure { key, permits, is_metered }: Measure) -> Self {
        Self { origin, key, permits, grant: None, is_metered }
    }

    #[inline(always)]
    pub(super) fn limit<'a>(&'a self, config: &'a Compiled) -> &'a CompiledLimit {
        self.origin.limit(config)
    }

    pub(super) fn policy<'a>(&self, config: &'a Compiled) -> &'a CompiledPolicy {
        &config.policies[self.limit(config).policy]
    }

    #[inline(always)]
    pub(super) fn demand<'a>(&'a self, config: &'a Compiled) -> Demand<'a> {
        self.origin.demand(config, self.key, self.permits)
    }

    pub(super) fn settle(&mut self, config: &Compiled, used: u64) {
        if let Some(grant) = &mut self.grant {
            let slots = self
                .origin
                .limit(config)
                .first_slot
                .map_or(&[][..], |first| &config.counters[first..first + MAX_LIMITS]);
            self.origin.demand(config, self.key, self.permits).settle(grant, used, slots);
        }
    }

    /// Undoes the taking, if there was any.
    pub(super) fn give_back(&mut self, config: &Compiled) {
        self.settle(config, 0);
        self.grant = None;
    }

    #[inline]
    pub(super) fn is_leased(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| grant.lease.is_some())
    }
}
