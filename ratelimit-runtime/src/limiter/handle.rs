//! A named policy used by hand, with a key that only the handler knows.

use std::{borrow::Cow, fmt, net::IpAddr, sync::Arc};

use super::{
    admit::Admission,
    checkpoint::{Checkpoint, Stop, Target},
    claim::Claims,
    draw::Draft,
    partition::Subject,
    rate_limiter::RateLimiter,
    refuse::Surroundings,
    reservation::Reservation,
};
use crate::{
    algorithm::Quota,
    client::Address,
    error::{BuildError, Problem},
    policy::Source,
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

/// A key for a [`PolicyHandle`]: text, an address, or both as `(&str, IpAddr)`.
///
/// Both are for a key such as `Key::manual().and(Key::ip())`. Text and addresses never share a counter.
#[derive(Clone, Copy)]
pub struct ManualKey<'a> {
    text: Option<&'a str>,
    client: Option<Address>,
}

impl RateLimiter {
    /// A handle on the policy `name`. Get it at startup, where a wrong name stops the program.
    ///
    /// # Errors
    /// If there is no such policy, or it is a plan, which needs a request to choose from.
    pub fn handle(&self, name: &str) -> Result<PolicyHandle, BuildError> {
        if self.config().policy(name).is_some_and(|policy| !policy.plans.is_empty()) {
            return Err(BuildError::new([Problem::policy(name, "a plan cannot be used by hand")]));
        }
        let name = self.hold_name(name)?;
        Ok(PolicyHandle { limiter: self.clone(), target: Target::Named(name.clone()), name })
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
        Ok(Reservation::new(checkpoint.config, claims))
    }

    /// Where a key stands with the tightest limit, if there is any. Nothing is spent.
    ///
    /// # Errors
    /// If Redis is out of reach and the store is set to refuse meanwhile.
    pub async fn peek(&self, key: impl Into<ManualKey<'_>>) -> Result<Option<Quota>, Rejection> {
        let mut quotas = Vec::new();
        let Reservation { config, claims, .. } = self.claims(key.into())?;
        for claim in claims.iter().filter(|claim| !claim.limit(&config).options.report_only) {
            let outlook = claim.demand(&config).outlook(false, Freshness::Current).await;
            quotas.push(outlook.map_err(|refusal| self.unavailable(refusal))?.quota);
        }
        Ok(quotas.into_iter().min_by_key(Quota::slack))
    }

    /// Gives a key its full allowance back. Limits for everyone, and concurrency permits, stay.
    ///
    /// # Errors
    /// If Redis is out of reach.
    pub async fn reset(&self, key: impl Into<ManualKey<'_>>) -> Result<(), Rejection> {
        let (Reservation { config, claims, .. }, mut result) = (self.claims(key.into())?, Ok(()));
        for claim in
            claims.iter().filter(|claim| !matches!(claim.limit(&config).key.source, Source::Everyone))
        {
            let demand = claim.demand(&config);
            config.families.reset_retired(&demand.counter.family, claim.key);
            result = result.and(demand.reset().await);
        }
        result.map_err(|refusal| self.unavailable(refusal))
    }

    fn meet<'k>(
        &self,
        ManualKey { text, client }: ManualKey<'k>,
        cost: u64,
    ) -> (Checkpoint<'_>, Subject<'k>) {
        let (config, target) = (self.limiter.config(), Cow::Borrowed(&self.target));
        (Checkpoint { config, client, target, lifted: None }, Subject::ByHand { text, cost })
    }

    fn claims(&self, key: ManualKey<'_>) -> Result<Reservation, Rejection> {
        let ((checkpoint, ref mut subject), mut claims) = (self.meet(key, 1), Claims::new());
        match (Draft { at: &checkpoint, subject, claims: &mut claims }).draw() {
            Err(Stop::Misconfigured(rejection)) => Err(*rejection),
            _ => Ok(Reservation::new(checkpoint.config, claims)),
        }
    }

    fn unavailable(&self, refusal: Refusal) -> Rejection {
        Rejection::without_limit(&self.name, refusal.reason())
    }
}

impl<'a> From<&'a str> for ManualKey<'a> {
    fn from(text: &'a str) -> Self {
        Self { text: Some(text), client: None }
    }
}

impl<'a> From<&'a String> for ManualKey<'a> {
    fn from(text: &'a String) -> Self {
        text.as_str().into()
    }
}

impl From<IpAddr> for ManualKey<'_> {
    fn from(address: IpAddr) -> Self {
        Self { text: None, client: Some(address.into()) }
    }
}

impl<'a> From<(&'a str, IpAddr)> for ManualKey<'a> {
    fn from((text, address): (&'a str, IpAddr)) -> Self {
        Self { text: Some(text), client: Some(address.into()) }
    }
}

impl fmt::Debug for ManualKey<'_> {
    /// The text may be a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ManualKey").finish_non_exhaustive()
    }
}

impl fmt::Debug for PolicyHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PolicyHandle").field(&self.name).finish()
    }
}
