//! What a request has paid in advance to limits that a declaration further in will lift.

use std::sync::{Arc, Mutex, PoisonError};

use smallvec::SmallVec;

use super::admission::Admission;

/// Shared by the request, which refunds it, and the response, which concludes what is left.
#[derive(Clone)]
pub(crate) struct Deposit(Arc<Mutex<Admission>>);

/// A request's deposits, each with whether it stands in for a global limit.
#[derive(Clone, Default)]
pub(crate) struct Deposits(SmallVec<[(Deposit, bool); 1]>);

/// Which deposits a declaration lifts.
#[derive(Clone, Copy)]
pub(crate) enum Lifts {
    Groups,
    Everything,
}

impl Deposit {
    pub fn take(&self) -> Admission {
        self.with(std::mem::take)
    }

    pub fn with<R>(&self, change: impl FnOnce(&mut Admission) -> R) -> R {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Deposits {
    pub fn add(&mut self, admission: Admission, is_global: bool) -> Deposit {
        let deposit = Deposit(Arc::new(Mutex::new(admission)));
        self.0.push((deposit.clone(), is_global));
        deposit
    }

    #[inline]
    pub fn lifted(&self, lifts: Lifts) -> impl Iterator<Item = &Deposit> {
        self.0.iter().filter_map(move |(deposit, is_global)| {
            (!is_global || matches!(lifts, Lifts::Everything)).then_some(deposit)
        })
    }

    #[inline]
    pub fn refund(&self, lifts: Lifts) {
        self.lifted(lifts).for_each(|deposit| deposit.take().refund());
    }
}
