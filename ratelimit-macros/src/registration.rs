//! The code that records a declaration, and checks its names at compile time.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{Ident, ext::IdentExt, spanned::Spanned};

use crate::declaration::{Declaration, Use};

/// Items that define `__DECLARATION` for the handler `name`.
pub fn register(declaration: &Declaration, name: &Ident) -> TokenStream {
    let runtime = declaration.runtime();
    let inherited = declaration.inherited.as_ref();
    let shown = format!("{}{}", inherited.map_or("", |inherited| &inherited.prefix), name.unraw());
    let place = quote_spanned!(name.span()=> ::core::file!(), ::core::line!());
    let uses = declaration.uses.iter().map(|Use { name, cost }| {
        let cost = cost.as_ref().map_or_else(|| quote!(1), |cost| quote!(#cost));
        quote!(#runtime::__private::Use { policy: #name, cost: #cost })
    });
    let listing = inherited.is_none_or(|inherited| inherited.listed).then(
        || quote!(#runtime::__private::inventory::submit! { #runtime::__private::Listed(&__DECLARATION) }),
    );
    // A container has checked its names once for all its functions.
    let checks = inherited.is_none().then(|| check_names(declaration));
    quote! {
        static __DECLARATION: #runtime::__private::Declaration =
            #runtime::__private::Declaration::new(::core::module_path!(), #shown, #place, &[#(#uses),*]);
        #listing
        #checks
    }
}

/// Items that fail to compile, on the name, if `policies!` does not list it.
pub fn check_names(declaration: &Declaration) -> TokenStream {
    let runtime = declaration.runtime();
    let checks = declaration.uses.iter().map(|Use { name, .. }| {
        let fail = quote_spanned!(name.span()=> ::core::panic!("{}", __objection.as_str()));
        let objection = Ident::new("__objection", name.span());
        quote! {
            #[allow(unused_imports, clippy::wildcard_imports)]
            const _: () = {
                let __name: &::core::primitive::str = #name;
                {
                    use #runtime::__private::unlisted::*;
                    {
                        use crate::*;
                        if let ::core::option::Option::Some(#objection) =
                            #runtime::__private::objection(__RATELIMIT_POLICIES.names, __name)
                        {
                            #fail
                        }
                    }
                }
            };
        }
    });
    checks.collect()
}
