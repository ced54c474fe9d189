//! What an admitted request carries until its response has been sent.

use std::{sync::Arc, time::Duration};

use axum::response::Response;

use super::{
    definition::CountIf,
    observer::{Event, Watch},
    rejection::Announcement,
};
use crate::{
    algorithm::Micros,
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
    pub permit: Option<HeldPermit>,
}

impl Admission {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.holds.is_empty()
    }

    pub fn holds_permits(&self) -> bool {
        self.holds.iter().any(|hold| hold.permit.is_some())
    }

    /// Gives everything back.
    pub fn refund(self) {
        self.holds.into_iter().filter_map(|hold| hold.refund).for_each(Refund::pay);
    }

    /// Releases the concurrency permits, and lets the response decide whether the rest counts.
    pub fn count_only_if(&mut self, counts: fn(&Response) -> bool) {
        for hold in &mut self.holds {
            hold.permit = None;
            hold.count_if = Some(Arc::new(counts));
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
        if self.count_if.as_ref().is_some_and(|counts| !counts(response))
            && let Some(refund) = self.refund.take()
        {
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
