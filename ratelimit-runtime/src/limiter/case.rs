//! One client's keys in one policy, for looking at them or acting on them outside a request.

use std::time::Duration;

use super::{
    checkpoint::Checkpoint,
    claim::{Claim, Claims},
    label::TypedKey,
    snapshot::Snapshot,
    subject::Subject,
    usage::LimitUsage,
};
use crate::{
    algorithm::{Quota, micros},
    error::OverrideError,
    policy::{Override, Source},
    store::{Change, Freshness, Outlook, Reason, Refusal},
};

const LONGEST_BLOCK: Duration = Duration::from_secs(366 * 86_400);

pub(crate) struct Case {
    pub(super) config: Snapshot,
    pub(super) claims: Claims,
    /// Stand-ins for what plans may have chosen, where there is no caller to ask them about.
    pub(super) planned: Vec<Claim>,
    /// With their policy's index. These are what rulings are about.
    pub(super) keys: Vec<(usize, TypedKey)>,
    /// Whether all the key's limits are such.
    pub(super) is_blind: bool,
}

impl Case {
    /// Everyone's key is meant only where a policy has no other, and an address only if one was given or
    /// nothing else can be.
    pub(super) fn of_claims(at: &Checkpoint<'_>, claims: Claims, subject: &mut Subject<'_>) -> Self {
        let config = at.config.clone();
        let is_own =
            |claim: &Claim| !claim.limit(&config).is_common || config.has_only_common(claim.policy(&config));
        let is_given = |claim: &Claim| at.client.is_some() || !claim.limit(&config).key.needs_address();
        let has_given = claims.iter().any(|claim| is_own(claim) && is_given(claim));
        let key = |claim: &Claim| {
            let limit = claim.limit(&config);
            (limit.policy, TypedKey { key: claim.key, label: at.label(claim, subject) })
        };
        let keys =
            claims.iter().filter(|claim| is_own(claim) && (is_given(claim) || !has_given)).map(key).collect();
        Self { config, claims, planned: Vec::new(), keys, is_blind: false }
    }

    pub async fn under_overrides(mut self) -> Self {
        self.config.share_rulings().await;
        self.config.apply_overrides(&mut self.claims);
        self
    }

    pub(super) async fn outlook(&self, claim: &Claim, freshness: Freshness) -> Result<Outlook, Refusal> {
        let outlook = claim.demand(&self.config).outlook(false, freshness).await?;
        let Some(bar) = self.config.bar(claim) else { return Ok(outlook) };
        let more_in = bar.retry_after().max(outlook.refusal.and_then(|it| it.retry_after()));
        let quota = Quota { remaining: 0, more_in, ..outlook.quota };
        Ok(Outlook { quota, resets_in: outlook.resets_in.max(bar.wait), refusal: Some(bar), ..outlook })
    }

    pub async fn usage(mut self) -> Result<Vec<LimitUsage>, Refusal> {
        self.claims.sort_by_key(|claim| claim.limit(&self.config).place);
        let mut all = Vec::new();
        for claim in &self.claims {
            let name = claim.limit(&self.config).name(&self.config);
            all.push(LimitUsage::new(name, &self.outlook(claim, Freshness::Certain).await?));
        }
        Ok(all)
    }

    pub async fn reset(self) -> Result<(), Refusal> {
        let (config, mut result) = (&*self.config, self.rule(&Change::Pardon).await);
        for claim in self
            .claims
            .iter()
            .chain(&self.planned)
            .filter(|claim| !matches!(claim.limit(config).key.source, Source::Everyone))
        {
            let demand = claim.demand(config);
            config.families.reset_others(demand.counter, claim.key, &demand.terms.rule);
            result = result.and(demand.reset().await);
        }
        result
    }

    pub async fn block(self, time: Duration) -> Result<(), Refusal> {
        self.rule(&Change::Block { until: self.config.setup.now() + micros(time.min(LONGEST_BLOCK)) }).await
    }

    pub async fn clear_overrides(self) -> Result<(), Refusal> {
        self.rule(&Change::ClearOverrides).await
    }

    /// It is for the first of the keys that has a limit of its name, or for all if it lifts every limit.
    pub async fn set_override(mut self, wanted: Override) -> Result<(), OverrideError> {
        self.claims.sort_by_key(|claim| claim.limit(&self.config).place);
        let is_own = |claim: &&Claim| self.keys.iter().any(|(_, it)| it.key == claim.key);
        let is_named = |claim: &&Claim| {
            let own = claim.limit(&self.config).options.name.as_deref();
            wanted.name.as_deref().is_none_or(|name| own.is_some_and(|own| own.eq_ignore_ascii_case(name)))
        };
        let target = self.claims.iter().filter(is_own).find(is_named);
        let limits = target.map(|claim| claim.limit(&self.config)).into_iter();
        let numbers = self.config.numbers(wanted.clone(), (!self.is_blind).then_some(limits))?;
        if let Some(key) =
            target.map(|claim| claim.key).filter(|_| numbers.count.is_some() || numbers.limit.is_some())
        {
            self.keys.retain(|(_, it)| it.key == key);
        }
        self.rule(&Change::Override(numbers)).await.map_err(|_| OverrideError::StoreUnavailable)
    }

    /// What other replicas have ruled comes first, or there might seem to be nothing to change.
    async fn rule(&self, change: &Change) -> Result<(), Refusal> {
        let (mut is_shared, mut has_changed) = (self.config.share_rulings().await, false);
        for (policy, TypedKey { key, label, .. }) in &self.keys {
            has_changed |= self.config.rule(*policy, *key, label.clone(), change.clone());
        }
        if has_changed {
            is_shared = self.config.share_rulings().await;
        }
        // With only local limits there is no store to be without.
        let is_local = !has_changed
            && self
                .claims
                .iter()
                .chain(&self.planned)
                .all(|claim| claim.limit(&self.config).shared.is_none());
        if is_shared || is_local { Ok(()) } else { Err(Refusal::new(Reason::StoreUnavailable, None)) }
    }
}
