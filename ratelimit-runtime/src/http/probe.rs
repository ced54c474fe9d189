//! Finds what lies further in on a route, although axum shows a layer only an opaque service.
//!
//! Cloning a route clones everything down to its handler. So a layer clones its route once, and
//! handlers and our other layers that are cloned meanwhile announce themselves through a
//! thread-local. What is found here only ever lifts a limit or lengthens a wait: handlers and
//! groups enforce their own regardless.

use std::{
    borrow::Cow,
    cell::{Cell, RefCell},
    sync::Arc,
};

use axum::{
    extract::MatchedPath,
    http::{Extensions, Method, request::Parts},
};

use crate::{
    client::Address,
    limiter::{Checkpoint, Declaration, RateLimiter, Snapshot, Target},
    policy::standard_method,
};

/// The config and the client that a request is checked with.
pub(super) type Arrival = (Snapshot, Option<Address>);

/// One of our layers on one route.
#[derive(Debug)]
pub(super) struct Route {
    pub limiter: RateLimiter,
    /// `None` for an exempt group.
    pub target: Option<Target>,
    /// For a group.
    id: Option<u64>,
    ahead: Option<Found>,
    /// The last declaration of those ahead.
    pub nearest: Option<Nearest>,
}

#[derive(Clone, Debug)]
pub(super) enum Found {
    Handler(&'static Declaration),
    Layer(Arc<Route>),
}

/// A handler's attribute, or a group's layer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Nearest {
    /// Tells declarations apart.
    id: u64,
    is_exempt: bool,
}

thread_local! {
    static PROBING: Cell<bool> = const { Cell::new(false) };
    static FOUND: RefCell<Option<Found>> = const { RefCell::new(None) };
}

/// The outermost prevails. Of several handlers behind one route an exempt one does, since the
/// others still meet the shadow limit.
#[inline]
pub(super) fn announce(found: impl FnOnce() -> Found) {
    if PROBING.get() {
        let (found, weight) = (found(), |found: &Found| found.nearest().map(|nearest| nearest.is_exempt));
        FOUND.with_borrow_mut(|so_far| {
            if so_far.as_ref().is_none_or(|so_far| weight(&found) > weight(so_far)) {
                *so_far = Some(found);
            }
        });
    }
}

impl Found {
    fn nearest(&self) -> Option<Nearest> {
        match *self {
            Self::Handler(declaration) => {
                let id = std::ptr::from_ref(declaration).addr() as u64;
                Some(Nearest { id, is_exempt: declaration.uses.is_empty() })
            }
            Self::Layer(ref route) => {
                route.nearest.or(route.id.map(|id| Nearest { id, is_exempt: route.target.is_none() }))
            }
        }
    }
}

impl Route {
    pub fn probe(
        limiter: &RateLimiter,
        target: Option<Target>,
        id: Option<u64>,
        inner: &impl Clone,
    ) -> Arc<Self> {
        FOUND.set(None);
        PROBING.set(true);
        drop(inner.clone());
        PROBING.set(false);
        let ahead = FOUND.take();
        let nearest = ahead.as_ref().and_then(Found::nearest);
        Arc::new(Self { limiter: limiter.clone(), target, id, ahead, nearest })
    }

    /// Any nearer declaration lifts a group's policy, and only an exemption the global limit.
    #[inline]
    pub fn checkpoint(
        &self,
        (config, client): Arrival,
        method: &Method,
        extensions: &Extensions,
    ) -> Option<Checkpoint<'_>> {
        let nearer = self.nearest.filter(|nearest| nearest.is_exempt || self.id.is_some());
        let lifted = nearer.map(|nearer| salt(nearer, method, extensions));
        Some(Checkpoint { config, client, target: Cow::Borrowed(self.target.as_ref()?), lifted })
    }

    /// `innermost` is the config of the last limiter whose layer the request has passed.
    pub fn checkpoints_ahead(
        &self,
        mut innermost: Option<Snapshot>,
        head: &Parts,
    ) -> Vec<Checkpoint<'static>> {
        let Parts { method, headers, extensions, .. } = head;
        let arrive = |config: Snapshot| (config.clone(), config.resolver.client(headers, extensions));
        let (mut checkpoints, mut next) = (Vec::new(), &self.ahead);
        while let Some(Found::Layer(route)) = next {
            let config = route.limiter.config();
            innermost = if route.id.is_none() { Some(config.clone()) } else { innermost };
            checkpoints.extend(route.checkpoint(arrive(config), method, extensions).map(|it| it.detached()));
            next = &route.ahead;
        }
        if let (Some(Found::Handler(declaration)), Some((config, client))) = (next, innermost.map(arrive)) {
            let target = Cow::Owned(Target::Handler(declaration));
            checkpoints.push(Checkpoint { config, client, target, lifted: None });
        }
        checkpoints
    }
}

/// A shadow limit is counted apart for each declaration and method, so that no route drains another's.
fn salt(nearer: Nearest, method: &Method, extensions: &Extensions) -> [u64; 2] {
    let method = standard_method(method).map_or(0, |place| place as u64 + 1);
    [nearer.id, method << 1 | u64::from(is_routed(extensions))]
}

/// Whether a route matched, rather than a fallback or a nested service.
pub(super) fn is_routed(extensions: &Extensions) -> bool {
    extensions.get::<MatchedPath>().is_some()
}
