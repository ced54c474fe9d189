//! One request against its policies, from the bill to the verdict.

use axum::extract::MatchedPath;

use super::{
    admission::{Admission, HeldPermit, Hold},
    bill::Bill,
    choices::Choices,
    order::{Order, Purpose, Target},
    trail::{Passage, Trail},
    waiting::Waiting,
};
use crate::{
    algorithm::Quota,
    policy::{
        observer::{Event, Outcome},
        partition::Subject,
        rejection::{Announcement, Rejection},
        settings::{ActivePolicy, Settings},
    },
    store::{Claim, Denial, Grants, Reason, Store},
};

const REFUSALS_LOGGED_PER_SECOND: u64 = 10;

pub(crate) struct Check<'a> {
    pub settings: &'a Settings,
    pub order: &'a Order,
    pub subject: Subject<'a>,
}

impl<'a> Check<'a> {
    /// [`run`](Self::run) without a future, or `None` if it takes one. Then nothing was spent, and
    /// `run` needs the same `choices`.
    #[inline]
    pub fn now(mut self, choices: &mut Choices) -> Option<Result<Admission, Rejection>> {
        let Self { settings, order: Order { target, .. }, .. } = self;
        if settings.is_exempt(self.subject.client) {
            return Some(Ok(Admission::default()));
        }
        let request = self.subject.request.as_deref()?;
        let is_immediate = target.policies(settings).flatten().all(|(policy, _)| policy.immediate);
        (is_immediate && choices.make_now(settings, target, request)).then(|| self.in_memory(choices))
    }

    fn in_memory(&mut self, choices: &Choices) -> Result<Admission, Rejection> {
        let mut bill = Bill::new(self.settings, self.order.purpose);
        bill.add_limits(&self.order.target, &choices.0, &mut self.subject)?;
        bill.note_fallbacks(&self.order.target, &self.subject);
        let mut grants = Grants::new();
        if let Err(mut denial) = Store::take_now(&mut bill.claims, &mut grants) {
            denial.cover(Store::check_now(&self.claims_ahead()));
            for passage in self.passages() {
                denial.cover(Store::check_now(&passage.claims()));
            }
            return Err(self.reject(&bill, denial));
        }
        let mut admission = Admission::default();
        self.keep(&bill, &bill.claims, &mut grants, &mut admission);
        self.note_paid(&bill);
        self.tell_admitted(&[]);
        Ok(admission)
    }

    pub async fn run(mut self, mut choices: Choices) -> Result<Admission, Rejection> {
        let mut admission = Admission::default();
        if self.settings.is_exempt(self.subject.client) {
            return Ok(admission);
        }
        if let Some(request) = self.subject.request.as_deref() {
            choices.make(self.settings, &self.order.target, request).await;
        }
        let Settings { store, watch, .. } = self.settings;
        let mut bill = Bill::new(self.settings, self.order.purpose);
        bill.add_limits(&self.order.target, &choices.0, &mut self.subject)?;
        bill.note_fallbacks(&self.order.target, &self.subject);

        let mut waiting = Waiting::new(watch, &bill.items);
        let outcome = store.take(&mut bill.claims, &mut waiting).await;
        waiting.finish();
        match outcome {
            Ok(mut grants) => self.keep(&bill, &bill.claims, &mut grants, &mut admission),
            Err(mut denial) => {
                if denial.refusal.retry_after().is_some() {
                    denial.cover(store.check(&self.claims_ahead()).await);
                    for passage in self.passages() {
                        denial.cover(passage.settings.store.check(&passage.claims()).await);
                    }
                }
                return Err(self.reject(&bill, denial));
            }
        }
        self.note_paid(&bill);

        let mut would_refuse = Vec::new();
        let mut trials = std::mem::take(&mut bill.trials);
        let policy = |claim: &Claim<'_>| bill.items[claim.id].policy;
        trials.sort_by_key(|claim| &policy(claim).name);
        for trial in trials.chunk_by_mut(|one, other| policy(one).name == policy(other).name) {
            match store.take(trial, &mut waiting).await {
                Ok(mut grants) => self.keep(&bill, trial, &mut grants, &mut admission),
                Err(denial) => {
                    let policy = bill.items[denial.id].policy;
                    self.report(policy, trial, &denial, Outcome::WouldRefuse(denial.refusal.reason()));
                    would_refuse.push(&*policy.name);
                }
            }
        }
        self.tell_admitted(&would_refuse);
        Ok(admission)
    }

    /// The claims of [`Order::ahead`], as far as they can be known here.
    fn claims_ahead(&mut self) -> Vec<Claim<'a>> {
        let Some(ahead) = &self.order.ahead else { return Vec::new() };
        let mut bill = Bill::new(self.settings, Purpose::Foresee);
        let is_known = ahead.policies(self.settings).all(|policy| policy.is_ok());
        if is_known && bill.add_limits(ahead, &[], &mut self.subject).is_ok() {
            bill.claims.into_vec()
        } else {
            Vec::new()
        }
    }

    /// The layers that the request has passed, and a retry must pass again.
    fn passages(&self) -> impl Iterator<Item = &Passage> {
        let trail = self.subject.request.as_deref().and_then(|request| Trail::of(&request.extensions));
        trail.into_iter().flat_map(Trail::passages)
    }

    fn note_paid(&mut self, bill: &Bill<'_>) {
        if let (Order { target: Target::Global, purpose: Purpose::Enforce, .. }, Some(request)) =
            (self.order, &mut self.subject.request)
        {
            Trail::of_mut(&mut request.extensions).note_paid(&bill.claims);
        }
    }

    /// Keeps whatever the rest of the request needs from its grants, which is usually nothing.
    #[inline]
    fn keep(&self, bill: &Bill<'_>, claims: &[Claim<'_>], grants: &mut Grants, admission: &mut Admission) {
        for (claim, taken) in claims.iter().zip(grants) {
            if !claim.ask.report && taken.grant.lease.is_none() {
                continue;
            }
            let item = &bill.items[claim.id];
            let enforcing = matches!(self.order.purpose, Purpose::Enforce);
            let refundable = !enforcing || item.options.count_if.is_some();
            let watch = Some(&self.settings.watch).filter(|_| !self.is_prepaying());
            let quota = taken.quota.filter(|_| enforcing && !item.options.report_only);
            admission.holds.reserve_exact(1);
            admission.holds.push(Hold {
                permits: claim.ask.permits,
                is_refunded: false,
                announcement: self.announce(item.policy, claim, quota),
                count_if: item.options.count_if.clone(),
                refund: refundable.then(|| self.settings.store.refund_for(claim, taken)).flatten(),
                permit: taken
                    .grant
                    .lease
                    .take()
                    .map(|lease| HeldPermit::new(lease, watch, &item.policy.name)),
            });
        }
    }

    fn is_prepaying(&self) -> bool {
        matches!(self.order.purpose, Purpose::Prepay { .. })
    }

    fn announce(
        &self,
        policy: &ActivePolicy,
        claim: &Claim<'_>,
        quota: Option<Quota>,
    ) -> Option<Announcement> {
        Some(Announcement {
            format: self.settings.quota_headers?,
            quota: quota?,
            policy: policy.name.clone(),
            window: claim.ask.rule.recovery(),
        })
    }

    #[inline]
    fn tell_admitted(&self, except: &[&str]) {
        if self.settings.watch.observer.is_some() && !self.is_prepaying() {
            for (policy, _) in self.order.target.policies(self.settings).flatten() {
                if !except.contains(&&*policy.name) {
                    self.settings
                        .watch
                        .tell(Event::Request { policy: &policy.name, outcome: Outcome::Admitted });
                }
            }
        }
    }

    fn reject(&self, bill: &Bill<'_>, denial: Denial) -> Rejection {
        let item = &bill.items[denial.id];
        let reason = denial.refusal.reason();
        self.report(item.policy, &bill.claims, &denial, Outcome::Refused(reason));
        let claim = bill.claims.iter().find(|claim| claim.id == denial.id);
        Rejection {
            policy: item.policy.name.clone(),
            refusal: denial.refusal,
            status: Rejection::status_for(reason).unwrap_or(self.settings.status),
            announcement: claim
                .and_then(|claim| self.announce(item.policy, claim, denial.quota))
                .map(Box::new),
            responder: item.options.on_rejected.as_ref().or(self.settings.on_rejected.as_ref()).cloned(),
        }
    }

    fn report(&self, policy: &ActivePolicy, claims: &[Claim<'_>], denial: &Denial, outcome: Outcome) {
        let watch = &self.settings.watch;
        watch.tell(Event::Request { policy: &policy.name, outcome });
        // An outage is logged once, by the store.
        if !tracing::enabled!(target: "ratelimit", tracing::Level::INFO)
            || denial.refusal.reason() == Reason::StoreUnavailable
        {
            return;
        }
        let Some(left_out) = policy.refusals.admit(watch.clock.now(), REFUSALS_LOGGED_PER_SECOND) else {
            return;
        };
        let request = self.subject.request.as_deref();
        // Only a digest has a low half, and an address is in `client` already.
        let digest = claims.iter().find(|claim| claim.id == denial.id && claim.key.low != 0);
        tracing::info!(
            target: "ratelimit",
            policy = &*policy.name,
            client = self.subject.client.map(|client| display(client.ip())),
            key = digest.map(|claim| display(format!("{:016x}", claim.key.high))),
            method = request.map(|request| request.method.as_str()),
            route = request.and_then(|request| request.extensions.get()).map(MatchedPath::as_str),
            reason = ?denial.refusal.reason(),
            retry_after = denial.refusal.retry_after().map(|wait| wait.as_secs_f64()),
            left_out = Some(left_out).filter(|left_out| *left_out > 0),
            "{}",
            if matches!(outcome, Outcome::WouldRefuse(_)) { "request would be refused" } else { "request refused" },
        );
    }
}
