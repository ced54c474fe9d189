//! Counts requests by key for the admin router, and trades the sums with other replicas.

use std::{sync::Arc, time::Duration};

use super::{
    checkpoint::Checkpoint,
    claim::Claim,
    compiled::{Compiled, Setup},
    subject::Subject,
};
use crate::{
    algorithm::Micros,
    observe::{Report, STEP_SECONDS, Tracker, Verdict},
};

impl Checkpoint<'_> {
    #[inline(always)]
    pub(super) fn track_admitted(&self, claims: &[Claim], subject: &mut Subject<'_>) {
        if let Some(tracker) = self.config.setup.tracker.get() {
            self.track(tracker, Verdict::Admitted, claims, subject);
        }
    }

    pub(super) fn track_refused(&self, claim: &Claim, subject: &mut Subject<'_>) {
        if let Some(tracker) = self.config.setup.tracker.get() {
            self.track(tracker, Verdict::Refused, std::slice::from_ref(claim), subject);
        }
    }

    /// A request counts once for each policy, and once for each key that it has there.
    #[inline(never)]
    fn track(&self, tracker: &Tracker, verdict: Verdict, claims: &[Claim], subject: &mut Subject<'_>) {
        let config = &*self.config;
        for (index, claim) in claims.iter().enumerate() {
            let (limit, policy) = (claim.limit(config), claim.policy(config));
            let earlier = || claims[..index].iter().filter(|it| it.limit(config).policy == limit.policy);
            if !limit.is_shadow {
                let key = (!limit.is_common && earlier().all(|it| it.key != claim.key)).then_some(claim.key);
                let traffic = policy.traffic.get_or_init(|| tracker.traffic(&policy.name));
                if traffic.count(verdict, earlier().next().is_none().into(), key) {
                    traffic.label(verdict, claim.key, self.label(claim, subject));
                }
            }
        }
    }
}

impl Setup {
    /// Requests are counted from the first call on.
    pub(super) fn start_tracking(&self) {
        self.tracker.get_or_init(|| {
            let tracker = Arc::<Tracker>::default();
            // The task must not hold the set-up, whose drop saves the file and returns leases.
            let (watched, clock) = (Arc::downgrade(&tracker), self.watch.clock);
            #[cfg(feature = "redis")]
            let board = self.board.clone();
            clock.spawn(async move {
                while let Some(report) = watched.upgrade().map(|tracker| tracker.report(clock.now())) {
                    #[cfg(feature = "redis")]
                    if let (Some(board), Ok(bytes)) = (&board, postcard::to_allocvec(&report)) {
                        board.post(&bytes);
                    }
                    drop(report);
                    tokio::time::sleep(Duration::from_secs(STEP_SECONDS)).await;
                }
            });
            tracker
        });
    }
}

impl Compiled {
    /// Of this process and, as far as they can be had, the other replicas.
    #[cfg_attr(
        not(feature = "redis"),
        expect(clippy::unused_async, reason = "only Redis has others' reports")
    )]
    pub(super) async fn traffic(&self, now: Micros) -> Report {
        let reports = self.setup.tracker.get().map(|tracker| tracker.report(now)).into_iter();
        #[cfg(feature = "redis")]
        let reports = {
            let posted = if let Some(board) = &self.setup.board { board.read().await } else { None };
            reports.chain(posted.into_iter().flatten().filter_map(|bytes| postcard::from_bytes(&bytes).ok()))
        };
        let mut all = Report::new();
        for (policy, summary) in reports.flatten() {
            all.entry(policy).or_default().absorb(&summary, now);
        }
        all
    }
}
