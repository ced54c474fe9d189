//! The one loop that admits a request. It finishes at once, or goes on in an [`Admission`].

use std::mem;

use smallvec::{SmallVec, smallvec};

use super::{
    booking::Booking,
    checkpoint::{Checkpoint, Stop},
    claim::{Claim, Claims, Origin},
    compiled::Compiled,
    draw::Draft,
    refuse::Surroundings,
    report::watch_leases,
    subject::{Stage, Subject},
    waiting::{can_sit_out, sit_out, wait},
};
use crate::{
    algorithm::Micros,
    observe::{Event, Outcome},
    rejection::Rejection,
    store::{Obstacle, Refusal},
};

impl Checkpoint<'_> {
    /// Admits a request, unless that takes waiting or ends in a refusal. Then `claims` are for an
    /// [`Admission`] to go on with. So they are if an earlier try `gave_up` permits further out.
    #[inline(always)]
    pub fn admit(&self, subject: &mut Subject<'_>, claims: &mut Claims, gave_up: bool) -> Result<(), Stop> {
        self.try_to_take(subject, claims, gave_up)?;
        if self.config.setup.watch.observer.is_some() {
            self.tell_admitted(claims, &[]);
        }
        self.track_admitted(claims, subject);
        Ok(())
    }

    #[inline(always)]
    fn try_to_take(&self, subject: &mut Subject<'_>, claims: &mut Claims, gave_up: bool) -> Result<(), Stop> {
        if self.exempts_client() {
            return Ok(());
        }
        if !self.config.deny.is_empty() {
            self.screen(subject)?;
        }
        Draft { at: self, subject, claims }.draw()?;
        if claims.len() > 1 && !self.is_in_order(claims) {
            self.put_in_order(claims)?;
        }
        self.config.consult_rulings(claims)?;
        take(&self.config, claims)?;
        if gave_up { Err(Stop::Wait) } else { Ok(()) }
    }

    /// `build` has put one policy's own limits in order.
    fn is_in_order(&self, claims: &[Claim]) -> bool {
        let policy = |index: usize| self.config.limits[index].policy;
        claims.is_sorted_by(|one, next| match (&one.origin, &next.origin) {
            (&Origin::Declared(one), &Origin::Declared(next)) => one < next && policy(one) == policy(next),
            _ => false,
        })
    }

    fn put_in_order(&self, claims: &mut [Claim]) -> Result<(), Stop> {
        let config = &*self.config;
        claims.sort_by_key(|claim| claim.limit(config).order(config));
        let second_queue = claims.iter().filter(|claim| claim.limit(config).terms.has_queue()).nth(1);
        let fault = "with what a plan chose, two limits have a queue, and only one may";
        second_queue.map_or(Ok(()), |claim| Err(self.misconfigured(claim.policy(config), &fault)))
    }

    fn tell_admitted(&self, claims: &mut [Claim], over_limit: &[(Claim, Refusal)]) {
        for (policy, _) in
            self.policies().flatten().filter(|_| self.lifted.is_none() && !self.exempts_client())
        {
            if !over_limit.iter().any(|(claim, _)| claim.policy(&self.config).name == policy.name) {
                self.config.tell(Event::Request {
                    policy: &policy.name,
                    outcome: Outcome::Admitted,
                    key: None,
                });
            }
        }
        watch_leases(&self.config, claims);
    }
}

/// Takes in order the claims that are not taken, up to the first that cannot be now.
#[inline(always)]
fn take(config: &Compiled, claims: &mut [Claim]) -> Result<(), Stop> {
    if claims.len() > 1 {
        look_ahead(config, claims)?;
    }
    for (index, claim) in claims.iter_mut().enumerate().filter(|(_, claim)| claim.grant.is_none()) {
        match claim.demand(config).take() {
            Ok(grant) => claim.grant = Some(grant),
            Err(Obstacle::MustWait) => return Err(Stop::Wait),
            Err(Obstacle::Refused(refusal)) => return Err(Stop::Refused(index, refusal)),
        }
    }
    Ok(())
}

/// Finds a refusal before anything is taken, so that a refused request touches nothing that others
/// depend on. Giving back is left for the one that loses a race between the look and the take.
fn look_ahead(config: &Compiled, claims: &[Claim]) -> Result<(), Stop> {
    let mut rest = claims.iter().enumerate().filter(|(_, claim)| claim.grant.is_none()).peekable();
    // Taking the first is as good as looking at it, unless that would make it wait.
    rest.next_if(|(_, claim)| !claim.limit(config).terms.can_wait());
    let mut patience = 0;
    for (index, claim) in rest.take_while(|(_, claim)| !claim.limit(config).options.report_only) {
        match claim.demand(config).check() {
            None => {}
            Some(Obstacle::MustWait) => patience += claim.limit(config).terms.queue.max_wait,
            // It may have passed by the end of an earlier claim's wait.
            Some(Obstacle::Refused(refusal)) if patience > 0 && refusal.wait <= Some(patience) => {}
            Some(Obstacle::Refused(refusal)) => return Err(Stop::Refused(index, refusal)),
        }
    }
    Ok(())
}

/// A request that a checkpoint could not admit at once. If dropped, it gives back what it took.
pub(crate) struct Admission {
    pub checkpoint: Checkpoint<'static>,
    surroundings: Surroundings,
    /// The checkpoint's own, and then any from behind that gave something up for a wait and must
    /// take it again, nearest first. Those come with their index behind.
    stages: SmallVec<[(Booking, usize); 1]>,
    /// Report-only limits that would have refused.
    over_limit: Vec<(Claim, Refusal)>,
}

impl Admission {
    pub fn new(checkpoint: &Checkpoint<'_>, claims: Claims, surroundings: Surroundings) -> Self {
        let stages = smallvec![(Booking::new(checkpoint.config.clone(), claims), 0)];
        Self { checkpoint: checkpoint.detached(), surroundings, stages, over_limit: Vec::new() }
    }

    /// Deals with what stopped the loop, and goes on with it.
    pub async fn finish(&mut self, stop: Stop, subject: &mut Subject<'_>) -> Result<Claims, Rejection> {
        self.run(Err(stop), subject).await?;
        Ok(self.conclude(subject))
    }

    /// Takes the claims of the subject's stage too. A refusal gives back the `earlier` ones.
    pub async fn advance(
        &mut self,
        earlier: Claims,
        gave_up: bool,
        subject: &mut Subject<'_>,
    ) -> Result<(), Rejection> {
        let Booking { config, claims, .. } = &mut self.stages[0].0;
        *claims = earlier;
        if let Stage::TurnedAway(_) = subject.stage {
            claims.retain(|claim| claim.limit(config).counts_turned_away());
        }
        let outcome = self.checkpoint.try_to_take(subject, claims, gave_up);
        self.run(outcome, subject).await
    }

    /// Hands out what was taken so far, which stays spent if the request is dropped. What is everyone's
    /// goes back until the client has met its own limits, so that it cannot use that up without them.
    pub fn suspend(&mut self) -> Claims {
        let Booking { config, claims, .. } = &mut self.stages[0].0;
        claims
            .iter_mut()
            .filter(|claim| claim.limit(config).is_common)
            .for_each(|claim| claim.give_back(config));
        mem::take(claims)
    }

    /// Tells of the admission, and hands out what was taken.
    pub fn conclude(&mut self, subject: &mut Subject<'_>) -> Claims {
        for (claim, refusal) in &self.over_limit {
            self.checkpoint.report(claim, refusal, subject);
        }
        let mut claims = mem::take(&mut self.stages[0].0.claims);
        self.checkpoint.tell_admitted(&mut claims, &self.over_limit);
        self.checkpoint.track_admitted(&claims, subject);
        claims
    }

    async fn run(
        &mut self,
        mut outcome: Result<(), Stop>,
        subject: &mut Subject<'_>,
    ) -> Result<(), Rejection> {
        let (mut stage, mut blocked_since, client) = (0, None, self.checkpoint.client_group());
        while let Some((Booking { config, claims, .. }, _)) = self.stages.get_mut(stage) {
            let behind = self.surroundings.behind.as_ref();
            outcome = match outcome {
                Ok(()) => take(config, claims).map(|()| stage += 1),
                Err(Stop::Plans) => {
                    let chosen = Draft { at: &self.checkpoint, subject, claims }.await_plans().await;
                    chosen
                        .and_then(|()| self.checkpoint.put_in_order(claims))
                        .and_then(|()| config.consult_rulings(claims))
                }
                Err(Stop::Rulings) => {
                    let outcome = reconsider(config, claims, Ok(None)).await;
                    self.reopen_behind();
                    outcome
                }
                Err(Stop::Wait) => {
                    let began = config.setup.now();
                    let outcome = wait(config, claims, behind, client).await.map(|()| Some(began));
                    let outcome = reconsider(config, claims, outcome).await;
                    self.reopen_behind();
                    outcome
                }
                Err(Stop::Refused(index, refusal))
                    if can_sit_out(config, &claims[index], &refusal, &mut blocked_since) =>
                {
                    claims.iter_mut().for_each(|claim| claim.give_back(config));
                    let outcome = sit_out(config, claims, (index, refusal), behind, client).await;
                    self.reopen_behind();
                    outcome
                }
                Err(Stop::Refused(index, refusal)) if claims[index].limit(config).options.report_only => {
                    let claim = set_aside(config, claims, index);
                    self.over_limit.extend((stage == 0).then_some((claim, refusal)));
                    Ok(())
                }
                Err(Stop::Refused(index, refusal)) => {
                    self.stages[0].0.give_back();
                    let refused = self.stages[stage].0.copy();
                    self.put_back();
                    let at = Checkpoint { config: refused.config.clone(), ..self.checkpoint.detached() };
                    return Err(self
                        .surroundings
                        .refuse(&at, &refused.claims, (index, refusal), subject)
                        .await);
                }
                Err(Stop::Rejected(rejection)) => {
                    self.stages[0].0.give_back();
                    return Err(*rejection);
                }
            };
        }
        self.put_back();
        Ok(())
    }

    /// Adds a stage for each booking further out that gave something up for a wait.
    fn reopen_behind(&mut self) {
        if let Some(mut behind) = self.surroundings.behind.as_ref().map(|behind| behind.lock()) {
            let nearest_first = behind.iter_mut().enumerate().rev();
            self.stages.extend(nearest_first.filter_map(|(index, it)| Some((it.reopen()?, index))));
        }
    }

    fn put_back(&mut self) {
        for (Booking { config, mut claims, .. }, index) in self.stages.drain(1..) {
            watch_leases(&config, claims.iter_mut().filter(|claim| claim.limit(&config).is_common));
            self.surroundings.behind.as_ref().inspect(|behind| behind.lock()[index].claims = claims);
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.stages[0].0.give_back();
        self.put_back();
    }
}

/// A wait, or the call that it was for, may have brought new rulings. If it was granted, `outcome` has when it began.
async fn reconsider(
    config: &Compiled,
    claims: &mut Claims,
    outcome: Result<Option<Micros>, Stop>,
) -> Result<(), Stop> {
    config.await_rulings().await;
    let has_changed = config.apply_overrides(claims);
    match (config.find_bar(claims), outcome) {
        // It was within the limit, and the ban is for a request that came after it.
        (Err(Stop::Refused(index, _)), Ok(Some(began))) if config.is_banned_since(&claims[index], began) => {
            Ok(())
        }
        (Ok(()), Err(stop)) if !has_changed => Err(stop),
        (bar, _) => bar,
    }
}

/// Takes a report-only claim out, and with it the others of its policy, which pass or fail together.
fn set_aside(config: &Compiled, claims: &mut Claims, index: usize) -> Claim {
    let refused = claims.remove(index);
    claims.retain(|claim| {
        let limit = claim.limit(config);
        let goes_too = limit.options.report_only && limit.policy == refused.limit(config).policy;
        if goes_too {
            claim.give_back(config);
        }
        !goes_too
    });
    refused
}
