//! Has the compiler confirm that a function in an annotated block cannot be routed.

use quote::{quote, quote_spanned};
use syn::{
    Block, GenericArgument, Ident, Path, PathArguments, Stmt, Type, TypeParamBound, parse_quote,
    spanned::Spanned,
    visit_mut::{self, VisitMut},
};

/// Adds to a body what fails to compile if the runtime's `Probe` finds that `test` holds for `ty`.
/// `verdict` words the error.
pub fn confirm(runtime: &Path, [verdict, test]: [&str; 2], ty: &Type, body: &mut Block) {
    let [helpers, verdict, test] = ["__helpers", verdict, test].map(|name| Ident::new(name, ty.span()));
    let (value, mut nameable) = (quote!(__value), ty.clone());
    let check = quote_spanned!(ty.span()=> #helpers::#verdict(#helpers::probe(#value).#test()));
    let check = if let Type::ImplTrait(opaque) = ty {
        // Only its bounds can be seen from outside, and only an argument can have the same.
        let bounds = opaque.bounds.iter().filter_map(without_generics);
        quote!(fn __check(#value: &(impl #(#bounds +)* Sized)) { #check })
    } else {
        Nameable.visit_type_mut(&mut nameable);
        quote!(let _ = |#value: &#nameable| #check;)
    };
    let statement = parse_quote! {
        #[allow(unused, clippy::all, clippy::pedantic)]
        {
            use #runtime::__private::helpers::{self as #helpers, Otherwise as _};
            #check
        }
    };
    // Lints object to items after a statement.
    let items = body.stmts.iter().take_while(|statement| matches!(statement, Stmt::Item(_))).count();
    body.stmts.insert(items, statement);
}

/// A nested function cannot name the parameters around it. No closure is a future or a response.
fn without_generics(bound: &TypeParamBound) -> Option<Path> {
    let TypeParamBound::Trait(bound) = bound else { return None };
    let mut path = bound.path.clone();
    match &mut path.segments.last_mut()?.arguments {
        PathArguments::Parenthesized(_) => return None,
        PathArguments::AngleBracketed(list) => {
            let stand_in = |argument: &GenericArgument| match argument {
                GenericArgument::Type(_) => Some(parse_quote!(())),
                GenericArgument::Lifetime(_) => Some::<GenericArgument>(parse_quote!('static)),
                _ => None,
            };
            list.args = list.args.iter().filter_map(stand_in).collect();
        }
        PathArguments::None => {}
    }
    Some(path)
}

/// Puts a number in place of each `impl Trait` inside a type.
struct Nameable;

impl VisitMut for Nameable {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        if let Type::ImplTrait(_) = ty {
            *ty = parse_quote!(u16);
        }
        visit_mut::visit_type_mut(self, ty);
    }
}
