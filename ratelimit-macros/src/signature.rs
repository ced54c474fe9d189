//! A handler's signature, in the terms that a function pointer's type can state.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::{
    AssocType, Attribute, Error, FnArg, GenericArgument, GenericParam, Generics, Ident, Lifetime, Pat,
    PathArguments, PathSegment, Result, ReturnType, Safety, Signature, Type, TypeImplTrait, TypeParamBound,
    parse_quote, parse_quote_spanned,
    spanned::Spanned,
    visit_mut::{self, VisitMut},
};

use crate::mentions::has_word;

/// axum implements `Handler` up to here.
const MAX_ARGUMENTS: usize = 16;

pub struct HandlerSignature {
    /// Without lifetimes, and with a parameter for each `impl Trait` among the arguments.
    pub generics: Generics,
    pub arguments: Vec<Argument>,
    /// What the function returns, with `_` for each `impl Trait`.
    pub returns: Type,
    /// What its future yields, unless that has no name.
    pub yields: Option<Type>,
    /// A function `__returns` that takes a reference to the return type, if that has an
    /// `impl Trait`. Calling it tells type inference the bounds, as the signature did.
    pub bounds: Option<TokenStream>,
}

pub struct Argument {
    pub attrs: Vec<Attribute>,
    pub pattern: Pat,
    pub ty: Type,
}

impl Argument {
    /// Its `cfg` attributes.
    pub fn conditions(&self) -> TokenStream {
        let conditions = self.attrs.iter().filter(|attribute| attribute.path().is_ident("cfg"));
        quote!(#(#conditions)*)
    }
}

impl HandlerSignature {
    pub fn new(written: &Signature) -> Result<Self> {
        validate(written)?;
        let mut signature = written.clone();
        let lifetimes = signature.generics.lifetimes().map(|param| param.lifetime.clone()).collect();
        let params = std::mem::take(&mut signature.generics.params).into_iter();
        signature.generics.params =
            params.filter(|param| !matches!(param, GenericParam::Lifetime(_))).collect();
        MakeStatic(lifetimes).visit_signature_mut(&mut signature);

        let mut generics = signature.generics;
        let arguments = signature.inputs.into_iter().filter_map(|input| match input {
            FnArg::Receiver(_) => None,
            FnArg::Typed(mut typed) => {
                NameImplTraits(&mut generics).visit_type_mut(&mut typed.ty);
                Some(Argument { attrs: typed.attrs, pattern: *typed.pat, ty: *typed.ty })
            }
        });
        let arguments = arguments.collect();

        let mut returns = match signature.output {
            ReturnType::Default => parse_quote!(()),
            ReturnType::Type(_, ty) => *ty,
        };
        let yields =
            if signature.asyncness.is_some() { Some(returns.clone()) } else { future_output(&returns) };
        let yields = yields.filter(|ty| !has_impl_trait(ty));
        let bounds = has_impl_trait(&returns).then(|| bounds_function(returns.clone(), &generics));
        InferImplTraits.visit_type_mut(&mut returns);
        Ok(Self { generics, arguments, returns, yields, bounds })
    }
}

fn validate(signature: &Signature) -> Result<()> {
    if let Some(receiver) = signature.receiver() {
        return Err(Error::new_spanned(receiver, "a handler cannot take `self`; take `State<…>` instead"));
    }
    if let Safety::Unsafe(keyword) = &signature.safety {
        return Err(Error::new_spanned(keyword, "a handler cannot be `unsafe`; remove the keyword"));
    }
    if signature.asyncness.is_none() && matches!(signature.output, ReturnType::Default) {
        return Err(Error::new_spanned(
            signature.fn_token,
            "a handler must return a future: write `async fn`",
        ));
    }
    match signature.inputs.iter().nth(MAX_ARGUMENTS) {
        Some(extra) => {
            Err(Error::new_spanned(extra, "axum handlers take at most 16 arguments; group some in a tuple"))
        }
        None => Ok(()),
    }
}

/// The first `Output = T` in a future's type.
fn future_output(future: &Type) -> Option<Type> {
    struct Find(Option<Type>);

    impl VisitMut for Find {
        fn visit_assoc_type_mut(&mut self, binding: &mut AssocType) {
            if binding.ident == "Output" {
                self.0.get_or_insert_with(|| binding.ty.clone());
            }
        }
    }

    let mut find = Find(None);
    find.visit_type_mut(&mut future.clone());
    find.0
}

pub fn has_impl_trait(ty: &Type) -> bool {
    has_word(ty.to_token_stream(), |word| word == "impl")
}

/// Among arguments, `impl Trait` declares a type parameter with the same bounds.
fn bounds_function(mut returns: Type, generics: &Generics) -> TokenStream {
    let mut detach = Detach { generics, parameters: Vec::new() };
    detach.visit_type_mut(&mut returns);
    let parameters = detach.parameters;
    quote! {
        #[allow(unused_parens)]
        fn __returns<#(#parameters),*>(_: &(#returns)) {}
    }
}

/// Puts type parameters in place of the types that a nested function might not be able to name.
struct Detach<'a> {
    generics: &'a Generics,
    parameters: Vec<Ident>,
}

impl Detach<'_> {
    fn replace(&mut self, ty: &mut Type) {
        let name = format_ident!("__Outer{}", self.parameters.len());
        *ty = parse_quote!(#name);
        self.parameters.push(name);
    }
}

impl VisitMut for Detach<'_> {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        let is_outer =
            |word: &str| word == "Self" || self.generics.type_params().any(|param| param.ident == word);
        if has_impl_trait(ty) {
            visit_mut::visit_type_mut(self, ty);
        } else if has_word(ty.to_token_stream(), is_outer) {
            self.replace(ty);
        }
    }

    fn visit_type_impl_trait_mut(&mut self, opaque: &mut TypeImplTrait) {
        opaque.bounds.retain(|bound| matches!(bound, TypeParamBound::Trait(_)));
        visit_mut::visit_type_impl_trait_mut(self, opaque);
    }

    /// An error type may come from an `impl` block's generics, which cannot be seen from here.
    fn visit_path_segment_mut(&mut self, segment: &mut PathSegment) {
        if let (true, PathArguments::AngleBracketed(list)) =
            (segment.ident == "Result", &mut segment.arguments)
            && let Some(GenericArgument::Type(error)) = list.args.iter_mut().nth(1)
            && !has_impl_trait(error)
        {
            self.replace(error);
        }
        visit_mut::visit_path_segment_mut(self, segment);
    }
}

struct InferImplTraits;

impl VisitMut for InferImplTraits {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        if let Type::ImplTrait(_) = ty {
            *ty = parse_quote_spanned!(ty.span()=> _);
        }
        visit_mut::visit_type_mut(self, ty);
    }
}

/// A handler outlives every request, so its lifetime parameters can only be `'static`.
struct MakeStatic(Vec<Lifetime>);

impl VisitMut for MakeStatic {
    fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
        if self.0.contains(lifetime) {
            *lifetime = Lifetime::new("'static", Span::call_site());
        }
    }
}

struct NameImplTraits<'a>(&'a mut Generics);

impl VisitMut for NameImplTraits<'_> {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        visit_mut::visit_type_mut(self, ty);
        if let Type::ImplTrait(anonymous) = ty {
            let (name, bounds) = (format_ident!("__Impl{}", self.0.params.len()), &anonymous.bounds);
            self.0.params.push(parse_quote!(#name: #bounds));
            *ty = parse_quote!(#name);
        }
    }
}
