//! Applies bans, blocks and overrides to a request's claims, and bans those who go over a limit.

use smallvec::SmallVec;

use super::{
    checkpoint::{Checkpoint, Stop},
    claim::{Claim, Claims},
    compiled::Compiled,
    overrides,
    subject::Subject,
};
use crate::{
    algorithm::Micros,
    store::{Change, Label, Numbers, Partition, Reason, Refusal, Ruling, Whose},
};

impl Compiled {
    #[inline(always)]
    fn has_rulings(&self) -> bool {
        !self.setup.rulings.is_empty() || self.overrides.get().is_some()
    }

    /// For claims that were just drawn up.
    #[inline(always)]
    pub(super) fn consult_rulings(&self, claims: &mut Claims) -> Result<(), Stop> {
        if self.setup.remote.is_some() && self.must_hear_first(claims) {
            return Err(Stop::Rulings);
        }
        if self.has_rulings() {
            self.apply_overrides(claims);
            return self.find_bar(claims);
        }
        Ok(())
    }

    /// A call for a shared limit brings word of new rulings. A request that may make none asks by itself.
    #[inline(never)]
    fn must_hear_first(&self, claims: &[Claim]) -> bool {
        let is_declared = |claim: &Claim| {
            self.overrides.get().is_some_and(|it| it.contains_key(&(claim.limit(self).policy, claim.key)))
        };
        let is_ruled = |claim: &Claim| self.ruling(claim, |_| ()).is_some() || is_declared(claim);
        let is_ruled = self.has_rulings() && claims.iter().any(is_ruled);
        let is_all_local = || {
            claims.iter().all(|it| it.limit(self).shared.is_none())
                && claims.iter().any(|it| !it.limit(self).is_shadow)
        };
        (is_ruled || is_all_local())
            && self.setup.remote.as_ref().is_some_and(|remote| remote.refresh_rulings() && is_ruled)
    }

    fn ruling<R>(&self, claim: &Claim, read: impl FnOnce(&Ruling) -> R) -> Option<R> {
        (!self.setup.rulings.is_empty())
            .then(|| self.setup.rulings.read(&claim.policy(self).name, claim.key, read))?
    }

    /// Says whether any claim has changed. Those have given their permits back.
    #[inline(never)]
    pub(super) fn apply_overrides(&self, claims: &mut Claims) -> bool {
        if !self.has_rulings() && claims.iter().all(|claim| claim.limit(self).overridden.is_none()) {
            return false;
        }
        let (now, mut has_changed) = (self.setup.now(), false);
        self.setup.rulings.sweep(now);
        let mut keys: SmallVec<[(usize, Partition); 2]> =
            claims.iter().map(|it| (it.limit(self).policy, it.key)).collect();
        keys.dedup();
        for whose @ (policy, key) in keys {
            let mut all: Vec<Numbers> =
                self.overrides.get().and_then(|it| Some(it.get(&whose)?.1.clone())).unwrap_or_default();
            self.setup
                .rulings
                .read(&self.policies[policy].name, key, |it| all.extend_from_slice(&it.overrides));
            all.retain(|numbers| numbers.holds_at(now));
            has_changed |= overrides::apply(self, claims, whose, &all);
        }
        has_changed
    }

    /// The claim that is named can wait if any can.
    pub(super) fn find_bar(&self, claims: &[Claim]) -> Result<(), Stop> {
        let barred = claims
            .iter()
            .enumerate()
            .filter_map(|(index, claim)| Some((index, claim.limit(self), self.bar(claim)?)));
        let worst = barred.max_by_key(|(_, limit, refusal)| {
            (!limit.options.report_only, refusal.wait, limit.terms.has_queue())
        });
        worst.map_or(Ok(()), |(index, _, refusal)| Err(Stop::Refused(index, refusal)))
    }

    pub(super) fn bar(&self, claim: &Claim) -> Option<Refusal> {
        let bar = self.ruling(claim, |ruling| ruling.bar)?;
        let wait = bar.until.checked_sub(self.setup.now()).filter(|wait: &Micros| *wait > 0)?;
        Some(Refusal::new(if bar.is_ban { Reason::Banned } else { Reason::Blocked }, Some(wait)))
    }

    /// Whether the claim's key is banned for an offence from about `time` on.
    pub(super) fn is_banned_since(&self, claim: &Claim, time: Micros) -> bool {
        // Each reply can correct our idea of the remote store's clock a little.
        const CLOCK_ERROR: Micros = 100_000;
        self.ruling(claim, |it| it.bar.is_ban && it.bar.last_offence + CLOCK_ERROR >= time) == Some(true)
    }

    pub(super) fn rule(&self, policy: usize, key: Partition, label: Label, change: Change) -> bool {
        self.setup.rulings.change(
            Whose { policy: self.policies[policy].name.to_string(), key },
            label,
            change,
        )
    }

    /// Trades rulings with the other replicas, and says whether that was done in time.
    pub(super) async fn share_rulings(&self) -> bool {
        match &self.setup.remote {
            Some(remote) => remote.exchange_rulings().await,
            None => true,
        }
    }

    pub(super) async fn await_rulings(&self) {
        if let Some(remote) = &self.setup.remote {
            remote.await_rulings().await;
        }
    }
}

impl Checkpoint<'_> {
    /// Bans a claim's key, if its limit bans and that is what the `refusal` is for.
    pub(super) async fn note_offence(&self, claim: &Claim, refusal: &Refusal, subject: &mut Subject<'_>) {
        let (config, limit) = (&*self.config, claim.limit(&self.config));
        let is_offence = || match refusal.reason {
            _ if refusal.is_provisional => false,
            // Another limit refused, or this request would have queued.
            Reason::LimitReached => {
                !limit.terms.has_queue() || refusal.wait.is_none_or(|wait| wait > limit.terms.queue.max_wait)
            }
            // Others may have filled the room.
            Reason::QueueFull => config.setup.waiting_room.enter(self.client_group()).is_some(),
            reason => reason == Reason::WaitTooLong,
        };
        if let Some(bans) = limit.options.bans.clone().filter(|_| is_offence() && config.bar(claim).is_none())
            && config.rule(
                limit.policy,
                claim.key,
                self.label(claim, subject),
                Change::Offend { at: config.setup.now(), bans },
            )
        {
            // Another replica may know of earlier offences.
            config.share_rulings().await;
        }
    }
}
