//! What an attribute makes of a handler.

use std::{
    borrow::Cow,
    fmt,
    future::{Pending, pending, ready},
    marker::PhantomData,
    ops::Deref,
};

use axum::{
    extract::Request,
    handler::Handler,
    response::{IntoResponse, Response},
};

use super::{
    context::RequestContext,
    function::Function,
    future::{HandlerFuture, ResponseFuture},
    pass::{Next, pass},
    probe::{self, Found},
    stages::{Staged, Supplier, pass_in_stages},
};
use crate::{
    limiter::{Checkpoint, Declaration, Lifts, Target},
    observe::complain,
    rejection::Rejection,
    store::Reason,
};

/// A handler under `#[enable_rate_limiting]` or `#[disable_rate_limiting]`.
///
/// Route it like any handler. It cannot be called like a function, since that would skip its
/// limit unnoticed:
///
/// ```compile_fail
/// #[ratelimit_runtime::enable_rate_limiting("login")]
/// async fn login() {}
///
/// # #[tokio::main] async fn main() {
/// login().await;
/// # }
/// ```
///
/// A unit test says so instead:
///
/// ```
/// #[ratelimit_runtime::enable_rate_limiting("login")]
/// async fn login() {}
///
/// # #[tokio::main] async fn main() {
/// login.unlimited()().await;
/// # }
/// ```
pub struct Endpoint<F, const IS_LIMITED: bool = true> {
    declaration: &'static Declaration,
    function: F,
    supplier: Option<Supplier>,
}

impl<F: Copy, const IS_LIMITED: bool> Endpoint<F, IS_LIMITED> {
    #[doc(hidden)]
    pub const fn new(declaration: &'static Declaration, supplier: Option<Supplier>, function: F) -> Self {
        Self { declaration, function, supplier }
    }

    /// The handler as a plain async function, with no limit.
    ///
    /// If its return type has an `impl Trait` in it, the function returns a `Response`.
    pub const fn unlimited(&self) -> F {
        self.function
    }
}

impl<F: Copy, const IS_LIMITED: bool> Clone for Endpoint<F, IS_LIMITED> {
    #[inline]
    fn clone(&self) -> Self {
        probe::announce(|| Found::Handler(self.declaration));
        Self { ..*self }
    }
}

impl<F, T, S, const IS_LIMITED: bool> Handler<T, S> for Endpoint<F, IS_LIMITED>
where
    F: Handler<T, S, Future = HandlerFuture<Response>> + Function<T, S> + Copy,
    T: 'static,
    S: Send + 'static,
{
    type Future = ResponseFuture<HandlerFuture<Response>>;

    #[inline]
    fn call(self, request: Request, state: S) -> Self::Future {
        let (Self { declaration, function, supplier }, is_exempt) = (self, !IS_LIMITED);
        let context = RequestContext::of(request.extensions());
        if let Some(context) = context {
            if context.group_applied || (is_exempt && context.global_applied) {
                warn_of_hiding(declaration);
            }
            context.lift(if is_exempt { Lifts::Everything } else { Lifts::Groups });
        }
        if is_exempt {
            return ResponseFuture::new(function.call(request, state), None);
        }
        let Some(context @ RequestContext { config: Some(config), .. }) = context else {
            return ResponseFuture::boxed(ready(uncovered(declaration).into_response()));
        };
        let client = context.client(request.headers(), request.extensions());
        let target = Cow::Owned(Target::Handler(declaration));
        let checkpoint = Checkpoint { config: config.clone(), client, target, lifted: None };
        let gave_up = context.has_given_up();
        if supplier.is_some()
            || F::HAS_ARGUMENTS && checkpoint.may_read_arguments(F::takes, request.extensions())
        {
            let extract = Box::new(move |request| function.extract(request, state));
            let handler = Staged { takes: F::takes, supplier, extract };
            return ResponseFuture::new(pass_in_stages(checkpoint, gave_up, request, handler), None);
        }
        pass(checkpoint, None, gave_up, request, Call { function, state, extractors: PhantomData })
    }
}

struct Call<F, T, S> {
    function: F,
    state: S,
    extractors: PhantomData<fn() -> T>,
}

impl<F: Handler<T, S>, T: 'static, S: Send + 'static> Next<axum::body::Body> for Call<F, T, S> {
    type Future = F::Future;

    #[inline]
    fn call(self, request: Request) -> F::Future {
        self.function.call(request, self.state)
    }

    fn detach(self) -> impl FnOnce(Request) -> F::Future + Send + 'static {
        |request| self.call(request)
    }
}

#[cold]
fn uncovered(Declaration { handler, complaints, uses, .. }: &Declaration) -> Rejection {
    let fix = "add `.layer(limiter.layer())` to the router after this route";
    complain(complaints, format_args!("no limiter covers {handler}, so it answers 500: {fix}"));
    Rejection::without_limit(uses.first().map_or("", |named| named.policy), Reason::Misconfigured)
}

/// Warns once if a limit that this handler should have lifted could not see it.
#[cold]
fn warn_of_hiding(Declaration { handler, hiding_warning, .. }: &Declaration) {
    hiding_warning.warn(format_args!(
        "{handler} is hidden from a limiter's layer, so the global or group limit that it should lift \
         still applies. Add the layer with `Router::layer`, mount routers with `nest` rather than \
         `nest_service`, and keep any `Buffer` outside the layer"
    ));
}

impl<F, const IS_LIMITED: bool> fmt::Debug for Endpoint<F, IS_LIMITED> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.declaration.handler).finish()
    }
}

/// The type of the arguments and the result of a direct call to an [`Endpoint`]. It has no value.
#[derive(Debug)]
pub enum CallItWithUnlimited {}

/// `#[debug_handler]` writes a call to the handler, with `panic!()` for each argument, in a
/// function that is never used. These let that call compile, and no other.
macro_rules! uncallable {
    ($($argument:ident)*) => {
        #[doc(hidden)]
        impl<$($argument,)* R, const IS_LIMITED: bool> Deref for Endpoint<fn($($argument),*) -> R, IS_LIMITED> {
            type Target = fn($(uncallable!(@never $argument)),*) -> Pending<CallItWithUnlimited>;

            // A call without arguments passes the type check, so it fails when this is instantiated.
            // Inlining, or a condition that is not generic, would fail the unused call too.
            #[inline(never)]
            fn deref(&self) -> &Self::Target {
                const { assert!(size_of::<R>() == 0, "a rate-limited handler cannot be called: write `handler.unlimited()()`") };
                &const { (|$(_: uncallable!(@never $argument)),*| pending()) as Self::Target }
            }
        }
        uncallable!(@fewer $($argument)*);
    };
    (@never $argument:ident) => { CallItWithUnlimited };
    (@fewer) => {};
    (@fewer $first:ident $($rest:ident)*) => { uncallable!($($rest)*); };
}

uncallable!(A B C D E F G H I J K L M N O P);
