//! The code that works out `key = …` and `cost = …` from a handler's arguments.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::{
    Expr, Ident, Pat, PatIdent, Path,
    spanned::Spanned,
    visit_mut::{self, VisitMut},
};

use crate::{
    declaration::{Declaration, Use},
    mentions::has_word,
    signature::Argument,
};

impl Use {
    /// Its cost, unless that is a literal or a constant, which `build` can check.
    pub fn computed_cost(&self, arguments: &[Argument]) -> Option<&Expr> {
        self.cost.as_ref().filter(|cost| match cost {
            Expr::Lit(_) => false,
            Expr::Path(name) => {
                arguments.iter().flat_map(|it| borrowing(&it.pattern).1).any(|it| name.path.is_ident(&it))
            }
            _ => true,
        })
    }
}

/// An argument may be there only for a key or a cost, which is no reason for a warning.
pub fn excuse_unused(declaration: &Declaration, arguments: &mut [Argument]) {
    let written: TokenStream =
        declaration.uses.iter().map(|Use { key, cost, .. }| quote!(#key #cost)).collect();
    // It may be named inside a format string.
    let written = written.to_string();
    for argument in arguments.iter_mut().filter(|_| !written.is_empty()) {
        if borrowing(&argument.pattern).1.iter().any(|name| written.contains(&name.to_string())) {
            argument.attrs.push(syn::parse_quote!(#[allow(unused_variables)]));
        }
    }
}

/// An `Option` of a function that borrows the arguments, and leaves them for the body.
pub fn supplier(declaration: &Declaration, arguments: &[Argument], runtime: &Path) -> TokenStream {
    let expressions = || declaration.uses.iter().map(|it| (it.key.as_ref(), it.computed_cost(arguments)));
    let written: TokenStream =
        expressions().flat_map(|(key, cost)| [key, cost]).map(|it| quote!(#it)).collect();
    if written.is_empty() {
        return quote!(::core::option::Option::None);
    }
    let bindings = arguments.iter().map(|argument| {
        let (conditions, ty, (pattern, names)) =
            (argument.conditions(), &argument.ty, borrowing(&argument.pattern));
        let copies = names.iter().filter(|name| has_word(written.clone(), |word| **name == word));
        let copies = copies.map(|name| quote!(#conditions let #name = (&__support::Binding(#name)).get();));
        quote! {
            #conditions let ::core::option::Option::Some(#pattern) = __arguments.next().and_then(|it| it.downcast_ref::<#ty>()) else {
                return #runtime::__private::smallvec![];
            };
            #(#copies)*
        }
    });
    // The spans put a type error on the user's expression.
    let supplied = expressions().map(|(key, cost)| {
        let support = |it: &Expr| Ident::new("__support", it.span());
        let key = key.map_or(quote!(None), |key| {
            let support = support(key);
            quote_spanned!(key.span()=> Some(#support::KeyValue::text(&(#key))))
        });
        let cost = cost.map_or(quote!(1), |cost| {
            let support = support(cost);
            quote_spanned!(cost.span()=> #support::Cost::permits(#cost))
        });
        quote!(#runtime::__private::Supplied { key: ::core::option::Option::#key, cost: #cost })
    });
    quote! {
        ::core::option::Option::Some(
            #[allow(unused, clippy::all, clippy::pedantic)]
            |__arguments| {
                use #runtime::__private::arguments::{self as __support, Borrowed as _, Copied as _};
                let mut __arguments = __arguments.iter();
                #(#bindings)*
                #runtime::__private::smallvec![#(#supplied),*]
            }
        )
    }
}

/// The pattern as it matches a reference, and the names that it binds.
fn borrowing(pattern: &Pat) -> (TokenStream, Vec<Ident>) {
    struct Bindings(Vec<Ident>);

    impl VisitMut for Bindings {
        fn visit_pat_ident_mut(&mut self, binding: &mut PatIdent) {
            (binding.by_ref, binding.mutability) = (None, None);
            self.0.push(binding.ident.clone());
            visit_mut::visit_pat_ident_mut(self, binding);
        }
    }

    let (mut pattern, mut bindings) = (pattern.clone(), Bindings(Vec::new()));
    bindings.visit_pat_mut(&mut pattern);
    (pattern.into_token_stream(), bindings.0)
}
