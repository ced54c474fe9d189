//! Has the compiler confirm why a function in an annotated block is left unlimited.
//!
//! A method of [`Probe`] is the inherent one if its bounds may hold, and otherwise that of [`Otherwise`].

use std::marker::PhantomData;

use axum::{
    Router,
    extract::{FromRequest, FromRequestParts},
    response::IntoResponse,
    routing::MethodRouter,
};

#[derive(Debug)]
pub struct Probe<T: ?Sized, S, M>(PhantomData<T>, PhantomData<(S, M)>);

#[must_use]
pub const fn probe<T: ?Sized, S, M>(_: &T) -> Probe<T, S, M> {
    Probe(PhantomData, PhantomData)
}

/// A function that must have an attribute.
#[derive(Debug)]
pub struct Handler;

/// A function that may route a closure.
#[derive(Debug)]
pub struct Routes;

#[diagnostic::on_unimplemented(
    message = "this may be a handler, and would be left unlimited",
    label = "give the function a rate limiting attribute of its own"
)]
pub trait IsHelper {}

#[diagnostic::on_unimplemented(
    message = "this builds routes, so a closure or a call in it may be left unlimited",
    label = "write `Router` or `MethodRouter` here, and route handlers by their names"
)]
pub trait IsNoRouter {}

#[diagnostic::do_not_recommend]
impl IsHelper for () {}
#[diagnostic::do_not_recommend]
impl IsNoRouter for () {}

pub fn is_helper(_: impl IsHelper) {}
pub fn is_no_router(_: impl IsNoRouter) {}

impl<T: FromRequestParts<S>, S> Probe<T, S, ()> {
    #[must_use]
    pub fn extracts_parts(self) -> Handler {
        Handler
    }
}

impl<T: FromRequest<S, M>, S, M> Probe<T, S, M> {
    #[must_use]
    pub fn extracts(self) -> Handler {
        Handler
    }
}

impl<T: IntoResponse> Probe<T, (), ()> {
    #[must_use]
    pub fn responds(self) -> Handler {
        Handler
    }
}

impl<T: Future> Probe<T, (), ()> {
    #[must_use]
    pub fn is_future(self) -> Handler {
        Handler
    }
}

pub trait Routing {}

impl<S> Routing for Router<S> {}
impl<S, E> Routing for MethodRouter<S, E> {}
impl<T: Routing> Routing for Option<T> {}
impl<T: Routing, E> Routing for Result<T, E> {}
impl<P, T: Routing> Routing for (P, T) {}
impl<T: Routing> Routing for Vec<T> {}

impl<T: Routing> Probe<T, (), ()> {
    #[must_use]
    pub fn routes(self) -> Routes {
        Routes
    }
}

pub trait Otherwise: Sized {
    fn extracts_parts(self) {}
    fn extracts(self) {}
    fn responds(self) {}
    #[expect(clippy::wrong_self_convention, reason = "like the method that it stands in for")]
    fn is_future(self) {}
    fn routes(self) {}
}

impl<T: ?Sized> Otherwise for Probe<T, (), ()> {}
