//! What a handler, or the caller of a handle, has of its bookings.

use std::{fmt, sync::Arc};

use smallvec::smallvec;

use super::booking::{Booking, Bookings, Keeper};
use crate::{lock::Lock, warning::FirstTime};

/// Permits that were taken, and can be settled once the true cost is known.
///
/// A handler takes its request's as an argument, and a [`PolicyHandle`](crate::PolicyHandle) returns
/// one. It can move into a stream or another task, and keeps the concurrency permits for as long as
/// it lives. If it is dropped unsettled, the estimate stays spent.
///
/// ```
/// # use ratelimit_runtime::{Reservation, enable_rate_limiting};
/// # async fn generate(prompt: &str) -> String { String::new() }
/// #[enable_rate_limiting("tokens", cost = 1000)]
/// async fn complete(reservation: Reservation, prompt: String) -> String {
///     let reply = generate(&prompt).await;
///     reservation.settle(reply.split_whitespace().count() as u64);
///     reply
/// }
/// ```
#[must_use = "a concurrency permit is released as soon as it is dropped"]
pub struct Reservation {
    bookings: Bookings,
    /// Unless it is by hand, where no response has a share in the permits.
    keeper: Option<Arc<Keeper>>,
}

impl Reservation {
    pub(super) fn by_hand(booking: Booking) -> Self {
        Self { bookings: Arc::new(Lock::new(smallvec![booking])), keeper: None }
    }

    /// `bookings` has at least one, from which later ones learn of the reservation.
    pub(crate) fn of_request(bookings: Bookings) -> Self {
        let mut all = bookings.lock();
        let keeper = all.iter().find_map(|booking| booking.keeper.upgrade()).unwrap_or_default();
        all.iter_mut().for_each(|booking| booking.keeper = Arc::downgrade(&keeper));
        drop(all);
        Self { bookings, keeper: Some(keeper) }
    }

    /// Changes the estimate to what was `used`, up to 10^12. Less is given back. More is charged in
    /// full, even past the limit.
    ///
    /// In a handler it changes the limits that were given a cost, by an attribute or by
    /// [`Policy::cost`](crate::Policy::cost). By hand it changes all the time-based ones.
    pub fn settle(self, used: u64) {
        static NO_COST: FirstTime = FirstTime::new();
        let (mut bookings, is_of_request) = (self.bookings.lock(), self.keeper.is_some());
        let is_idle = is_of_request && !bookings.iter().any(Booking::is_metered);
        bookings.iter_mut().for_each(|booking| booking.settle(used, is_of_request));
        drop(bookings);
        if is_idle {
            NO_COST.warn(format_args!(
                "a `Reservation` was settled, but none of its request's limits was given a cost, so nothing changed. \
                 Unless the client is unlimited, add `cost = …` to the attribute"
            ));
        }
    }

    /// [Settles](Self::settle) at 0, as if those permits had not been taken.
    pub fn refund(self) {
        self.settle(0);
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").finish_non_exhaustive()
    }
}
