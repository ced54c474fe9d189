//! Takes permits from shared limits: by the backend's answer, or else by the view.

use std::{
    mem, slice,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use smallvec::SmallVec;

use super::{
    action::{Action, Item},
    ahead::Ahead,
    ask::{Ask, LEASE_RETRY, Place},
    changes::LateJob,
    lineup::Shared,
    link::{Answer, Entry, Link, Session},
    view::{LocalGrant, Name},
};
use crate::{
    algorithm::{Micros, Receipt, Summary},
    store::{
        decision::{Lease, Lender, Outlook, Partition, Progress, Reason, Refusal},
        queue::{self, Ending, QueueRule},
    },
};

const UNAVAILABLE: Refusal = Refusal::new(Reason::StoreUnavailable, None);

/// What a replica does with a request that Redis does not answer in time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnOutage {
    /// Enforces the same limits, going on from the usage that it last heard of.
    #[default]
    LimitLocally,
    /// Lets every request through.
    Allow,
    /// Answers 503.
    Refuse,
}

/// How old a view may be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Freshness {
    Any,
    Recent,
    /// Unless there is an outage.
    Current,
    /// For a report, which must not guess.
    Certain,
}

pub(crate) struct Remote {
    session: Arc<Session>,
    on_outage: OnOutage,
}

/// Permits that were taken from a shared limit.
pub(crate) struct Taken {
    pub entry: Entry,
    receipt: Receipt,
    /// Unless the backend granted them.
    local: Option<LocalGrant>,
    /// Whether the limit was being enforced.
    pub was_enforced: bool,
}

/// For each ask in turn. There is none for a request that an outage let past its limit.
type Grants = SmallVec<[Option<(Arc<Taken>, Option<Lease>)>; 2]>;
/// Grants for the first few asks, or one ask's index and its refusal.
type Decision = Result<Grants, (usize, Refusal)>;

enum Unspent {
    /// With the index of the first that did not fit.
    Refused(usize),
    Unavailable,
}

struct Holder {
    session: Arc<Session>,
    entry: Entry,
}

impl Remote {
    pub fn new(link: Arc<Link>, on_outage: OnOutage) -> Self {
        Self { session: Arc::new(Session(link)), on_outage }
    }

    pub fn link(&self) -> &Link {
        &self.session.0
    }

    /// The backend's time, which all processes agree on.
    pub fn now(&self) -> Micros {
        self.link().clock.now() + self.link().skew.load(Relaxed)
    }

    /// Has the rulings refreshed if that is due, and says whether to [wait](Self::await_rulings) for that.
    pub fn refresh_rulings(&self) -> bool {
        self.link().is_available.load(Relaxed) && self.link().exchange.refresh(self.link().clock.now())
    }

    pub async fn await_rulings(&self) -> bool {
        self.link().is_available.load(Relaxed) && self.link().exchange.catch_up().await
    }

    /// Hears of other processes' rulings, saves this one's, and says whether that was done in time.
    pub async fn exchange_rulings(&self) -> bool {
        let (link, asked_at) = (self.link(), self.link().clock.now());
        link.exchange.ask();
        self.await_rulings().await && link.exchange.heard_at.load(Relaxed) >= asked_at
    }

    /// The refusal that a recent reply already amounts to.
    pub fn recall(ask: &Ask<'_>) -> Option<Refusal> {
        let refusal = ask.view.is_fresh(&ask.limit, ask.clock.now()).then(|| ask.outlook().refusal)?;
        refusal.filter(|refusal| !refusal.is_provisional)
    }

    /// Grants permits that were taken ahead, with no call.
    pub fn take_ahead(
        &self,
        limit: &Shared,
        key: Partition,
        permits: u64,
        pends: bool,
    ) -> Option<(Arc<Taken>, Option<Lease>)> {
        if !Ahead::suits(limit.rule()) {
            return None;
        }
        let (link, now) = (self.link(), self.link().clock.now());
        let item = Item { limit: limit.clone(), permits, lease: pends.then(|| link.new_lease()) };
        let view = link.view(limit, key, now);
        let (granted, is_to_renew) = view.spend_ahead(&item, now);
        if is_to_renew {
            link.tell_changed(view.clone());
        }
        let (receipt, local) = granted?;
        Some(self.grant(Taken {
            entry: Entry { view, item },
            receipt,
            local: Some(local),
            was_enforced: true,
        }))
    }

    /// Spends the first ask, after up to `max_wait` in its queue, and as many of the others as go
    /// in the same job.
    pub async fn take(
        &self,
        asks: &mut [Ask<'_>],
        max_wait: Micros,
        progress: &mut impl Progress,
    ) -> Decision {
        let (clock, is_atomic) = (self.link().clock, self.link().is_atomic_across_keys.load(Relaxed));
        // Any limit waits for permits that others have taken ahead. They go back, or count, soon.
        let patience = asks[0].terms.queue.max_wait.min(2 * Ahead::LIFETIME);
        let (deadline, mut surprises) =
            (clock.now() + if asks[0].terms.can_wait() { max_wait } else { patience }, 0);
        let goes_along = |other: &&Ask<'_>| {
            (is_atomic || other.view.name.key == asks[0].view.name.key) && !other.has_waiters()
        };
        let mut count = 1 + asks[1..].iter().take_while(goes_along).count();
        loop {
            let outcome = if asks[0].has_waiters() {
                Err(Unspent::Refused(0))
            } else {
                self.spend(&asks[..count], progress).await
            };
            let index = match outcome {
                Ok(grants) => return Ok(grants),
                Err(Unspent::Unavailable) => return Err((0, UNAVAILABLE)),
                Err(Unspent::Refused(index)) => index,
            };
            let Some(refusal) = asks[index].outlook().refusal else {
                // Permits have come back since, or else the view takes others' permits ahead for refilled.
                surprises += 1;
                if surprises > 2 {
                    if deadline <= clock.now() {
                        return Err((index, Refusal::new(Reason::LimitReached, None)));
                    }
                    tokio::time::sleep(Duration::from_micros(LEASE_RETRY)).await;
                }
                continue;
            };
            if !asks[index].terms.waits_out(&refusal) && !refusal.is_provisional {
                return Err((index, refusal));
            } else if index > 0 {
                // Those before it are taken first, as in memory.
                count = index;
            } else if deadline <= clock.now() {
                return Err((0, refusal));
            } else if let Some(decision) = self.wait(&asks[0], deadline, progress).await {
                return decision;
            } else {
                asks.iter_mut().for_each(Ask::follow_reloads);
            }
        }
    }

    /// Waits in this process's queue. `None` for a request that must ask again.
    async fn wait(&self, ask: &Ask<'_>, deadline: Micros, progress: &mut impl Progress) -> Option<Decision> {
        let &Ask { terms, permits, .. } = ask;
        let rule = QueueRule { max_wait: deadline.saturating_sub(ask.clock.now()), ..terms.queue };
        let joined = ask.visit(|key, queue| {
            // Other processes spend from this key too.
            queue.note_surprise();
            (!queue::admits(key, Some(queue), permits)).then(|| queue.join(&rule, key, permits, terms.pends))
        });
        let mut place = match joined? {
            Ok(ticket) => Place { ask: ask.clone(), ticket, deadline },
            Err(refusal) => return Some(Err((0, refusal))),
        };
        progress.queued();
        loop {
            match place.turn().await {
                Ok(()) => {}
                Err(Ending::Refused(reason)) => {
                    let ask = place.ask.clone();
                    drop(place);
                    return Some(Err((
                        0,
                        ask.visit(|key, queue| queue::refusal(key, Some(queue), permits, reason)),
                    )));
                }
                Err(_) => return None,
            }
            match self.spend(slice::from_ref(&place.ask), progress).await {
                Ok(grants) => return Some(Ok(grants)),
                Err(Unspent::Unavailable) => return Some(Err((0, UNAVAILABLE))),
                Err(Unspent::Refused(_)) => place.step_back(),
            }
        }
    }

    /// Spends from all of `asks`, or from none.
    async fn spend(&self, asks: &[Ask<'_>], progress: &mut impl Progress) -> Result<Grants, Unspent> {
        let link = self.link();
        let entry =
            |ask: &Ask<'_>| ask.entry(ask.terms.mode().is_leased(ask.limit.rule()).then(|| link.new_lease()));
        let entries: SmallVec<[_; 1]> = asks.iter().map(entry).collect();
        match link.ask(Action::Spend, entries.clone()).await {
            Some(Answer::Spent(mut spent)) => {
                let taken = |(entry, receipt)| Taken { entry, receipt, local: None, was_enforced: true };
                Ok(mem::take(&mut spent.grants).into_iter().map(|it| Some(self.grant(taken(it)))).collect())
            }
            Some(Answer::Unspent(index)) => {
                // What this process holds may be all that is in the way.
                if asks[index].view.give_up_ahead(link.clock.now()) {
                    link.tell_changed(asks[index].view.clone());
                }
                Err(Unspent::Refused(index))
            }
            late => {
                progress.store_failed();
                self.spend_locally(
                    entries,
                    if let Some(Answer::Late(job)) = &late { Some(job) } else { None },
                )
            }
        }
    }

    fn spend_locally(
        &self,
        entries: SmallVec<[Entry; 1]>,
        late: Option<&LateJob>,
    ) -> Result<Grants, Unspent> {
        let (link, mut grants) = (self.link(), Grants::new());
        let was_enforced = match self.on_outage {
            OnOutage::LimitLocally => true,
            OnOutage::Allow => false,
            OnOutage::Refuse => return Err(Unspent::Unavailable),
        };
        for (index, entry) in entries.into_iter().enumerate() {
            let granted = entry.view.spend(&entry.item, late.cloned(), link.clock.now());
            if granted.is_none() && was_enforced {
                grants.iter().flatten().for_each(|(taken, _)| self.settle(taken, 0));
                return Err(Unspent::Refused(index));
            }
            link.tell_changed(entry.view.clone());
            grants.push(granted.map(|(receipt, local)| {
                self.grant(Taken { entry, receipt, local: Some(local), was_enforced })
            }));
        }
        Ok(grants)
    }

    fn grant(&self, taken: Taken) -> (Arc<Taken>, Option<Lease>) {
        let lease = taken.entry.item.lease.map(|id| {
            let lender = Arc::new(Holder { session: self.session.clone(), entry: taken.entry.clone() });
            Lease { lender, id, permits: 1 }
        });
        (Arc::new(taken), lease)
    }

    pub fn settle(&self, taken: &Taken, used: u64) {
        self.link().settle(&taken.entry, taken.receipt, taken.local.as_ref(), used);
    }

    pub fn charge(&self, limit: &Shared, key: Partition, permits: u64) {
        let (link, now) = (self.link(), self.link().clock.now());
        let view = link.view(limit, key, now);
        view.charge(limit, Summary { permits, age: 0 }, now);
        link.tell_changed(view);
    }

    /// What the views know of a time-based limit.
    pub fn known_usage(&self, limit: &Shared) -> impl Iterator<Item = (Partition, Summary)> {
        let now = self.link().clock.now();
        let views = self.link().views.select(|view| view.name == Name::new(limit, view.name.key));
        views.into_iter().filter_map(move |view| Some((view.name.key, view.summary(limit, now)?)))
    }

    /// Charges what keys have used in memory, beyond what their views have of it.
    pub fn adopt(&self, limit: &Shared, usages: Vec<(Partition, Summary)>) {
        let (link, now) = (self.link(), self.link().clock.now());
        let adopt = |(key, usage): (Partition, Summary)| {
            let view = link.view(limit, key, now);
            let known = view.summary(limit, now).map_or(0, |known| known.permits);
            view.charge(limit, Summary { permits: usage.permits.saturating_sub(known), ..usage }, now);
            view
        };
        link.tell_all_changed(usages.into_iter().map(adopt).collect());
    }

    pub async fn outlook(&self, ask: &Ask<'_>, freshness: Freshness) -> Result<Outlook, Refusal> {
        let will_do = freshness == Freshness::Any
            || freshness == Freshness::Recent && ask.view.is_fresh(&ask.limit, ask.clock.now());
        // Any lease will do to have the pending ones counted.
        let entry = || ask.entry(ask.terms.pends.then_some(0));
        let is_known = will_do
            || self.link().ask(Action::Read, [entry()].into()).await.is_some_and(|it| it.is_in_time());
        if !is_known && (self.on_outage == OnOutage::Refuse || freshness == Freshness::Certain) {
            return Err(UNAVAILABLE);
        }
        let outlook = ask.outlook();
        Ok(Outlook { used: outlook.used.saturating_sub(ask.view.ahead_elsewhere(&ask.limit)), ..outlook })
    }

    pub async fn reset(&self, ask: &Ask<'_>) -> Result<(), Refusal> {
        if ask.limit.rule().is_timed() {
            let answer = self.link().ask(Action::Reset, [ask.entry(None)].into()).await;
            answer.filter(Answer::is_in_time).ok_or(UNAVAILABLE)?;
        }
        Ok(())
    }
}

impl Lender for Holder {
    fn release(&self, _: usize, _: u64) {
        self.session.0.release(&self.entry);
    }
}
