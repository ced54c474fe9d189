//! Policies that are chosen for each request.

use std::{pin::Pin, sync::Arc};

use axum::http::request::Parts;

use super::{
    definition::{IntoPolicy, Part, PartKind, Policy},
    inputs::{Inputs, Wanted},
};

type PolicyFuture = Pin<Box<dyn Future<Output = Policy> + Send>>;
/// Answers `None` if the inputs lack what it chooses by.
type Choose<T> = Arc<dyn Fn(Inputs<'_>) -> Option<T> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Plan {
    pub chooser: Chooser,
    /// Unless it reads the request.
    pub wants: Option<Wanted>,
}

#[derive(Clone)]
pub(crate) enum Chooser {
    Plain(Choose<Policy>),
    Async(Choose<PolicyFuture>),
}

impl Part {
    pub fn is_plan_for(&self) -> bool {
        matches!(&self.kind, PartKind::Plan(plan) if plan.wants.is_some())
    }
}

impl Policy {
    /// A policy that is chosen for each request.
    ///
    /// A key keeps what it has used when its plan changes. Limits are matched from plan to plan by
    /// their windows, and a window that is new to the key starts from the usage of the nearest old one.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use ratelimit_runtime::{Limit, Policy};
    /// # const MINUTE: Duration = Duration::from_secs(60);
    /// let api = Policy::plan(|request| {
    ///     let count = if request.headers.contains_key("x-beta") { 20 } else { 100 };
    ///     Limit::fixed_window(count, MINUTE).per_ip()
    /// });
    /// ```
    pub fn plan(choose: impl Fn(&Parts) -> Self + Send + Sync + 'static) -> Self {
        Self::chosen_by(None, Chooser::Plain(Arc::new(move |inputs| inputs.request.map(&choose))))
    }

    /// A [`plan`](Self::plan) that has to wait for its answer, from a database for example.
    ///
    /// The future cannot borrow from the request: copy what it needs first.
    pub fn plan_async<F>(choose: impl Fn(&Parts) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Self> + Send + 'static,
    {
        Self::chosen_by(None, Chooser::Async(Arc::new(move |inputs| Some(Box::pin(choose(inputs.request?))))))
    }

    /// A [`plan`](Self::plan) that is chosen by a `T`, such as the user.
    ///
    /// It is found as for [`Key::extension`](crate::Key::extension). A request that has none gets
    /// the [`anonymous`](Self::anonymous) policy, or else a 500.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use ratelimit_runtime::{Key, Limit, Policy};
    /// # struct User { id: u64, per_minute: u64 }
    /// # const MINUTE: Duration = Duration::from_secs(60);
    /// let api = Policy::plan_for(|user: &User| {
    ///     Limit::fixed_window(user.per_minute, MINUTE).per(Key::value("user", user.id))
    /// })
    /// .anonymous(Limit::fixed_window(20, MINUTE).per_ip());
    /// ```
    pub fn plan_for<T: Send + Sync + 'static>(choose: impl Fn(&T) -> Self + Send + Sync + 'static) -> Self {
        Self::chosen_by(
            Some(Wanted::of::<T>()),
            Chooser::Plain(Arc::new(move |inputs| inputs.get().map(&choose))),
        )
    }

    /// A [`plan_for`](Self::plan_for) that has to wait for its answer.
    ///
    /// The future cannot borrow from the `T`: copy what it needs first.
    pub fn plan_for_async<T, F>(choose: impl Fn(&T) -> F + Send + Sync + 'static) -> Self
    where
        T: Send + Sync + 'static,
        F: Future<Output = Self> + Send + 'static,
    {
        let chooser = Chooser::Async(Arc::new(move |inputs| Some(Box::pin(choose(inputs.get()?)))));
        Self::chosen_by(Some(Wanted::of::<T>()), chooser)
    }

    /// What a [`plan_for`](Self::plan_for) gives a request that lacks its `T`.
    pub fn anonymous(mut self, policy: impl IntoPolicy) -> Self {
        let (policy, has_any) = (Arc::new(policy.into_policy()), self.parts.iter().any(Part::is_plan_for));
        // With none, `build` finds it in the wrong place.
        for part in self.parts.iter_mut().filter(|part| part.is_plan_for() || !has_any) {
            part.options.anonymous.get_or_insert_with(|| policy.clone());
        }
        self
    }

    fn chosen_by(wants: Option<Wanted>, chooser: Chooser) -> Self {
        Self::of(PartKind::Plan(Plan { chooser, wants }))
    }
}
