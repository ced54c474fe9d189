use std::{
    any::{TypeId, type_name},
    borrow::Cow,
    fmt::{self, Display, Write},
    sync::Arc,
};

use axum::http::{HeaderName, request::Parts};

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
}

/// Writes a request's key, or says that it has none.
type KeyWriter = dyn Fn(&Parts, &mut dyn Write) -> Option<()> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Computed {
    pub write: Arc<KeyWriter>,
    /// The type of the user's closure, and of the extension that it reads.
    pub closure: TypeId,
    pub extension: Option<TypeId>,
    /// If so, two closures of one type may read different things.
    pub has_captures: bool,
}

impl Computed {
    pub fn value(&self, request: &Parts) -> Option<String> {
        let mut value = String::new();
        (self.write)(request, &mut value).map(|()| value)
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
    Computed(Computed),
    Value(String),
    Manual,
    And(Arc<[Key; 2]>),
    Or(Arc<[Key; 2]>),
}

impl Key {
    fn new(kind: impl Into<Cow<'static, str>>, source: Source) -> Self {
        Self { kind: kind.into(), source }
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

    /// Part of a request extension, such as the user that authentication inserted.
    ///
    /// Its kind is the type's name without its path. A plan whose branches read different things
    /// under one such name answers 500: use [`value`](Self::value), which names the kind.
    pub fn extension<T, V>(part: impl Fn(&T) -> V + Send + Sync + 'static) -> Self
    where
        T: Send + Sync + 'static,
        V: Display,
    {
        // Without its path, which may be spelt otherwise by another compiler.
        let name = type_name::<T>().rsplit("::").next().unwrap_or_default().trim_end_matches('>');
        Self::computed(format!("extension:{name}"), Some(TypeId::of::<T>()), move |request| {
            request.extensions.get().map(&part)
        })
    }

    /// A path parameter, decoded: `"id"` in the route `/users/{id}`.
    pub fn path_param(name: &str) -> Self {
        Self::new(format!("path:{name}"), Source::PathParam(name.into()))
    }

    /// The route that matched, such as `/users/{id}`.
    pub fn route() -> Self {
        Self::new("route", Source::Route)
    }

    /// Whatever a closure makes of the request.
    ///
    /// All closures are one kind of key, so a plan that has different ones in its branches answers
    /// 500: use [`value`](Self::value) there.
    pub fn from_fn<V: Display>(key: impl Fn(&Parts) -> Option<V> + Send + Sync + 'static) -> Self {
        Self::computed("closure", None, key)
    }

    fn computed<V: Display, F>(kind: impl Into<Cow<'static, str>>, extension: Option<TypeId>, key: F) -> Self
    where
        F: Fn(&Parts) -> Option<V> + Send + Sync + 'static,
    {
        let write =
            Arc::new(move |request: &Parts, out: &mut dyn Write| write!(out, "{}", key(request)?).ok());
        let (closure, has_captures) = (TypeId::of::<F>(), size_of::<F>() > 0);
        Self::new(kind, Source::Computed(Computed { write, closure, extension, has_captures }))
    }

    /// A value that a [plan](crate::Policy::plan) already has. `kind` keeps user 7 and team 7 apart.
    pub fn value(kind: &'static str, value: impl Display) -> Self {
        Self::new(kind, Source::Value(value.to_string()))
    }

    /// No part of the request: the key is given to a [`PolicyHandle`](crate::PolicyHandle).
    pub fn manual() -> Self {
        Self::new("manual", Source::Manual)
    }

    /// Both keys together. A request that lacks either lacks the pair.
    pub fn and(self, other: Self) -> Self {
        Self::new(format!("({self} + {other})"), Source::And(Arc::new([self, other])))
    }

    /// This key, or `other` for a request that lacks it.
    pub fn or(self, other: Self) -> Self {
        Self::new(format!("({self} | {other})"), Source::Or(Arc::new([self, other])))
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
        self.find(|source| !matches!(source, Source::Everyone | Source::Route)).is_none()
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
