//! What an admitted request carries until its response has been sent.

use std::{sync::Arc, time::Duration};

use axum::response::Response;

use crate::{
    algorithm::Micros,
    policy::{
        definition::CountIf,
        observer::{Event, Watch},
        rejection::Announcement,
    },
    store::{Lease, Refund},
};

/// Dropping it releases the concurrency permits, and leaves all else spent.
#[derive(Default)]
pub(crate) struct Admission {
    /// Empty, and so not allocated, for time-based limits under default settings.
    pub(super) holds: Vec<Hold>,
}

pub(super) struct Hold {
    pub permits: u64,
    pub announcement: Option<Announcement>,
    pub count_if: Option<CountIf>,
    pub refund: Option<Refund>,
    pub is_refunded: bool,
    pub permit: Option<HeldPermit>,
}

impl Admission {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.holds.is_empty()
    }

    pub fn has_announcement(&self) -> bool {
        self.holds.iter().any(|hold| hold.announcement.is_some())
    }

    pub fn holds_permits(&self) -> bool {
        self.holds.iter().any(|hold| hold.permit.is_some())
    }

    /// Gives everything back.
    pub fn refund(self) {
        self.holds
            .into_iter()
            .filter(|hold| !hold.is_refunded)
            .filter_map(|hold| hold.refund)
            .for_each(|refund| refund.pay());
    }

    /// Gives everything back now, and spends it again if the response turns out to count.
    pub fn refund_unless(&mut self, counts: fn(&Response) -> bool) {
        for hold in self.holds.iter_mut().filter(|hold| !hold.is_refunded) {
            hold.refund.as_ref().inspect(|refund| refund.pay());
            hold.permit = None;
            hold.count_if = Some(Arc::new(counts));
            hold.is_refunded = true;
        }
    }

    /// Refunds the limits for which `response` does not count, and names the tightest limit.
    pub fn conclude(&mut self, response: &Response) -> Option<Announcement> {
        let announcements = self.holds.iter_mut().filter_map(|hold| hold.conclude(response));
        announcements.min_by_key(|announcement| announcement.quota.slack())
    }
}

impl Hold {
    fn conclude(&mut self, response: &Response) -> Option<Announcement> {
        let mut announcement = self.announcement.take();
        let counts = self.count_if.as_ref().is_none_or(|counts| counts(response));
        let Some(refund) = self.refund.take() else { return announcement };
        if counts && self.is_refunded {
            refund.reverse();
        } else if !counts && !self.is_refunded {
            refund.pay();
            if let Some(Announcement { quota, .. }) = &mut announcement {
                quota.remaining = (quota.remaining + self.permits).min(quota.limit);
                if quota.remaining == quota.limit {
                    quota.more_in = Some(Duration::ZERO);
                }
            }
        }
        announcement
    }
}

/// A concurrency permit whose coming and going the observer hears of.
pub(super) struct HeldPermit {
    _lease: Lease,
    watched: Option<(Watch, Arc<str>, Micros)>,
}

impl HeldPermit {
    pub fn new(lease: Lease, watch: Option<&Watch>, policy: &Arc<str>) -> Self {
        let watched = watch.filter(|watch| watch.observer.is_some()).map(|watch| {
            watch.tell(Event::PermitTaken { policy });
            (watch.clone(), policy.clone(), watch.clock.now())
        });
        Self { _lease: lease, watched }
    }
}

impl Drop for HeldPermit {
    fn drop(&mut self) {
        if let Some((watch, policy, since)) = &self.watched {
            watch.tell(Event::PermitReleased { policy, held: watch.since(*since) });
        }
    }
}
