//! The attributes of `ratelimit-runtime`. Depend on that crate, which re-exports them.

mod confirmation;
mod container;
mod declaration;
mod endpoint;
mod expand;
mod function;
mod mentions;
mod registration;
mod shape;
mod signature;
mod supplier;

use proc_macro::TokenStream;

use crate::declaration::Kind;

/// Applies named policies to a handler, or to every handler in an `impl` block or inline `mod`.
///
/// | Argument | Meaning |
/// |---|---|
/// | `"name"` | A policy, by a literal or the path of a `&str` constant. All that are named apply. |
/// | `cost = 5` | What a request costs these policies' time-based limits: a constant, or an expression on the handler's arguments. The default is 1. |
/// | `key = user.id` | An expression on the handler's arguments, with `Display`, that fills these policies' `Key::manual()`. |
/// | `crate = path` | Where `ratelimit_runtime` is, if the dependency was renamed. |
///
/// The handler becomes an `Endpoint`, which is routed like any other handler.
#[proc_macro_attribute]
pub fn enable_rate_limiting(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand::attribute(Kind::Enable, arguments.into(), item.into()).into()
}

/// Lifts the global limit and any group's from a handler, or from every handler in an `impl`
/// block or inline `mod`.
///
/// Its only argument is `crate = path`, for a renamed dependency.
#[proc_macro_attribute]
pub fn disable_rate_limiting(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand::attribute(Kind::Disable, arguments.into(), item.into()).into()
}

/// What the two attributes leave on a function, merged, below all its other attributes.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn rate_limited(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand::attribute(Kind::Merged, arguments.into(), item.into()).into()
}
