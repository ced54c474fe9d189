//! A policy as the user writes it.

use std::{fmt, sync::Arc, time::Duration};

use axum::{
    http::{Method, request::Parts},
    response::{IntoResponse, Response},
};

use super::{
    key::{Key, Source},
    limit::Limit,
    methods::Methods,
    plan::Plan,
};
use crate::{
    algorithm::{Micros, micros},
    rejection::{Rejection, Responder, responder},
};

/// Limits that apply together, each with its key.
///
/// Options such as [`cost`](Self::cost) are set on the limits joined so far, so
/// `a.report_only().and(b)` enforces `b`, and `a.and(b).report_only()` enforces neither.
#[derive(Clone)]
#[must_use]
pub struct Policy {
    pub(crate) parts: Vec<Part>,
}

#[derive(Clone)]
pub(crate) struct Part {
    pub kind: PartKind,
    pub options: Options,
}

#[derive(Clone)]
pub(crate) enum PartKind {
    Limit(Limit, Key),
    Plan(Plan),
}

type Cost = Arc<dyn Fn(&Parts) -> u64 + Send + Sync>;
type CountIf = Arc<dyn Fn(&Response) -> bool + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub name: Option<Arc<str>>,
    pub cost: Option<Cost>,
    pub count_if: Option<CountIf>,
    pub on_rejected: Option<Responder>,
    pub anonymous: Option<Arc<Policy>>,
    /// Unless it applies to all.
    pub methods: Option<Methods>,
    pub bans: Option<Arc<[Micros]>>,
    pub report_only: bool,
    pub local: bool,
}

impl Options {
    /// What is wrong with the bans of a limit on `key`, or of a plan.
    pub fn fault_in_bans(&self, key: Option<&Key>) -> Option<&'static str> {
        const SPANS: std::ops::RangeInclusive<Micros> = 1000..=366 * 86_400 * 1_000_000;
        match self.bans.as_deref()? {
            _ if key.is_some_and(Key::is_common) => Some("a limit for everyone cannot ban"),
            bans if bans.is_empty() || !bans.iter().all(|ban| SPANS.contains(ban)) => {
                Some("`ban` needs times from 1 ms to 366 days")
            }
            _ => None,
        }
    }

    #[inline]
    pub fn apply_to(&self, request: &Parts) -> bool {
        self.methods.as_ref().is_none_or(|methods| methods.contains(&request.method))
    }

    /// Gives a limit that a plan chose the plan's options, where it has none of its own.
    pub fn inherit(&mut self, plan: &Self) {
        self.cost = self.cost.take().or_else(|| plan.cost.clone());
        self.count_if = self.count_if.take().or_else(|| plan.count_if.clone());
        self.on_rejected = self.on_rejected.take().or_else(|| plan.on_rejected.clone());
        self.methods = self.methods.take().or_else(|| plan.methods.clone());
        self.report_only |= plan.report_only;
        self.local |= plan.local;
    }
}

/// A [`Policy`]. The trait exists to explain why a bare [`Limit`] is not one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a policy: a `Limit` must say whose it is",
    label = "add `.per_ip()`, `.per(key)` or `.for_everyone()`"
)]
pub trait IntoPolicy: sealed::Sealed {
    #[doc(hidden)]
    fn into_policy(self) -> Policy;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Policy {}
}

#[diagnostic::do_not_recommend]
impl IntoPolicy for Policy {
    fn into_policy(self) -> Policy {
        self
    }
}

impl Limit {
    /// Gives each client address this limit.
    pub fn per_ip(self) -> Policy {
        self.per(Key::ip())
    }

    /// Gives each value of `key` this limit.
    pub fn per(self, key: Key) -> Policy {
        Policy::of(PartKind::Limit(self, key)).with(|options| options.name = self.name.map(Arc::from))
    }

    /// Has all clients share this limit, so that one of them can use it up.
    pub fn for_everyone(self) -> Policy {
        self.per(Key::everyone())
    }
}

impl Policy {
    pub(super) fn of(kind: PartKind) -> Self {
        let options = Options::default();
        Self { parts: vec![Part { kind, options }] }
    }

    /// A policy that limits nothing: it declares a name, or is a plan's answer for some callers.
    pub fn unlimited() -> Self {
        Self { parts: Vec::new() }
    }

    /// Both policies. A request that one refuses spends nothing from the other.
    ///
    /// A policy has at most 8 limits, and at most one of them a queue.
    pub fn and(mut self, other: impl IntoPolicy) -> Self {
        self.parts.extend(other.into_policy().parts);
        self
    }

    /// Weighs each request against the time-based limits. A request costs at least 1, and an
    /// attribute's `cost` multiplies this one.
    pub fn cost(self, cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        let cost: Cost = Arc::new(cost);
        self.with(|options| options.cost = Some(cost.clone()))
    }

    /// Counts only the requests whose response `counts`, such as failed logins.
    ///
    /// Permits are taken first and are pending until the response, so parallel requests cannot
    /// pass the limit. A request that only pending permits hold back waits for them, up to
    /// [`max_wait`](Limit::max_wait). A request that ends with no response stays counted.
    pub fn count_if(self, counts: impl Fn(&Response) -> bool + Send + Sync + 'static) -> Self {
        let counts: CountIf = Arc::new(counts);
        self.with(|options| options.count_if = Some(counts.clone()))
    }

    /// Writes this policy's refusals, in place of [`Builder::on_rejected`](crate::Builder::on_rejected).
    pub fn on_rejected<F>(self, respond: impl Fn(Rejection, Parts) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        let respond = responder(respond);
        self.with(|options| options.on_rejected = Some(respond.clone()))
    }

    /// Applies only to requests with one of these methods. `GET` takes in `HEAD`, as axum's routes do.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        let methods = Methods::new(methods);
        self.with(|options| options.methods = Some(methods.clone()))
    }

    /// Each time that a key goes over a limit, refuses it for the next of these times, and then always for the last.
    ///
    /// Retries do not lengthen a ban. Offences are forgotten once the key has been quiet, after its ban,
    /// for as long as the longest. A limit for everyone cannot ban.
    pub fn ban(self, times: impl IntoIterator<Item = Duration>) -> Self {
        let bans: Arc<[_]> = times.into_iter().map(micros).collect();
        self.with(|options| options.bans = Some(bans.clone()))
    }

    /// Lets every request through at once, and logs and counts those that were over the limit.
    pub fn report_only(self) -> Self {
        self.with(|options| options.report_only = true)
    }

    /// Counts in this process alone, even if the limiter has a shared store.
    pub fn local(self) -> Self {
        self.with(|options| options.local = true)
    }

    /// Of its limits, other than what plans choose.
    pub(crate) fn limits(&self) -> impl Iterator<Item = (&Limit, &Key)> {
        self.parts.iter().filter_map(|part| match &part.kind {
            PartKind::Limit(limit, key) => Some((limit, key)),
            PartKind::Plan(_) => None,
        })
    }

    fn with(mut self, set: impl Fn(&mut Options)) -> Self {
        self.parts.iter_mut().for_each(|part| set(&mut part.options));
        self
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.options.name.iter().try_for_each(|name| write!(f, "{name}: "))?;
        match &self.kind {
            PartKind::Limit(limit, Key { source: Source::Everyone, .. }) => {
                write!(f, "{limit}, for everyone")
            }
            PartKind::Limit(limit, key) => write!(f, "{limit}, per {key}"),
            PartKind::Plan(_) => write!(f, "chosen for each request"),
        }?;
        self.options.methods.iter().try_for_each(|methods| write!(f, " ({methods})"))?;
        let notes = [
            (self.options.cost.is_some(), "weighted"),
            (self.options.count_if.is_some(), "some outcomes"),
            (self.options.bans.is_some(), "bans"),
            (self.options.local, "local"),
            (self.options.report_only, "report only"),
        ];
        notes.iter().filter(|(applies, _)| *applies).try_for_each(|(_, note)| write!(f, " ({note})"))
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.parts.iter().map(Part::to_string)).finish()
    }
}
