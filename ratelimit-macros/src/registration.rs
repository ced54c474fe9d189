//! The code that records a declaration, and checks its names at compile time.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::{Ident, ext::IdentExt, spanned::Spanned};

use crate::{declaration::Declaration, signature::Argument};

/// Items that define `__DECLARATION` for the handler `name`.
pub fn register(declaration: &Declaration, name: &Ident, arguments: &[Argument]) -> TokenStream {
    let runtime = declaration.runtime();
    let inherited = declaration.inherited.as_ref();
    let shown = format!("{}{}", inherited.map_or("", |inherited| &inherited.prefix), name.unraw());
    let place = quote_spanned!(name.span()=> ::core::file!(), ::core::line!());
    let uses = declaration.uses.iter().enumerate().map(|(attribute, named)| {
        let (names, has_key, has_cost) =
            (&named.names, named.key.is_some(), named.computed_cost(arguments).is_some());
        let cost = named.cost.as_ref().filter(|_| !has_cost).map_or_else(|| quote!(1), |cost| quote!(#cost));
        let is_metered = named.cost.is_some();
        let rest = quote!(cost: #cost, is_metered: #is_metered, attribute: #attribute, has_key: #has_key, has_cost: #has_cost);
        quote!(#(#runtime::__private::Use { policy: #names, #rest }),*)
    });
    let listing = inherited.is_none_or(|inherited| inherited.listed).then(
        || quote!(#runtime::__private::inventory::submit! { #runtime::__private::Listed(&__DECLARATION) }),
    );
    // A container has checked its names once for all its functions.
    let checks = inherited.is_none().then(|| check_names(declaration));
    // The glob import hides the stand-in, if `#[utoipa::path]` has made a type of this name.
    let operation = format_ident!("__path_{}", name.unraw());
    let documentation = inherited.is_none_or(|inherited| inherited.prefix.is_empty()).then(|| quote! {
        #runtime::__private::if_utoipa! {
            #[allow(non_camel_case_types, dead_code, unused_imports, clippy::wildcard_imports)]
            const _: () = {
                use #runtime::__private::{Documented as __Documented, Undocumented as #operation, describe as __describe};
                const __DOCUMENTED: __Documented = {
                    use self::*;
                    __Documented(&__DECLARATION, __describe::<#operation>)
                };
                #runtime::__private::inventory::submit! { __DOCUMENTED }
            };
        }
    });
    quote! {
        static __DECLARATION: #runtime::__private::Declaration =
            #runtime::__private::Declaration::new(::core::module_path!(), #shown, #place, &[#(#uses),*]);
        #listing
        #documentation
        #checks
    }
}

/// Items that fail to compile, on the name, if `policies!` does not list it.
pub fn check_names(declaration: &Declaration) -> TokenStream {
    let runtime = declaration.runtime();
    let checks = declaration.names().map(|name| {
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
