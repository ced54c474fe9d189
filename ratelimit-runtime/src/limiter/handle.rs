//! A named policy used by hand, with a key that only the handler knows.

use std::{
    borrow::Cow,
    fmt,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    admit::Admission,
    audit::Holder,
    booking::Booking,
    case::Case,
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
    error::{BuildError, OverrideError},
    policy::{GLOBAL, Key, Override, Source},
    rejection::Rejection,
    store::{Freshness, Refusal},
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
        let (standing, mut quotas) = (self.standing(key.into()).await?, Vec::new());
        for claim in standing.claims.iter().filter(|claim| !claim.limit(&standing.config).options.report_only)
        {
            quotas.push(
                standing.outlook(claim, Freshness::Current).await.map_err(|it| self.unavailable(it))?.quota,
            );
        }
        Ok(quotas.into_iter().min_by_key(Quota::slack))
    }

    /// Where a key stands with each limit, in the order in which they were declared. Nothing is spent.
    ///
    /// # Errors
    /// If Redis is out of reach, or the key cannot be a request's.
    pub async fn usage(&self, key: impl Into<ManualKey<'_>>) -> Result<Vec<LimitUsage>, Rejection> {
        self.standing(key.into()).await?.usage().await.map_err(|refusal| self.unavailable(refusal))
    }

    /// Gives a key its full allowance back, and lifts any ban or block. Limits for everyone, and concurrency permits, stay.
    ///
    /// # Errors
    /// If Redis is out of reach, or the key cannot be a request's: text for a limit by address,
    /// say, or for a key of two texts.
    pub async fn reset(&self, key: impl Into<ManualKey<'_>>) -> Result<(), Rejection> {
        let case = self.case(key.into()).await?;
        case.reset().await.map_err(|refusal| self.unavailable(refusal))
    }

    /// Refuses a key's requests for a `time` of up to 366 days, or until it is [`reset`](Self::reset).
    /// Those that a queue can hold for so long wait.
    ///
    /// It never shortens a ban or an earlier block. It is for everyone only if all the policy's limits are.
    ///
    /// # Errors
    /// If the key cannot be a request's or has no limit of its own, or Redis is out of reach. In that last case the block holds in this process, and
    /// reaches the others later.
    pub async fn block(&self, key: impl Into<ManualKey<'_>>, time: Duration) -> Result<(), Rejection> {
        let case = self.case(key.into()).await?;
        if let Some(policy) = case.config.policy_index(&self.name).filter(|_| case.keys.is_empty()) {
            return Err(rejection_for(
                &case.config.policies[policy],
                &"a caller with no limit of their own cannot be blocked",
            ));
        }
        case.block(time).await.map_err(|refusal| self.unavailable(refusal))
    }

    /// Gives a key other numbers, in place of any earlier override for the same limit.
    ///
    /// # Errors
    /// If it matches none of the key's limits, or its numbers are impossible.
    pub async fn set_override(
        &self,
        key: impl Into<ManualKey<'_>>,
        numbers: Override,
    ) -> Result<(), OverrideError> {
        self.case(key.into()).await.map_err(|_| OverrideError::WrongKey)?.set_override(numbers).await
    }

    /// Removes a key's overrides, other than a config's.
    ///
    /// # Errors
    /// As for [`block`](Self::block).
    pub async fn clear_overrides(&self, key: impl Into<ManualKey<'_>>) -> Result<(), Rejection> {
        self.case(key.into()).await?.clear_overrides().await.map_err(|refusal| self.unavailable(refusal))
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

    /// The key's claims under its overrides.
    async fn standing(&self, key: ManualKey<'_>) -> Result<Case, Rejection> {
        Ok(self.case(key).await?.under_overrides().await)
    }

    async fn case(&self, key: ManualKey<'_>) -> Result<Case, Rejection> {
        let ((checkpoint, ref mut subject), mut claims) = (self.meet(key, 1), Claims::new());
        let mut draft = Draft { at: &checkpoint, subject, claims: &mut claims };
        let mut outcome = draft.draw();
        if let Err(Stop::Plans) = outcome {
            outcome = draft.await_plans().await;
        }
        if let Err(Stop::Rejected(rejection)) = outcome {
            return Err(*rejection);
        }
        let case = Case::of_claims(&checkpoint, claims, subject);
        // Such counters are only ever used by hand. If they are unused, a request's were meant.
        let (stand_ins, mut is_used) = (stand_ins(&case.config, &case.claims, key), false);
        for claim in &stand_ins {
            is_used |=
                case.outlook(claim, Freshness::Current).await.map_err(|it| self.unavailable(it))?.used > 0;
        }
        if let Some(claim) = stand_ins.first().filter(|_| !is_used) {
            let key = &claim.limit(&case.config).key;
            let fault =
                format!("one text cannot name a request's key `{key}`. Give an address as an `IpAddr`");
            return Err(rejection_for(claim.policy(&case.config), &fault));
        }
        Ok(case)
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
