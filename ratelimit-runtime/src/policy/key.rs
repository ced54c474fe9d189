use std::{
    any::TypeId,
    borrow::Cow,
    fmt::{self, Display, Write},
    sync::Arc,
};

use axum::http::{Extensions, HeaderName, request::Parts};

use super::inputs::{Inputs, Takes, Wanted};

/// Whose a limit is: requests with the same key share their allowance.
///
/// A request that lacks the key is counted under its client's address instead, apart from all
/// real keys. Keys of different kinds never share a counter, and a key is kept only as a 16-byte
/// digest, however long it is.
///
/// ```
/// # use ratelimit_runtime::Key;
/// #[derive(Clone)]
/// struct User { id: u64 }
///
/// let caller = Key::extension(|user: &User| user.id).or(Key::header("x-api-key"));
/// let caller_on_each_route = caller.and(Key::route());
/// ```
#[derive(Clone)]
#[must_use]
pub struct Key {
    /// The kind of key. It goes into the digest, so stored counters depend on its spelling.
    pub(crate) kind: Cow<'static, str>,
    pub(crate) source: Source,
    /// Whether its values may be shown.
    pub(crate) is_readable: bool,
}

/// Writes a request's key, or says that it has none.
type KeyWriter = dyn Fn(Inputs<'_>, &mut dyn Write) -> Option<()> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Computed {
    pub write: Arc<KeyWriter>,
    /// The type of the user's closure.
    pub closure: TypeId,
    /// Unless it reads the request.
    pub wants: Option<fn() -> Wanted>,
    /// If so, two closures of one type may read different things.
    pub has_captures: bool,
}

impl Computed {
    pub fn value(&self, inputs: Inputs<'_>) -> Option<String> {
        let mut value = String::new();
        (self.write)(inputs, &mut value).map(|()| value)
    }

    pub fn wanted(&self) -> Option<Wanted> {
        self.wants.map(|wanted| wanted())
    }
}

#[derive(Clone)]
pub(crate) enum Source {
    Everyone,
    Ip,
    /// `None` if the name is not a header's, which `build` reports.
    Header(Option<HeaderName>),
    PathParam(Box<str>),
    Route,
    Method,
    Computed(Computed),
    Value(String),
    Manual,
    And(Arc<[Key; 2]>),
    Or(Arc<[Key; 2]>),
}

impl Key {
    fn new(kind: impl Into<Cow<'static, str>>, source: Source) -> Self {
        let is_readable = match &source {
            Source::And(pair) | Source::Or(pair) => pair.iter().all(|key| key.is_readable),
            source => matches!(source, Source::Everyone | Source::Ip | Source::Route | Source::Method),
        };
        Self { kind: kind.into(), source, is_readable }
    }

    pub(crate) fn everyone() -> Self {
        Self::new("everyone", Source::Everyone)
    }

    /// The client's address, with IPv6 addresses grouped by prefix.
    pub fn ip() -> Self {
        Self::new("ip", Source::Ip)
    }

    /// A header's first value, unless it is empty.
    ///
    /// The client chooses this value and can change it at will, so add a per-IP limit with
    /// [`Policy::and`](crate::Policy::and), or key on the verified user instead.
    pub fn header(name: &str) -> Self {
        let kind = format!("header:{}", name.to_ascii_lowercase());
        Self::new(kind, Source::Header(name.parse().ok()))
    }

    /// Part of a `T`, such as the user: the one that middleware inserted among the request's
    /// extensions, or else the handler's argument of the type `T`, `Option<T>` or `Arc<T>`.
    ///
    /// Its kind is the type's name without its path. A plan whose branches read different things
    /// under one such name answers 500: use [`value`](Self::value), which names the kind.
    pub fn extension<T, V>(part: impl Fn(&T) -> V + Send + Sync + 'static) -> Self
    where
        T: Send + Sync + 'static,
        V: Display,
    {
        let kind = format!("extension:{}", Wanted::of::<T>().name);
        Self::computed(kind, Some(Wanted::of::<T>), move |inputs| inputs.get().map(&part))
    }

    /// A path parameter, decoded: `"id"` in the route `/users/{id}`.
    ///
    /// All spellings of a whole number are one key, and so are those of a UUID.
    pub fn path_param(name: &str) -> Self {
        Self::new(format!("path:{name}"), Source::PathParam(name.into()))
    }

    /// The route that matched, such as `/users/{id}`.
    pub fn route() -> Self {
        Self::new("route", Source::Route)
    }

    /// The request's method. `HEAD` counts as `GET`, and all that HTTP itself does not define are one.
    pub fn method() -> Self {
        Self::new("method", Source::Method)
    }

    /// Whatever a closure makes of the request.
    ///
    /// All closures are one kind of key, so a plan that has different ones in its branches answers
    /// 500: use [`value`](Self::value) there.
    pub fn from_fn<V: Display>(key: impl Fn(&Parts) -> Option<V> + Send + Sync + 'static) -> Self {
        Self::computed("closure", None, move |inputs| key(inputs.request?))
    }

    fn computed<V: Display, F>(
        kind: impl Into<Cow<'static, str>>,
        wants: Option<fn() -> Wanted>,
        key: F,
    ) -> Self
    where
        F: Fn(Inputs<'_>) -> Option<V> + Send + Sync + 'static,
    {
        let write =
            Arc::new(move |inputs: Inputs<'_>, out: &mut dyn Write| write!(out, "{}", key(inputs)?).ok());
        let (closure, has_captures) = (TypeId::of::<F>(), size_of::<F>() > 0);
        Self::new(kind, Source::Computed(Computed { write, closure, wants, has_captures }))
    }

    /// A value that a [plan](crate::Policy::plan) already has. `kind` keeps user 7 and team 7 apart.
    pub fn value(kind: &'static str, value: impl Display) -> Self {
        Self::new(kind, Source::Value(value.to_string()))
    }

    /// No part of the request: an attribute's `key = …` gives it, or a [`PolicyHandle`](crate::PolicyHandle)'s caller.
    pub fn manual() -> Self {
        Self::new("manual", Source::Manual)
    }

    /// Says that its values are no secret, like user ids, so that logs, observers and the admin page may
    /// show them. Addresses, routes and methods always are. Any other key is shown as a digest.
    pub fn readable(self) -> Self {
        Self { is_readable: true, ..self }
    }

    /// Both keys together. A request that lacks either lacks the pair.
    pub fn and(self, other: Self) -> Self {
        Self::new(format!("({self} + {other})"), Source::And(Arc::new([self, other])))
    }

    /// This key, or `other` for a request that lacks it.
    pub fn or(self, other: Self) -> Self {
        Self::new(format!("({self} | {other})"), Source::Or(Arc::new([self, other])))
    }

    /// What a plan may have chosen under a `kind`, for a request whose key is `text`.
    pub(crate) fn of_kind(kind: &str, text: &str) -> Option<Self> {
        let source = match kind.split_once(':').unwrap_or((kind, "")) {
            _ if kind.starts_with('(') || ["ip", "everyone"].contains(&kind) => return None,
            ("header", name) => Source::Header(name.parse().ok()),
            ("path", name) => Source::PathParam(name.into()),
            ("extension" | "closure" | "manual" | "route" | "method", _) => Source::Manual,
            _ => Source::Value(text.into()),
        };
        Some(Self::new(kind.to_owned(), source))
    }

    /// One that shares the counters of all keys of a `kind`.
    #[cfg(feature = "admin")]
    pub(crate) fn standing_for(kind: &str) -> Self {
        Self::new(kind.to_owned(), Source::Manual)
    }

    pub(crate) fn needs_address(&self) -> bool {
        match &self.source {
            Source::And(pair) => pair.iter().any(Self::needs_address),
            source => matches!(source, Source::Ip),
        }
    }

    /// The first of the plain keys in this one that `wanted` picks.
    pub(crate) fn find(&self, wanted: impl Fn(&Source) -> bool + Copy) -> Option<&Self> {
        match &self.source {
            Source::And(pair) | Source::Or(pair) => pair.iter().find_map(|key| key.find(wanted)),
            source => wanted(source).then_some(self),
        }
    }

    /// The closures in this key.
    pub(crate) fn closures(&self) -> Vec<&Computed> {
        match &self.source {
            Source::And(pair) | Source::Or(pair) => pair.iter().flat_map(Self::closures).collect(),
            Source::Computed(computed) => vec![computed],
            _ => Vec::new(),
        }
    }

    /// What keeps any request from having this key.
    pub(crate) fn fault(&self) -> Option<String> {
        let bad = self.find(|source| matches!(source, Source::Header(None)))?;
        Some(format!("the key {:?} does not name a header", bad.kind))
    }

    /// Whether it is the same for all clients, so that one of them can use up the others' share.
    pub(crate) fn is_common(&self) -> bool {
        self.find(|source| !matches!(source, Source::Everyone | Source::Route | Source::Method)).is_none()
    }

    /// Whether an attribute's `key` has a place in it.
    pub(crate) fn takes_manual(&self) -> bool {
        self.find(|source| matches!(source, Source::Manual)).is_some()
    }

    /// Whether no request can have this key by itself.
    pub(crate) fn needs_manual(&self) -> bool {
        match &self.source {
            Source::And(pair) => pair.iter().any(Self::needs_manual),
            Source::Or(pair) => pair.iter().all(Self::needs_manual),
            source => matches!(source, Source::Manual),
        }
    }

    /// How many of its parts one text stands in for, by hand.
    pub(crate) fn texts(&self) -> usize {
        match &self.source {
            Source::And(pair) => pair.iter().map(Self::texts).sum(),
            Source::Or(pair) => pair.iter().map(Self::texts).find(|texts| *texts > 0).unwrap_or(0),
            Source::Everyone | Source::Ip | Source::Value(_) => 0,
            _ => 1,
        }
    }

    /// Whether some of it must come from one of a handler's arguments.
    pub(crate) fn reads_argument(&self, takes: Takes, inserted: &Extensions) -> bool {
        let is_argument =
            |it: &Computed| it.wanted().is_some_and(|wanted| wanted.is_argument(takes, inserted));
        self.find(|source| matches!(source, Source::Computed(it) if is_argument(it))).is_some()
    }

    /// Whether middleware may yet supply this key to a request that lacks it.
    pub(crate) fn may_come_later(&self) -> bool {
        self.find(|source| matches!(source, Source::Computed(_))).is_some()
    }
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Key").field(&self.kind).finish()
    }
}
