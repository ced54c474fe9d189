//! Names each limit's counter by what it counts, and carries counters from one config to the next.

use std::sync::Arc;

use ahash::HashMap;
use smallvec::SmallVec;

use super::compiled::{CompiledLimit, MAX_LIMITS};
#[cfg(feature = "file")]
use crate::store::{Kept, Role, expect_any_choice};
use crate::{
    algorithm::{Rule, Variant, successions},
    policy::{Options, is_fit_name},
    store::{Counter, Lineup, Partition, Shared, Terms},
};

/// Every counter of a limiter, by family: a policy's time-based or concurrency limits on one kind of key.
#[derive(Default)]
pub(super) struct Families {
    members: HashMap<Arc<str>, Vec<Member>>,
    /// Those of each plan.
    slots: HashMap<Arc<str>, Vec<Arc<Counter>>>,
    /// Left for when the config is known to be valid.
    successions: Vec<Succession>,
}

#[derive(Clone)]
struct Member {
    terms: Terms,
    counter: Arc<Counter>,
    /// No limit uses it, and it is kept until it has drained.
    is_retired: bool,
}

/// A counter goes on under another window, with its waiters and its pending permits.
struct Succession {
    heir: Member,
    /// Takes a copy of the usage, in case the old window comes back.
    retired: Member,
    /// The heir's window has come back, and this was its copy.
    returning: Option<Arc<Counter>>,
}

/// Sets the variants of limits that apply together, and visits the indices of each family of them.
///
/// Of limits that are alike in window and variant the tightest comes first, whatever their order.
#[inline]
pub(super) fn for_each_family(
    limits: &mut [CompiledLimit],
    mut visit: impl FnMut(&mut [CompiledLimit], &[usize]),
) {
    for CompiledLimit { terms, options, .. } in limits.iter_mut() {
        let Options { name, cost, count_if, report_only, methods, .. } = options;
        let methods = methods.as_ref().filter(|_| name.is_none()).map(ToString::to_string);
        terms.rule.variant = Variant::new(
            name.as_deref().or(methods.as_deref()),
            cost.is_some(),
            count_if.is_some(),
            *report_only,
        );
    }
    for first in 0..limits.len() {
        let family_of = |index: usize| (limits[index].terms.rule.is_timed(), &limits[index].key.kind);
        let is_kin = |other: &usize| *other == first || family_of(*other) == family_of(first);
        if (0..first).any(|earlier| is_kin(&earlier)) {
            continue;
        }
        let mut family = SmallVec::<[usize; MAX_LIMITS]>::new();
        (first..limits.len()).filter(is_kin).for_each(|index| family.push(index));
        if family.len() > 1 {
            let place = |&it: &usize| (limits[it].terms.rule.counter(), limits[it].terms.rule.capacity, it);
            let places: SmallVec<[_; MAX_LIMITS]> = family.iter().map(place).collect();
            for place @ (id, _, index) in &places {
                let twins = places.iter().filter(|other| other.0 == *id && *other < place).map(|_| 1).sum();
                limits[*index].terms.rule.variant = id.variant().after(twins);
            }
        }
        visit(limits, &family);
    }
}

/// What is wrong with the names of limits that apply together.
pub(super) fn misnamed(limits: &[CompiledLimit]) -> Option<String> {
    let names = limits.iter().filter_map(|limit| limit.options.name.as_deref());
    names.clone().enumerate().find_map(|(index, name)| {
        if !is_fit_name(name) {
            return Some(format!(
                "a limit's name must be 1 to 64 ASCII letters, digits or `-_.:/`, and not {name:?}"
            ));
        }
        let is_repeated = names.clone().take(index).any(|earlier| earlier.eq_ignore_ascii_case(name));
        is_repeated.then(|| format!("two of its limits are named {name:?}"))
    })
}

/// Has the remote store keep a family's limits, other than local ones. `owner` names the policy or the plan.
pub(super) fn share(limits: &mut [CompiledLimit], family: &[usize], owner: &str) {
    let sort = if limits[family[0]].terms.rule.is_timed() { "t" } else { "c" };
    let shared: SmallVec<[_; 2]> = (0..).zip(family).filter(|(_, it)| !limits[**it].options.local).collect();
    let lineup = Arc::new(Lineup {
        name: [owner, sort].concat().into(),
        rules: shared.iter().map(|(_, it)| limits[**it].terms.rule).collect(),
        ranks: shared.iter().map(|(rank, _)| *rank).collect(),
    });
    for (index, (_, &limit)) in shared.into_iter().enumerate() {
        limits[limit].shared = Some(Shared { lineup: lineup.clone(), index });
    }
}

impl Families {
    /// The counters for a family's limits. Those of `previous` are not touched yet.
    pub fn assign(
        &mut self,
        previous: &Self,
        family: &Arc<str>,
        wanted: &[Terms],
        create: impl Fn() -> Arc<Counter>,
    ) -> Vec<Arc<Counter>> {
        let mut former = previous.members.get(family).cloned().unwrap_or_default();
        let before: Vec<_> =
            former.iter().filter(|it| !it.is_retired).map(|it| it.terms.rule.counter()).collect();
        let after: Vec<_> = wanted.iter().map(|terms| terms.rule.counter()).collect();
        let pairs = successions(&before, &after);
        let mut take =
            |id| Some(former.swap_remove(former.iter().position(|it| it.terms.rule.counter() == id)?));

        let (members, mut counters) = (self.members.entry(family.clone()).or_default(), Vec::new());
        for (&terms, id) in wanted.iter().zip(after) {
            let own = take(id).map(|own| own.counter);
            let replaced = pairs.iter().find(|(_, heir)| *heir == id).and_then(|(old, _)| take(*old));
            let counter =
                replaced.as_ref().map(|it| it.counter.clone()).or(own.clone()).unwrap_or_else(&create);
            let heir = Member { terms, counter: counter.clone(), is_retired: false };
            if let Some(replaced) = replaced.filter(|_| terms.rule.is_timed()) {
                let retired = Member { counter: create(), is_retired: true, ..replaced };
                members.push(retired.clone());
                self.successions.push(Succession { heir: heir.clone(), retired, returning: own });
            }
            members.push(heir);
            counters.push(counter);
        }
        members.extend(retire(former));
        counters
    }

    pub fn slots(
        &mut self,
        previous: &Self,
        plan: &Arc<str>,
        create: impl FnOnce() -> Vec<Arc<Counter>>,
    ) -> Vec<Arc<Counter>> {
        let slots = previous.slots.get(plan).cloned().unwrap_or_else(create);
        self.slots.insert(plan.clone(), slots.clone());
        slots
    }

    /// Keeps the counters of `previous` whose limits and plans are gone.
    pub fn keep_the_rest(&mut self, previous: &Self) {
        for (plan, slots) in previous.slots.iter().filter(|(_, slots)| slots.iter().any(|it| !it.is_empty()))
        {
            self.slots.entry(plan.clone()).or_insert_with(|| slots.clone());
        }
        for (family, members) in &previous.members {
            let retired: Vec<_> = retire(members.clone()).collect();
            if !retired.is_empty() {
                self.members.entry(family.clone()).or_insert(retired);
            }
        }
    }

    /// Forgets what a key used of the limits that a reload or a plan had before `counter`'s, or it
    /// would come back with them.
    pub fn reset_others(&self, counter: &Counter, key: Partition, rule: &Rule) {
        let retired = self.members.get(&counter.family).into_iter().flatten().filter(|it| it.is_retired);
        retired.for_each(|it| it.counter.reset(key, &it.terms.rule));
        let slots = self.slots.get(&counter.family).filter(|_| rule.is_timed());
        slots.into_iter().flatten().skip(MAX_LIMITS).for_each(|slot| slot.reset(key, rule));
    }

    /// Has each counter that goes on under another window leave a copy behind.
    pub fn hand_over(&self) {
        for Succession { heir, retired, returning } in &self.successions {
            heir.counter.leave_copy(&retired.counter, &retired.terms);
            heir.counter.declare(&heir.terms, None);
            returning.as_ref().inspect(|returning| heir.counter.inherit(&heir.terms.rule, returning));
        }
    }
}

/// One that was in use until now stays even if empty, since requests in flight may yet spend from it.
fn retire(members: Vec<Member>) -> impl Iterator<Item = Member> {
    let kept = members.into_iter().filter(|it| !(it.is_retired && it.counter.is_empty()));
    kept.map(|member| Member { is_retired: true, ..member })
}

#[cfg(feature = "file")]
impl Families {
    /// A limit's family is its policy's name and then words, and a plan's that name, `:p` and a number.
    pub fn policy_of(family: &str) -> Arc<str> {
        family.split_once(' ').or(family.rsplit_once(':')).map_or(family, |(policy, _)| policy).into()
    }

    /// As if the process that saved these counters were this one before a reload.
    pub fn restored(all: Vec<Kept>, create: impl Fn(&Arc<str>) -> Arc<Counter>) -> Self {
        let mut families = Self::default();
        for Kept { counter, role } in all {
            let family = counter.family.clone();
            match role {
                Role::Limit { rule, is_retired } => {
                    let terms = Terms::plain(rule, counter.settings.max_keys());
                    families.members.entry(family).or_default().push(Member { terms, counter, is_retired });
                }
                Role::PlanSlot(slot) => {
                    let fresh = |family: &_| (0..2 * MAX_LIMITS).map(|_| create(family)).collect();
                    let slots = families.slots.entry(family).or_insert_with_key(fresh);
                    slots[MAX_LIMITS + slot % MAX_LIMITS] = counter;
                    expect_any_choice(&slots[MAX_LIMITS..]);
                }
            }
        }
        families
    }

    /// The counters of time-based limits.
    pub fn timed(&self) -> impl Iterator<Item = Kept> {
        let members = self.members.values().flatten().filter(|it| it.terms.rule.is_timed()).map(|it| Kept {
            counter: it.counter.clone(),
            role: Role::Limit { rule: it.terms.rule, is_retired: it.is_retired },
        });
        let slots = self.slots.values().flat_map(|slots| slots[MAX_LIMITS..].iter().cloned().enumerate());
        members.chain(slots.map(|(slot, counter)| Kept { counter, role: Role::PlanSlot(slot) }))
    }
}
