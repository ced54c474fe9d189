//! Why axum could not route a function, as far as its signature tells.
//!
//! A type's name only ever suggests a reason. The compiler then [confirms](confirm) it, so a
//! wrong guess is an error, and never a handler that is left unlimited.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::{
    Block, FnArg, GenericArgument, Ident, Path, PathArguments, PathSegment, ReturnType, Signature, Stmt,
    Type, parse_quote, spanned::Spanned,
};

use crate::{
    mentions::has_word,
    signature::{function_taking, has_impl_trait},
};

const PRIMITIVES: &str = "bool char f32 f64 i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize";
const NO_EXTRACTORS: &str = "BoxError Vec HashMap Duration";
const NO_RESPONSES: &str = "Option HashMap BTreeMap HashSet Duration Router";
const PLAIN_TRAITS: &str = "AsRef DeserializeOwned Display Fn FnMut FnOnce Future Into IntoIterator Iterator Serialize Stream ToString";

pub enum Shape<'a> {
    Handler,
    /// It takes `self`, a borrow or an `impl Trait`, or returns nothing.
    Helper,
    /// A helper, unless this method of the runtime's `Probe` holds for this type.
    HelperUnless(&'static str, &'a Type),
}

pub fn of(signature: &Signature) -> Shape<'_> {
    let mut suggested = None;
    for (place, input) in signature.inputs.iter().enumerate() {
        let FnArg::Typed(typed) = input else { return Shape::Helper };
        let (ty, is_last) = (&*typed.ty, place + 1 == signature.inputs.len());
        match ty {
            Type::Reference(it) if it.lifetime.as_ref().is_none_or(|it| it.ident != "static") => {
                return Shape::Helper;
            }
            Type::ImplTrait(_) => return Shape::Helper,
            // Middleware takes the whole request, and then more.
            _ if !is_last && is_among(ty, "Request") => {
                suggested = suggested.or(Some(("extracts_parts", ty)));
            }
            _ if !seems_to_extract(ty, signature) => suggested = suggested.or(Some(("extracts", ty))),
            _ => {}
        }
    }
    match (suggested, &signature.output, signature.asyncness) {
        (_, ReturnType::Default, None) => Shape::Helper,
        (_, ReturnType::Type(_, ty), None) if !seems_future(ty) => Shape::HelperUnless("is_future", ty),
        (Some((test, ty)), ..) => Shape::HelperUnless(test, ty),
        (_, ReturnType::Type(_, ty), Some(_)) if !seems_to_respond(ty) => Shape::HelperUnless("responds", ty),
        _ => Shape::Handler,
    }
}

/// Adds to a body what fails to compile if `test` holds for `ty`. `verdict` words the error.
pub fn confirm(
    runtime: &Path,
    [verdict, test]: [&str; 2],
    ty: &Type,
    signature: &Signature,
    body: &mut Block,
) {
    let [helpers, verdict, test] = ["__helpers", verdict, test].map(|name| Ident::new(name, ty.span()));
    let value = quote!(__value);
    let check = quote_spanned!(ty.span()=> #helpers::#verdict(#helpers::probe(#value).#test()));
    let check = if has_impl_trait(ty) {
        function_taking(ty.clone(), &signature.generics, &check)
    } else {
        quote!(let _ = |#value: &#ty| #check;)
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

fn seems_future(ty: &Type) -> bool {
    let is_wrapper = matches!(ty, Type::ImplTrait(_)) || is_among(ty, "Pin");
    let tokens = if is_wrapper {
        ty.to_token_stream()
    } else {
        last_segment(ty).map(|it| &it.ident).to_token_stream()
    };
    has_word(tokens, |word| word.ends_with("Future") || word == "Ready")
}

fn seems_to_extract(ty: &Type, signature: &Signature) -> bool {
    let Signature { generics, .. } = signature;
    if generics.type_params().any(|param| last_segment(ty).is_some_and(|it| it.ident == param.ident)) {
        return !seem_plain(
            &[generics.to_token_stream(), generics.where_clause.to_token_stream()].into_iter().collect(),
        );
    }
    matches!(ty, Type::Path(_) | Type::Group(_) | Type::Tuple(_) | Type::Macro(_) | Type::Paren(_))
        && !is_among(ty, PRIMITIVES)
        && !is_among(ty, NO_EXTRACTORS)
}

fn seems_to_respond(ty: &Type) -> bool {
    if let Type::ImplTrait(_) = ty {
        return !seem_plain(&ty.to_token_stream());
    }
    let arguments = last_segment(ty).map(type_arguments).unwrap_or_default();
    match arguments[..] {
        // An alias with one argument may wrap it in anything.
        [ok, _] if is_among(ty, "Result") => seems_to_respond(ok),
        [item] if is_among(ty, "Vec") => is_among(item, "u8"),
        _ => !is_among(ty, PRIMITIVES) && !is_among(ty, NO_RESPONSES),
    }
}

/// Whether bounds are for some other use than extracting or responding.
fn seem_plain(bounds: &TokenStream) -> bool {
    has_word(bounds.clone(), |word| PLAIN_TRAITS.split(' ').any(|name| name == word))
        && !has_word(bounds.clone(), |word| word.starts_with("FromRequest") || word.ends_with("Response"))
}

fn is_among(ty: &Type, names: &str) -> bool {
    last_segment(ty).is_some_and(|segment| names.split(' ').any(|name| segment.ident == name))
}

pub fn last_segment(ty: &Type) -> Option<&PathSegment> {
    match ty {
        Type::Path(path) => path.path.segments.last(),
        Type::Group(group) => last_segment(&group.elem),
        _ => None,
    }
}

fn type_arguments(segment: &PathSegment) -> Vec<&Type> {
    let PathArguments::AngleBracketed(list) = &segment.arguments else { return Vec::new() };
    list.args
        .iter()
        .filter_map(|it| if let GenericArgument::Type(ty) = it { Some(ty) } else { None })
        .collect()
}
