//! Runs a handler's extractors apart from its body, so that limits can come between them.

use std::any::{Any, TypeId};

use axum::{
    extract::{FromRequest, FromRequestParts, Request},
    response::{IntoResponse, Response},
};
use smallvec::{SmallVec, smallvec};

use super::future::HandlerFuture;
use crate::policy::Values;

/// The call of a handler whose arguments are ready, or what an extractor answered.
pub type Extracted = Result<Box<dyn Invocation>, Response>;

/// An [`Endpoint`](crate::Endpoint)'s function. `T` is as for axum's `Handler`.
pub trait Function<T, S> {
    const HAS_ARGUMENTS: bool = true;

    fn takes(argument: TypeId) -> bool;
    fn extract(self, request: Request, state: S) -> HandlerFuture<Extracted>;
}

pub trait Invocation: Values {
    fn call(self: Box<Self>) -> HandlerFuture<Response>;
}

struct Ready<F, A>(F, A);

impl<R: IntoResponse + 'static, S> Function<((),), S> for fn() -> HandlerFuture<R> {
    const HAS_ARGUMENTS: bool = false;

    fn takes(_: TypeId) -> bool {
        false
    }

    fn extract(self, _: Request, _: S) -> HandlerFuture<Extracted> {
        Box::pin(async move { Ok(Box::new(Ready(self, ())) as _) })
    }
}

macro_rules! ready {
    ($($argument:ident)*) => {
        #[allow(non_snake_case)]
        impl<R, $($argument: Send + 'static),*> Values for Ready<fn($($argument),*) -> R, ($($argument,)*)> {
            fn all(&self) -> SmallVec<[&dyn Any; 4]> {
                let ($($argument,)*) = &self.1;
                smallvec![$($argument as &dyn Any),*]
            }
        }

        #[allow(non_snake_case)]
        impl<R: IntoResponse + 'static, $($argument: Send + 'static),*> Invocation
            for Ready<fn($($argument),*) -> HandlerFuture<R>, ($($argument,)*)>
        {
            fn call(self: Box<Self>) -> HandlerFuture<Response> {
                let Ready(function, ($($argument,)*)) = *self;
                Box::pin(async move { function($($argument),*).await.into_response() })
            }
        }
    };
}

/// Only the last argument can read the body.
macro_rules! functions {
    () => { ready!(); };
    ($last:ident $($other:ident)*) => {
        #[diagnostic::do_not_recommend]
        #[allow(non_snake_case, unused_mut)]
        impl<R, S, Via, $($other,)* $last> Function<(Via, $($other,)* $last), S> for fn($($other,)* $last) -> HandlerFuture<R>
        where
            R: IntoResponse + 'static,
            S: Send + Sync + 'static,
            $($other: FromRequestParts<S> + Send + 'static,)*
            $last: FromRequest<S, Via> + Send + 'static,
        {
            fn takes(argument: TypeId) -> bool {
                [$(TypeId::of::<$other>(),)* TypeId::of::<$last>()].contains(&argument)
            }

            fn extract(self, request: Request, state: S) -> HandlerFuture<Extracted> {
                Box::pin(async move {
                    let (mut head, body) = request.into_parts();
                    $(let $other = $other::from_request_parts(&mut head, &state).await.map_err(IntoResponse::into_response)?;)*
                    let $last = $last::from_request(Request::from_parts(head, body), &state).await;
                    Ok(Box::new(Ready(self, ($($other,)* $last.map_err(IntoResponse::into_response)?,))) as _)
                })
            }
        }
        ready!($($other)* $last);
        functions!($($other)*);
    };
}

functions!(A B C D E F G H I J K L M N O P);
