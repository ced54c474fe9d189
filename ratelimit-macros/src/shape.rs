//! Whether axum could route a function, as far as its signature tells.
//!
//! When in doubt it could: taking a helper for a handler is at worst a compile error, but taking
//! a handler for a helper would leave it unlimited.

use quote::ToTokens;
use syn::{
    Block, FnArg, GenericArgument, Generics, Ident, PathArguments, PathSegment, ReturnType, Signature, Type,
    TypeParamBound, WherePredicate,
};

use crate::mentions::{adds_route, has_word};

const PRIMITIVES: [&str; 16] = [
    "bool", "char", "f32", "f64", "i8", "i16", "i32", "i64", "i128", "isize", "u8", "u16", "u32", "u64",
    "u128", "usize",
];
/// What middleware and error handlers take, and collections.
const NO_EXTRACTORS: [&str; 5] = ["Next", "BoxError", "Vec", "HashMap", "Duration"];
const NO_RESPONSES: [&str; 6] = ["Option", "HashMap", "BTreeMap", "HashSet", "Duration", "Router"];
/// Bounds that make a type neither an extractor nor a response.
const PLAIN_TRAITS: [&str; 23] = [
    "AsRef",
    "Copy",
    "Default",
    "Deserialize",
    "DeserializeOwned",
    "Eq",
    "Future",
    "Hash",
    "Sized",
    "ToString",
    "Into",
    "Iterator",
    "IntoIterator",
    "Stream",
    "Display",
    "Debug",
    "Serialize",
    "Fn",
    "FnMut",
    "FnOnce",
    "Clone",
    "Send",
    "Sync",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Handler,
    Helper,
    /// A helper, unless the type that it returns is a future under another name.
    Unclear,
}

pub fn of(signature: &Signature) -> Shape {
    let takes_extractors = signature.inputs.iter().all(|input| match input {
        FnArg::Receiver(_) => false,
        FnArg::Typed(typed) => could_extract(&typed.ty, signature),
    });
    match (&signature.output, signature.asyncness) {
        _ if !takes_extractors => Shape::Helper,
        (ReturnType::Type(_, ty), Some(_)) if !could_respond(ty) => Shape::Helper,
        (_, Some(_)) => Shape::Handler,
        (ReturnType::Type(_, ty), None) => match (&**ty, last_segment(ty)) {
            (Type::ImplTrait(_), _) | (_, Some(_)) if is_future(ty) => Shape::Handler,
            (_, Some(_)) => Shape::Unclear,
            _ => Shape::Helper,
        },
        (ReturnType::Default, None) => Shape::Helper,
    }
}

/// Whether a function builds a router or a handler, so that a call in it is no sign of a helper.
pub fn routes(signature: &Signature, body: &Block) -> bool {
    has_word(signature.to_token_stream(), |word| word.ends_with("Router") || word == "Handler")
        || adds_route(body.to_token_stream())
}

fn is_future(ty: &Type) -> bool {
    let names_future = |segment: &PathSegment| segment.ident.to_string().ends_with("Future");
    match (ty, last_segment(ty)) {
        (Type::ImplTrait(opaque), _) => traits(&opaque.bounds).any(names_future),
        (_, Some(segment)) if segment.ident == "Pin" => {
            has_word(ty.to_token_stream(), |word| word == "Future")
        }
        (_, segment) => segment.is_some_and(|segment| names_future(segment) || segment.ident == "Ready"),
    }
}

fn could_extract(ty: &Type, signature: &Signature) -> bool {
    match (ty, last_segment(ty)) {
        (Type::Reference(reference), _) => {
            let is_static = reference.lifetime.as_ref().is_some_and(|lifetime| lifetime.ident == "static");
            is_static && last_segment(&reference.elem).is_some_and(|segment| segment.ident != "str")
        }
        (Type::ImplTrait(_) | Type::Array(_) | Type::FnPtr(_) | Type::Ptr(_), _) => false,
        (_, Some(segment)) if signature.generics.type_params().any(|param| param.ident == segment.ident) => {
            bounds_of(&segment.ident, &signature.generics).any(|bound| !is_among(bound, &PLAIN_TRAITS))
        }
        (_, Some(segment)) => !is_among(segment, &PRIMITIVES) && !is_among(segment, &NO_EXTRACTORS),
        _ => true,
    }
}

fn bounds_of<'a>(name: &'a Ident, generics: &'a Generics) -> impl Iterator<Item = &'a PathSegment> {
    let declared =
        generics.type_params().filter(move |param| param.ident == *name).map(|param| &param.bounds);
    let predicates = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
    let added = predicates.filter_map(move |predicate| match predicate {
        WherePredicate::Type(bounded) if last_segment(&bounded.bounded_ty)?.ident == *name => {
            Some(&bounded.bounds)
        }
        _ => None,
    });
    traits(declared.chain(added).flatten())
}

fn could_respond(ty: &Type) -> bool {
    if let Type::ImplTrait(opaque) = ty {
        return traits(&opaque.bounds).any(|bound| !is_among(bound, &PLAIN_TRAITS));
    }
    let Some(segment) = last_segment(ty) else { return true };
    match first_argument(segment) {
        Some(ok) if segment.ident == "Result" => could_respond(ok),
        Some(item) if segment.ident == "Vec" => last_segment(item).is_some_and(|item| item.ident == "u8"),
        _ => !is_among(segment, &PRIMITIVES) && !is_among(segment, &NO_RESPONSES),
    }
}

fn is_among(segment: &PathSegment, names: &[&str]) -> bool {
    names.iter().any(|name| segment.ident == name)
}

pub fn last_segment(ty: &Type) -> Option<&PathSegment> {
    match ty {
        Type::Path(path) => path.path.segments.last(),
        Type::Group(group) => last_segment(&group.elem),
        _ => None,
    }
}

fn first_argument(segment: &PathSegment) -> Option<&Type> {
    match &segment.arguments {
        PathArguments::AngleBracketed(arguments) => match arguments.args.first()? {
            GenericArgument::Type(ty) => Some(ty),
            _ => None,
        },
        _ => None,
    }
}

fn traits<'a>(bounds: impl IntoIterator<Item = &'a TypeParamBound>) -> impl Iterator<Item = &'a PathSegment> {
    bounds.into_iter().filter_map(|bound| match bound {
        TypeParamBound::Trait(bound) => bound.path.segments.last(),
        _ => None,
    })
}
