//! Why axum could not route a function, as far as its signature tells.
//!
//! A type's name only ever suggests a reason. The compiler then [confirms](crate::confirmation) it,
//! so a wrong guess is an error, and never a handler that is left unlimited.

use quote::ToTokens;
use syn::{
    FnArg, GenericArgument, PathArguments, PathSegment, ReturnType, Signature, Type, TypeParamBound,
    WherePredicate,
};

use crate::{mentions::has_word, signature::has_impl_trait};

const PRIMITIVES: &str = "bool char f32 f64 i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize";
const NO_EXTRACTORS: &str = "BoxError Vec HashMap Duration";
const NO_RESPONSES: &str = "Option HashMap BTreeMap HashSet Duration Router";
const PLAIN_TRAITS: &str = "AsRef Clone Copy Debug Default Deserialize DeserializeOwned Display Eq Fn FnMut FnOnce Future Hash \
                            Into IntoIterator Iterator Send Serialize Sized Stream Sync ToString";

pub enum Shape<'a> {
    Handler,
    /// It takes `self` or an `impl Trait`, or returns nothing.
    Helper,
    /// A helper, unless this method of the runtime's `Probe` holds for this type.
    HelperUnless(&'static str, &'a Type),
}

pub fn of(signature: &Signature) -> Shape<'_> {
    let mut arguments = Vec::new();
    for input in &signature.inputs {
        match input {
            FnArg::Typed(typed) if !has_impl_trait(&typed.ty) => arguments.push(&*typed.ty),
            _ => return Shape::Helper,
        }
    }
    // Middleware takes the whole request, and then more.
    if let [.., request, next] = arguments[..]
        && is_among(next, "Next")
        && last_segment(request).is_some_and(|it| it.ident.to_string().contains("Req"))
    {
        return Shape::HelperUnless("extracts_parts", request);
    }
    if let Some(argument) = arguments.into_iter().find(|ty| !seems_to_extract(ty, signature)) {
        return Shape::HelperUnless("extracts", argument);
    }
    match (&signature.output, signature.asyncness) {
        (ReturnType::Default, None) => Shape::Helper,
        (ReturnType::Type(_, ty), _) if matches!(**ty, Type::Never(_)) => Shape::Helper,
        (ReturnType::Type(_, ty), None) if !seems_future(ty) => Shape::HelperUnless("is_future", ty),
        (ReturnType::Type(_, ty), Some(_)) if !seems_to_respond(ty) => Shape::HelperUnless("responds", ty),
        _ => Shape::Handler,
    }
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

fn seems_to_extract(ty: &Type, Signature { generics, .. }: &Signature) -> bool {
    if let Some(param) =
        generics.type_params().find(|it| last_segment(ty).is_some_and(|own| own.ident == it.ident))
    {
        let predicates = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
        let added = predicates.filter_map(|predicate| match predicate {
            WherePredicate::Type(it) if last_segment(&it.bounded_ty)?.ident == param.ident => {
                Some(&it.bounds)
            }
            _ => None,
        });
        return !are_plain(added.flatten().chain(&param.bounds));
    }
    match ty {
        Type::Reference(it) => {
            it.lifetime.as_ref().is_some_and(|it| it.ident == "static") && !is_among(&it.elem, "str")
        }
        Type::Array(_) | Type::FnPtr(_) | Type::Ptr(_) => false,
        _ => !is_among(ty, PRIMITIVES) && !is_among(ty, NO_EXTRACTORS),
    }
}

fn seems_to_respond(ty: &Type) -> bool {
    let is_foreign =
        || has_word(ty.to_token_stream(), |word| ["io", "fmt", "anyhow", "eyre", "sqlx"].contains(&word));
    match (ty, &last_segment(ty).map(type_arguments).unwrap_or_default()[..]) {
        (Type::ImplTrait(opaque), _) => !are_plain(&opaque.bounds),
        // The app's own alias with one argument may wrap that in anything.
        (_, [ok, rest @ ..]) if is_among(ty, "Result") && (!rest.is_empty() || is_foreign()) => {
            seems_to_respond(ok)
        }
        (_, [item]) if is_among(ty, "Vec") => is_among(item, "u8"),
        _ => !is_among(ty, PRIMITIVES) && !is_among(ty, NO_RESPONSES),
    }
}

/// Whether bounds are for some other use than extracting or responding.
fn are_plain<'a>(bounds: impl IntoIterator<Item = &'a TypeParamBound>) -> bool {
    bounds.into_iter().all(|bound| match bound {
        TypeParamBound::Trait(it) => {
            it.path.segments.last().is_some_and(|it| PLAIN_TRAITS.split(' ').any(|name| it.ident == name))
        }
        _ => true,
    })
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
