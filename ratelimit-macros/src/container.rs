//! Hands the declaration on an `impl` block or a module down to the handlers inside.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{
    Attribute, Block, Error, Expr, ImplItem, Item, ItemImpl, ItemMod, Macro, MetaList, Result, ReturnType,
    Signature, Stmt, TraitItem, Visibility, parse_quote, spanned::Spanned,
};

use crate::{
    declaration::{Declaration, Inherited, Kind},
    mentions::{self, Calls, Mentions, Reach},
    registration::check_names,
    shape::{self, Shape},
    signature::has_impl_trait,
};

pub fn expand(declaration: &Declaration, mut item: Item) -> Result<TokenStream> {
    let is_own = declaration.inherited.is_none();
    let mut around = if is_own { check_names(declaration) } else { TokenStream::new() };
    let (name, has_handlers) = match &mut item {
        Item::Impl(block) => {
            if let Some((path, _)) = &block.trait_ {
                return Err(Error::new_spanned(path, IN_A_TRAIT));
            }
            (block.self_ty.span(), hand_to_impl(declaration, block)?)
        }
        Item::Mod(module) => {
            let declaration = &anchor_constants(declaration, module, &mut around);
            (module.ident.span(), hand_to_module(declaration, module)?)
        }
        other => (other.span(), false),
    };
    if is_own && !has_handlers && !declaration.uses.is_empty() {
        let message = "nothing in here is a handler, so nothing would be limited; a handler is an `async fn` that does not take `self`";
        return Err(Error::new(name, message));
    }
    Ok(quote!(#item #around))
}

const IN_A_TRAIT: &str = "a trait's functions cannot be rate-limited; use a plain `impl` block";

/// Gives each constant in the arguments a name beside the module, by which it can be found from inside.
fn anchor_constants(declaration: &Declaration, module: &ItemMod, around: &mut TokenStream) -> Declaration {
    let mut anchored = declaration.clone();
    for (position, named) in anchored.uses.iter_mut().enumerate() {
        let values =
            [(Some(&mut named.name), "NAME", quote!(&str)), (named.cost.as_mut(), "COST", quote!(u64))];
        for (value, role, ty) in values {
            if let Some(value @ Expr::Path(_)) = value {
                let anchor = format_ident!("__RATELIMIT_{role}_{position}_{}", module.ident);
                around
                    .extend(quote!(#[allow(dead_code, non_upper_case_globals)] const #anchor: #ty = #value;));
                *value = parse_quote!(#anchor);
            }
        }
    }
    anchored
}

/// Says whether there may be any handler inside.
fn hand_to_module(declaration: &Declaration, module: &mut ItemMod) -> Result<bool> {
    let items = contents(module)?;
    let mut declaration = declaration.clone();
    for value in
        declaration.uses.iter_mut().flat_map(|named| std::iter::once(&mut named.name).chain(&mut named.cost))
    {
        if let Expr::Path(_) = value {
            *value = parse_quote!(super::#value);
        }
    }
    declaration.inherited = Some(Inherited { prefix: String::new(), listed: true });
    let (mut members, mut elsewhere, mut has_containers) = (Vec::new(), TokenStream::new(), false);
    for item in items {
        match item {
            Item::Fn(function) => {
                members.push(Member::new(
                    &mut function.attrs,
                    &function.vis,
                    &function.sig,
                    &mut function.block,
                ));
                continue;
            }
            Item::Mod(inner) if is_for_tests(&inner.attrs) => continue,
            // An attribute of the inner item's own comes first, and takes this one's place.
            Item::Mod(inner) => {
                contents(inner)?;
                inner.attrs.push(declaration.attribute());
                has_containers = true;
            }
            Item::Impl(block) if block.trait_.is_none() => {
                block.attrs.push(declaration.attribute());
                has_containers = true;
            }
            Item::Impl(block) => block.items.iter().try_for_each(|item| match item {
                ImplItem::Fn(function) => refuse_in_trait(&function.sig),
                _ => Ok(()),
            })?,
            Item::Trait(block) => block.items.iter().try_for_each(|item| match item {
                TraitItem::Fn(function) if function.default.is_some() => refuse_in_trait(&function.sig),
                _ => Ok(()),
            })?,
            Item::Macro(call) if call.ident.is_none() => refuse_macro(&call.mac)?,
            _ => {}
        }
        item.to_tokens(&mut elsewhere);
    }
    Ok(hand_down(&declaration, &mut members, Reach::Free, &elsewhere)? || has_containers)
}

fn contents(module: &mut ItemMod) -> Result<&mut Vec<Item>> {
    let message = "the handlers in another file cannot be seen from here; put the attribute on them, or use a group layer";
    module.content.as_mut().map(|(_, items)| items).ok_or_else(|| Error::new_spanned(&module.ident, message))
}

fn refuse_in_trait(signature: &Signature) -> Result<()> {
    if shape::of(signature) != Shape::Handler {
        return Ok(());
    }
    Err(Error::new_spanned(
        &signature.ident,
        format!("this may be a handler, and {IN_A_TRAIT}, or move it out of the module"),
    ))
}

fn hand_to_impl(declaration: &Declaration, block: &mut ItemImpl) -> Result<bool> {
    let ty = shape::last_segment(&block.self_ty)
        .map_or_else(|| "Self".into(), |segment| segment.ident.to_string());
    let mut members = Vec::new();
    for item in &mut block.items {
        match item {
            ImplItem::Fn(function) => {
                members.push(Member::new(
                    &mut function.attrs,
                    &function.vis,
                    &function.sig,
                    &mut function.block,
                ));
            }
            ImplItem::Macro(call) => refuse_macro(&call.mac)?,
            _ => {}
        }
    }
    hand_down(declaration, &mut members, Reach::Associated(&ty), &TokenStream::new())
}

/// Whether an item is a test, or a program's entry point.
fn is_for_tests(attrs: &[Attribute]) -> bool {
    attrs.iter().any(|attribute| {
        let is_cfg_test = |list: &MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
        attribute.path().segments.last().is_some_and(|last| last.ident == "test" || last.ident == "main")
            || attribute.meta.require_list().is_ok_and(is_cfg_test)
    })
}

fn refuse_macro(call: &Macro) -> Result<()> {
    if call.path.segments.last().is_some_and(|last| last.ident == "thread_local") {
        return Ok(());
    }
    let message = "any handler that this macro writes would be left unlimited; move the call out of the annotated block";
    Err(Error::new_spanned(&call.path, message))
}

/// A function in a container.
struct Member<'a> {
    attrs: &'a mut Vec<Attribute>,
    vis: &'a Visibility,
    sig: &'a Signature,
    block: &'a mut Block,
    /// Whether it builds a router.
    routes: bool,
}

impl<'a> Member<'a> {
    fn new(
        attrs: &'a mut Vec<Attribute>,
        vis: &'a Visibility,
        sig: &'a Signature,
        block: &'a mut Block,
    ) -> Self {
        Self { routes: shape::routes(sig, block), attrs, vis, sig, block }
    }
}

/// Makes an endpoint of every member that could be routed. The members' calls to each other keep
/// working, with no limit. Says whether any member is a handler.
fn hand_down(
    declaration: &Declaration,
    members: &mut [Member<'_>],
    reach: Reach<'_>,
    elsewhere: &TokenStream,
) -> Result<bool> {
    let (routers, callers): (Vec<_>, Vec<_>) = members.iter().partition(|member| member.routes);
    let bodies = |members: Vec<&Member<'_>>| {
        members.iter().map(|member| member.block.to_token_stream()).collect::<TokenStream>()
    };
    let (routers, callers) = (bodies(routers), bodies(callers));
    if let Some(handler) = mentions::inline_handler(routers.clone()) {
        let message = "a handler written here would be left unlimited; make it an `async fn` beside this one";
        return Err(Error::new(handler, message));
    }

    let (mut called, mut has_handlers) = (Vec::new(), false);
    for member in members.iter_mut().filter(|member| !is_for_tests(member.attrs)) {
        if member.attrs.iter().any(|attribute| Kind::of(attribute).is_some()) {
            has_handlers = true;
            continue;
        }
        match shape::of(member.sig) {
            Shape::Helper => continue,
            Shape::Unclear => {
                assert_no_future(declaration, member.sig, member.block);
                continue;
            }
            Shape::Handler => {}
        }
        let name = &member.sig.ident;
        let by_callers = Mentions::of(callers.clone(), name, reach, Calls::All);
        let by_routers = Mentions::of(routers.clone(), name, reach, Calls::Awaited);
        let is_called = by_callers.called || by_routers.called;
        let is_only_called = is_called
            && !(by_callers.named || by_routers.named)
            && !mentions::has_word(elsewhere.clone(), |word| name == word);
        let is_helper = is_only_called && matches!(member.vis, Visibility::Inherited);
        let prefix = match reach {
            Reach::Free if is_helper => continue,
            Reach::Free => String::new(),
            // A private function of an `impl` block can be routed from outside the block.
            Reach::Associated(ty) => format!("{ty}::"),
        };
        let mut inherited = declaration.clone();
        inherited.inherited = Some(Inherited { prefix, listed: !is_helper });
        member.attrs.push(inherited.attribute());
        has_handlers = true;
        called.extend(is_called.then_some(name));
    }

    for member in members.iter_mut().filter(|_| !called.is_empty()) {
        let calls = if member.routes { Calls::Awaited } else { Calls::All };
        let body = called.iter().fold(member.block.to_token_stream(), |body, name| {
            mentions::call_unlimited(body, name, reach, calls)
        });
        *member.block = syn::parse2(body)?;
    }
    Ok(has_handlers)
}

/// Has the compiler confirm that a plain function is no handler.
fn assert_no_future(declaration: &Declaration, signature: &Signature, body: &mut Block) {
    let ReturnType::Type(_, ty) = &signature.output else { return };
    if has_impl_trait(ty) {
        return;
    }
    let runtime = declaration.runtime();
    let message =
        "this returns a future, so it may be a handler: give it a rate limiting attribute of its own";
    let fail = quote_spanned!(ty.span()=> ::core::panic!(#message));
    let assertion = parse_quote! {
        const {
            #[allow(unused_imports)]
            use #runtime::__private::IsNoFuture as _;
            if #runtime::__private::IsFuture::<#ty>::ANSWER { #fail }
        };
    };
    // Lints object to items after a statement.
    let items = body.stmts.iter().take_while(|statement| matches!(statement, Stmt::Item(_))).count();
    body.stmts.insert(items, assertion);
}
