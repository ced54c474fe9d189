//! What checkpoints leave in a request for those further in. Each extension costs an allocation,
//! so there is one.

use std::{mem, ptr};

use axum::http::{Extensions, HeaderMap};

use super::{future::Settlement, relay::Relay};
use crate::{
    client::Address,
    limiter::{Booking, Bookings, Checkpoint, Claims, Lifts, Reservation, Snapshot, Target},
};

#[derive(Clone, Default)]
pub(super) struct RequestContext {
    /// Of the innermost limiter, in which a handler's names resolve.
    pub config: Option<Snapshot>,
    outer_configs: Vec<Snapshot>,
    /// As that limiter sees it, if its layer had to find out.
    client: Option<Address>,
    /// What was taken under `config` stays here, until a response or a wait needs it in `shared`.
    claims: Claims,
    shared: Option<Bookings>,
    /// A global limit or a group's policy was enforced, so no nearer declaration was seen.
    pub global_applied: bool,
    pub group_applied: bool,
    has_quota_writer: bool,
}

impl RequestContext {
    #[inline]
    pub fn of(extensions: &Extensions) -> Option<&Self> {
        extensions.get()
    }

    #[inline]
    pub fn of_mut(extensions: &mut Extensions) -> &mut Self {
        extensions.get_or_insert_default()
    }

    #[inline]
    pub fn has_passed(&self, config: &Snapshot) -> bool {
        self.config.iter().chain(&self.outer_configs).any(|passed| passed.is_of_same_limiter(config))
    }

    /// Notes a limiter's layer.
    #[inline]
    pub fn enter(&mut self, config: Snapshot, client: Option<Address>) {
        if !self.claims.is_empty() {
            self.share();
        }
        self.client = client;
        if let Some(former) = self.config.replace(config) {
            self.outer_configs.push(former);
        }
    }

    #[inline]
    pub fn client(&self, headers: &HeaderMap, extensions: &Extensions) -> Option<Address> {
        self.client.or_else(|| self.config.as_ref()?.resolver.client(headers, extensions))
    }

    /// Shadow limits have pending permits, so a booking with any is shared.
    #[inline]
    pub fn lift(&self, lifts: Lifts) {
        if let Some(shared) = &self.shared {
            shared.lock().iter_mut().for_each(|booking| booking.lift(lifts));
        }
    }

    /// Middleware may send a request again after a wait that came to nothing.
    #[inline]
    pub fn has_given_up(&self) -> bool {
        self.shared.as_ref().is_some_and(|shared| shared.lock().iter().any(Booking::has_given_up))
    }

    /// Notes what a checkpoint took, and returns what that leaves for it to do on the way back.
    ///
    /// The outermost checkpoint with quota headers writes them for all, as late as can be.
    #[inline(always)]
    pub fn record(
        &mut self,
        checkpoint: Checkpoint<'_>,
        claims: Claims,
        relay: Option<Relay>,
    ) -> Option<Settlement> {
        let awaits_response = checkpoint.awaits_response(&claims) || relay.is_some();
        let Checkpoint { config, client, .. } = checkpoint;
        let writes_quota = config.quota_headers.is_some() && !mem::replace(&mut self.has_quota_writer, true);
        let is_layer = matches!(*checkpoint.target, Target::Global);
        if checkpoint.lifted.is_none() {
            self.global_applied |= is_layer && config.has_global();
            self.group_applied |= matches!(*checkpoint.target, Target::Named(_));
        }
        if !awaits_response && !writes_quota && self.shared.is_none() {
            if is_layer && self.config.is_none() {
                (self.config, self.client, self.claims) = (Some(config), client, claims);
                return None;
            } else if self.config.as_ref().is_some_and(|own| ptr::eq(&raw const **own, &raw const *config)) {
                self.claims.extend(claims);
                return None;
            }
        }
        if is_layer {
            self.enter(config.clone(), client);
        }
        let shared = self.share();
        let index = Booking::new(config, claims).add_to(shared);
        (awaits_response || writes_quota).then(|| Settlement::new(shared.clone(), index, writes_quota, relay))
    }

    /// `None` if the request has met no limiter.
    pub fn reservation(&mut self) -> Option<Reservation> {
        let (config, shared) = (self.config.clone(), self.share().clone());
        if shared.lock().is_empty() {
            Booking::new(config?, Claims::new()).add_to(&shared);
        }
        Some(Reservation::of_request(shared))
    }

    #[inline]
    pub fn share(&mut self) -> &Bookings {
        let shared = self.shared.get_or_insert_default();
        if let Some(config) = self.config.as_ref().filter(|_| !self.claims.is_empty()) {
            Booking::new(config.clone(), mem::take(&mut self.claims)).add_to(shared);
        }
        shared
    }
}
