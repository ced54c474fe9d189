//! What the user's closures read: a request, and values that are found by their type.

use std::{
    any::{Any, TypeId, type_name},
    sync::Arc,
};

use axum::{
    body::Bytes,
    http::{Extensions, request::Parts},
};
use smallvec::{SmallVec, smallvec};

/// A handler's arguments, or a value that was given by hand.
pub trait Values: Send {
    fn all(&self) -> SmallVec<[&dyn Any; 4]>;
}

impl Values for &(dyn Any + Send + Sync) {
    fn all(&self) -> SmallVec<[&dyn Any; 4]> {
        smallvec![*self as &dyn Any]
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub request: Option<&'a Parts>,
    pub values: Option<&'a dyn Values>,
}

impl<'a> Inputs<'a> {
    /// From the request's extensions, or else from the values.
    pub fn get<T: Send + Sync + 'static>(self) -> Option<&'a T> {
        let unwrap = |value: &'a dyn Any| {
            (value.downcast_ref::<T>())
                .or_else(|| value.downcast_ref::<Option<T>>()?.as_ref())
                .or_else(|| value.downcast_ref::<Arc<T>>().map(Arc::as_ref))
        };
        let inserted = self.request.and_then(|request| request.extensions.get());
        let values = self.values.filter(|_| self.request.is_none() || !is_body(TypeId::of::<T>()));
        inserted.or_else(|| values?.all().into_iter().find_map(unwrap))
    }
}

/// Says whether a handler has an argument of a type.
pub(crate) type Takes = fn(TypeId) -> bool;

/// A type that a closure reads.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    /// Without its path, which may be spelt otherwise by another compiler.
    pub name: &'static str,
    /// Those in which [`Inputs::get`] finds it.
    pub forms: [TypeId; 3],
    is_in: fn(&Extensions) -> bool,
}

impl Wanted {
    pub fn of<T: Send + Sync + 'static>() -> Self {
        Self {
            name: type_name::<T>().rsplit("::").next().unwrap_or_default().trim_end_matches('>'),
            forms: [TypeId::of::<T>(), TypeId::of::<Option<T>>(), TypeId::of::<Arc<T>>()],
            is_in: |extensions| extensions.get::<T>().is_some(),
        }
    }

    /// Whether it must come from one of the handler's arguments.
    pub fn is_argument(&self, takes: Takes, inserted: &Extensions) -> bool {
        self.forms.into_iter().any(takes) && !is_body(self.forms[0]) && !(self.is_in)(inserted)
    }
}

/// Middleware may insert a user's name as a `String`, but as an argument that is whatever the client sent.
fn is_body(argument: TypeId) -> bool {
    argument == TypeId::of::<String>() || argument == TypeId::of::<Bytes>()
}
