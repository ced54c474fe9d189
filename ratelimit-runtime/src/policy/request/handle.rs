//! A named policy used by hand, with a key that only the handler knows.

use std::{fmt, net::IpAddr, sync::Arc};

use super::{
    admission::Admission,
    bill::Bill,
    check::Check,
    choices::Choices,
    order::{Order, Purpose, Target},
};
use crate::{
    algorithm::Quota,
    policy::{
        address::Address,
        limiter::RateLimiter,
        partition::Subject,
        problem::{BuildError, Problem},
        rejection::Rejection,
        settings::Settings,
    },
    store::Refusal,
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
}

/// A key for a [`PolicyHandle`]: text, an address, or both as `(&str, IpAddr)`.
///
/// Both are for a key such as `Key::manual().and(Key::ip())`. Text and addresses never share a counter.
#[derive(Clone, Copy)]
pub struct ManualKey<'a> {
    text: Option<&'a str>,
    client: Option<Address>,
}

/// Permits that were taken by hand. Dropping it releases those of concurrency limits.
#[must_use = "a concurrency permit is released as soon as it is dropped"]
pub struct Reservation(Admission);

impl RateLimiter {
    /// A handle on the policy `name`. Get it at startup, where a wrong name stops the program.
    ///
    /// # Errors
    /// If there is no such policy, or it is a plan, which needs a request to choose from.
    pub fn handle(&self, name: &str) -> Result<PolicyHandle, BuildError> {
        if self.settings().policies.get(name).is_some_and(|policy| !policy.plans.is_empty()) {
            return Err(BuildError::new([Problem::policy(name, "a plan cannot be used by hand")]));
        }
        let name = self.hold_name(name)?;
        Ok(PolicyHandle { limiter: self.clone(), name })
    }
}

impl PolicyHandle {
    /// Takes one permit from each of the policy's limits, and waits if one has a queue.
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
        let (settings, order) = (self.limiter.settings().share(), self.order(cost));
        let subject = key.into().subject();
        Check { settings: &settings, order: &order, subject }.run(Choices::default()).await.map(Reservation)
    }

    /// Where a key stands with the tightest limit, if there is any. Nothing is spent.
    ///
    /// # Errors
    /// If Redis is out of reach and the store is set to refuse meanwhile.
    pub async fn peek(&self, key: impl Into<ManualKey<'_>>) -> Result<Option<Quota>, Rejection> {
        let settings = self.limiter.settings().share();
        let mut quotas = Vec::new();
        for claim in &self.bill(&settings, key.into())?.claims {
            quotas.push(settings.store.peek(claim).await.map_err(|refusal| self.unavailable(refusal))?);
        }
        Ok(quotas.into_iter().min_by_key(Quota::slack))
    }

    /// Gives a key its full allowance back. Limits for everyone, and concurrency permits, stay.
    ///
    /// # Errors
    /// If Redis is out of reach.
    pub async fn reset(&self, key: impl Into<ManualKey<'_>>) -> Result<(), Rejection> {
        let settings = self.limiter.settings().share();
        let bill = self.bill(&settings, key.into())?;
        let mut result = Ok(());
        for claim in bill.claims.iter().chain(&bill.trials).filter(|claim| !claim.common) {
            result = result.and(settings.store.reset(claim).await);
        }
        result.map_err(|refusal| self.unavailable(refusal))
    }

    fn order(&self, cost: u64) -> Order {
        Order { target: Target::Named(self.name.clone()), purpose: Purpose::ByHand { cost }, ahead: None }
    }

    fn bill<'a>(&self, settings: &'a Settings, key: ManualKey<'_>) -> Result<Bill<'a>, Rejection> {
        let order = self.order(1);
        let mut bill = Bill::new(settings, order.purpose);
        bill.add_limits(&order.target, &[], &mut key.subject())?;
        Ok(bill)
    }

    fn unavailable(&self, refusal: Refusal) -> Rejection {
        Rejection::without_limit(&self.name, refusal.reason())
    }
}

impl Reservation {
    /// Gives the permits back, as if they had not been taken: for a login that succeeded, say.
    pub fn refund(self) {
        self.0.refund();
    }
}

impl<'a> ManualKey<'a> {
    fn subject(self) -> Subject<'a> {
        Subject { request: None, client: self.client, text: self.text }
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

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").finish_non_exhaustive()
    }
}
