//! What checkpoints leave in a request for those further in. Each extension costs an allocation,
//! so there is one.

use std::{mem, sync::Arc};

use axum::http::{Extensions, HeaderMap};

use super::future::Settlement;
use crate::{
    client::Address,
    limiter::{Lifts, Reservation, SharedReservation, Snapshot},
    lock::Lock,
};

pub(super) struct RequestContext {
    /// Of the innermost limiter, in which a handler's names resolve.
    pub config: Option<Snapshot>,
    outer_configs: Vec<Snapshot>,
    /// As that limiter sees it, if its layer had to find out.
    client: Option<Address>,
    /// It moves to `shared`, at the price of an allocation, when a response or a wait needs it.
    reservation: Reservation,
    shared: Option<SharedReservation>,
    /// A layer applied its global limit without knowing of any nearer declaration.
    pub global_applied: bool,
    /// A group applied its policy without knowing of any nearer declaration.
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
        extensions.get_or_insert_with(|| Self {
            config: None,
            outer_configs: Vec::new(),
            client: None,
            reservation: Reservation::empty(),
            shared: None,
            global_applied: false,
            group_applied: false,
            has_quota_writer: false,
        })
    }

    #[inline]
    pub fn has_passed(&self, config: &Snapshot) -> bool {
        self.config.iter().chain(&self.outer_configs).any(|passed| passed.is_of_same_limiter(config))
    }

    /// Notes a limiter's layer.
    #[inline]
    pub fn enter(&mut self, config: Snapshot, client: Option<Address>) {
        self.client = client;
        if let Some(former) = self.config.replace(config) {
            self.outer_configs.push(former);
        }
    }

    #[inline]
    pub fn client(&self, headers: &HeaderMap, extensions: &Extensions) -> Option<Address> {
        self.client.or_else(|| self.config.as_ref()?.resolver.client(headers, extensions))
    }

    /// Shadow limits have pending permits, so a reservation with any is shared.
    #[inline]
    pub fn lift(&self, lifts: Lifts) {
        if let Some(shared) = &self.shared {
            shared.lock().lift(lifts);
        }
    }

    /// Adds what a checkpoint took, and returns what that leaves for it to do on the way back.
    ///
    /// The outermost checkpoint that `has_quota_headers` writes them for all, as late as can be.
    #[inline]
    pub fn record(&mut self, taken: Reservation, has_quota_headers: bool) -> Option<Settlement> {
        let writes_quota = has_quota_headers && !mem::replace(&mut self.has_quota_writer, true);
        let awaits_response = writes_quota || taken.awaits_response();
        let claims = match &self.shared {
            Some(shared) => shared.lock().append(taken),
            None => self.reservation.append(taken),
        };
        awaits_response.then(|| Settlement::new(self.share(), claims, writes_quota))
    }

    pub fn share(&mut self) -> SharedReservation {
        let own = || Arc::new(Lock::new(mem::replace(&mut self.reservation, Reservation::empty())));
        self.shared.get_or_insert_with(own).clone()
    }
}

impl Clone for RequestContext {
    fn clone(&self) -> Self {
        Self {
            config: self.config.clone(),
            outer_configs: self.outer_configs.clone(),
            reservation: self.reservation.copy(),
            shared: self.shared.clone(),
            ..*self
        }
    }
}
