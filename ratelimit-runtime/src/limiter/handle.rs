//! A named policy used by hand, with a key that only the handler knows.

use std::{
    borrow::Cow,
    fmt,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    admit::Admission,
    audit::Holder,
    booking::Booking,
    checkpoint::{Checkpoint, Stop, Target},
    claim::{Claim, Claims},
    compiled::Compiled,
    draw::Draft,
    manual_key::ManualKey,
    mistakes::rejection_for,
    rate_limiter::RateLimiter,
    refuse::Surroundings,
    reservation::Reservation,
    subject::{Stage, Subject},
    usage::LimitUsage,
};
use crate::{
    algorithm::Quota,
    error::BuildError,
    policy::{GLOBAL, Key, Source},
    rejection::Rejection,
    store::{Freshness, Outlook, Refusal},
};

/// One policy, for keys such as an account name in a body or the sender of a WebSocket message.
///
/// The key stands in for that of each of the policy's limits, other than those for everyone. So a
/// header's value, or the address for a per-IP limit, reaches the counter that requests use. Of keys
/// joined by [`or`](crate::Key::or), it stands in for the first that it can.
#[derive(Clone)]
pub struct PolicyHandle {
    limiter: RateLimiter,
    name: Arc<str>,
    target: Target,
}

impl RateLimiter {
    /// A handle on the policy `name`, or on the global limit as `"global"`. Get it at startup, where
    /// a wrong name stops the program.
    ///
    /// # Errors
    /// If there is no such policy, or it has a plan that reads the request. One from
    /// [`plan_for`](crate::Policy::plan_for) can be used by hand.
    pub fn handle(&self, name: &str) -> Result<PolicyHandle, BuildError> {
        let name = self.hold_name(name, Holder::Handle)?;
        self.config().setup.has_handles.store(true, Relaxed);
        let target = if *name == *GLOBAL { Target::Global } else { Target::Named(name.clone()) };
        Ok(PolicyHandle { limiter: self.clone(), target, name })
    }
}

impl PolicyHandle {
    /// Takes one permit from each of the policy's limits, and waits if one has a queue.
    ///
    /// Under [`count_if`](crate::Policy::count_if) the permits are pending until the reservation is
    /// settled or dropped.
    ///
    /// # Errors
    /// If a limit refuses. The [`Rejection`] can be returned from a handler.
    pub async fn acquire(&self, key: impl Into<ManualKey<'_>>) -> Result<Reservation, Rejection> {
        self.acquire_with_cost(key, 1).await
    }

    /// [`acquire`](Self::acquire) at a `cost`, of at least 1, to the time-based limits.
    ///
    /// # Errors
    /// If a limit refuses.
    pub async fn acquire_with_cost(
        &self,
        key: impl Into<ManualKey<'_>>,
        cost: u64,
    ) -> Result<Reservation, Rejection> {
        let ((checkpoint, ref mut subject), mut claims) = (self.meet(key.into(), cost), Claims::new());
        if let Err(stop) = checkpoint.admit(subject, &mut claims, false) {
            let mut admission = Admission::new(&checkpoint, claims, Surroundings::default());
            claims = Box::pin(admission.finish(stop, subject)).await?;
        }
        Ok(Reservation::by_hand(Booking::new(checkpoint.config, claims)))
    }

    /// Where a key stands with the tightest limit, if there is any. Nothing is spent.
    ///
    /// # Errors
    /// If Redis is out of reach and the store is set to refuse meanwhile, or the key cannot be a request's.
    pub async fn peek(&self, key: impl Into<ManualKey<'_>>) -> Result<Option<Quota>, Rejection> {
        let (Booking { config, claims, .. }, mut quotas) = (self.claims(key.into()).await?, Vec::new());
        for claim in claims.iter().filter(|claim| !claim.limit(&config).options.report_only) {
            quotas.push(self.outlook(&config, claim, Freshness::Current).await?.quota);
        }
        Ok(quotas.into_iter().min_by_key(Quota::slack))
    }

    /// Where a key stands with each limit, in the order in which they were declared. Nothing is spent.
    ///
    /// # Errors
    /// If Redis is out of reach, or the key cannot be a request's.
    pub async fn usage(&self, key: impl Into<ManualKey<'_>>) -> Result<Vec<LimitUsage>, Rejection> {
        let (Booking { config, mut claims, .. }, mut all) = (self.claims(key.into()).await?, Vec::new());
        claims.sort_by_key(|claim| claim.limit(&config).place);
        for claim in &claims {
            all.push(LimitUsage::new(
                claim.limit(&config).name(&config),
                &self.outlook(&config, claim, Freshness::Certain).await?,
            ));
        }
        Ok(all)
    }

    /// Gives a key its full allowance back. Limits for everyone, and concurrency permits, stay.
    ///
    /// # Errors
    /// If Redis is out of reach, or the key cannot be a request's: text for a limit by address,
    /// say, or for a key of two texts.
    pub async fn reset(&self, key: impl Into<ManualKey<'_>>) -> Result<(), Rejection> {
        let (Booking { config, claims, .. }, mut result) = (self.claims(key.into()).await?, Ok(()));
        for claim in
            claims.iter().filter(|claim| !matches!(claim.limit(&config).key.source, Source::Everyone))
        {
            let demand = claim.demand(&config);
            config.families.reset_others(demand.counter, claim.key, &demand.terms.rule);
            result = result.and(demand.reset().await);
        }
        result.map_err(|refusal| self.unavailable(refusal))
    }

    fn meet<'k>(
        &self,
        ManualKey { text, value, client }: ManualKey<'k>,
        weight: u64,
    ) -> (Checkpoint<'_>, Subject<'k>) {
        let (config, target) = (self.limiter.config(), Cow::Borrowed(&self.target));
        let subject = Subject { request: None, text, weight, stage: Stage::ByHand(value) };
        (Checkpoint { config, client, target, lifted: None }, subject)
    }

    /// For looking at a key's counters, or changing them.
    async fn claims(&self, key: ManualKey<'_>) -> Result<Booking, Rejection> {
        let ((checkpoint, ref mut subject), mut claims) = (self.meet(key, 1), Claims::new());
        let mut draft = Draft { at: &checkpoint, subject, claims: &mut claims };
        let mut outcome = draft.draw();
        if let Err(Stop::Plans) = outcome {
            outcome = draft.await_plans().await;
        }
        if let Err(Stop::Rejected(rejection)) = outcome {
            return Err(*rejection);
        }
        // Such counters are only ever used by hand. If they are unused, a request's were meant.
        let (config, mut is_used) = (&*checkpoint.config, false);
        let stand_ins = stand_ins(config, &claims, key);
        for claim in &stand_ins {
            is_used |= self.outlook(config, claim, Freshness::Current).await?.used > 0;
        }
        if let Some(claim) = stand_ins.first().filter(|_| !is_used) {
            let key = &claim.limit(config).key;
            let fault =
                format!("one text cannot name a request's key `{key}`. Give an address as an `IpAddr`");
            return Err(rejection_for(claim.policy(config), &fault));
        }
        Ok(Booking::new(checkpoint.config, claims))
    }

    async fn outlook(
        &self,
        config: &Compiled,
        claim: &Claim,
        freshness: Freshness,
    ) -> Result<Outlook, Rejection> {
        let outlook = claim.demand(config).outlook(false, freshness).await;
        outlook.map_err(|refusal| self.unavailable(refusal))
    }

    fn unavailable(&self, refusal: Refusal) -> Rejection {
        Rejection::without_limit(&self.name, refusal.reason())
    }
}

/// The claims in which text stands in for two texts, or where an address seems to have been meant.
fn stand_ins<'a>(config: &Compiled, claims: &'a [Claim], key: ManualKey<'_>) -> Vec<&'a Claim> {
    let (Some(text), keys) = (key.text, || claims.iter().map(|claim| &claim.limit(config).key)) else {
        return Vec::new();
    };
    let is_for_address = key.client.is_none()
        && keys().any(|key| key.find(|source| matches!(source, Source::Ip)).is_some())
        && (keys().all(|key| key.texts() == 0) || text.trim().parse::<IpAddr>().is_ok());
    let stands_in = |key: &Key| key.texts() > 1 || is_for_address && !key.is_common();
    claims.iter().filter(|claim| stands_in(&claim.limit(config).key)).collect()
}

impl fmt::Debug for PolicyHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PolicyHandle").field(&self.name).finish()
    }
}
