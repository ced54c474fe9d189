//! Hands the declaration on an `impl` block or a module down to the handlers inside.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::{
    Attribute, Block, Error, ImplItem, Item, ItemImpl, ItemMod, Macro, MetaList, Result, ReturnType,
    Signature, TraitItem, TraitItemFn, Type, Visibility, parse_quote, spanned::Spanned,
};

use crate::{
    confirmation::confirm,
    declaration::{Declaration, Inherited, Kind},
    mentions::{self, Calls, Mentions, Reach},
    registration::check_names,
    shape::{self, Shape},
};

pub fn expand(declaration: &Declaration, mut item: Item) -> Result<TokenStream> {
    let computed = declaration.uses.iter().find_map(|named| named.key.as_ref().or(named.computed_cost(&[])));
    if let Some(computed) = computed {
        return Err(Error::new_spanned(
            computed,
            "only a handler has arguments to work this out from; put the attribute there",
        ));
    }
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
    for (position, (value, is_cost)) in anchored.constants().enumerate() {
        let anchor = format_ident!("__RATELIMIT_{position}_{}", module.ident);
        let ty = if is_cost { quote!(u64) } else { quote!(&str) };
        around.extend(quote!(#[allow(dead_code, non_upper_case_globals)] const #anchor: #ty = #value;));
        *value = parse_quote!(#anchor);
    }
    anchored
}

/// Says whether there may be any handler inside.
fn hand_to_module(declaration: &Declaration, module: &mut ItemMod) -> Result<bool> {
    let items = contents(module)?;
    let mut declaration = declaration.clone();
    for (value, _) in declaration.constants() {
        *value = parse_quote!(super::#value);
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
            Item::Impl(block) => block.items.iter_mut().try_for_each(|item| match item {
                ImplItem::Fn(function) => refuse_in_trait(&declaration, &function.sig, &mut function.block),
                _ => Ok(()),
            })?,
            Item::Trait(block) => block.items.iter_mut().try_for_each(|item| match item {
                TraitItem::Fn(TraitItemFn { sig, default: Some(body), .. }) => {
                    refuse_in_trait(&declaration, sig, body)
                }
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

fn refuse_in_trait(declaration: &Declaration, signature: &Signature, body: &mut Block) -> Result<()> {
    if is_helper(declaration, signature, body) {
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
        Self { routes: routes(sig, block), attrs, vis, sig, block }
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

    confirm_no_routers(declaration, members, reach);

    let (mut called, mut has_handlers) = (Vec::new(), false);
    for member in members.iter_mut().filter(|member| !is_for_tests(member.attrs)) {
        if member.attrs.iter().any(|attribute| Kind::of(attribute).is_some()) {
            has_handlers = true;
            continue;
        }
        if is_helper(declaration, member.sig, member.block) {
            continue;
        }
        let name = &member.sig.ident;
        let by_callers = Mentions::of(callers.clone(), name, reach, Calls::All);
        let by_routers = Mentions::of(routers.clone(), name, reach, Calls::Awaited);
        let is_called = by_callers.called || by_routers.called;
        let is_only_called = is_called
            && !(by_callers.named || by_routers.named)
            && !mentions::has_word(elsewhere.clone(), |word| name == word);
        let is_private_helper = is_only_called && matches!(member.vis, Visibility::Inherited);
        let prefix = match reach {
            Reach::Free if is_private_helper => continue,
            Reach::Free => String::new(),
            // A private function of an `impl` block can be routed from outside the block.
            Reach::Associated(ty) => format!("{ty}::"),
        };
        let mut inherited = declaration.clone();
        inherited.inherited = Some(Inherited { prefix, listed: !is_private_helper });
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

/// If only a type says so, this has the compiler confirm it.
fn is_helper(declaration: &Declaration, signature: &Signature, body: &mut Block) -> bool {
    let shape = shape::of(signature);
    if let Shape::HelperUnless(test, ty) = shape {
        confirm(&declaration.runtime(), ["is_helper", test], ty, body);
    }
    !matches!(shape, Shape::Handler)
}

/// Whether a function seems to build a router or a handler, so that a call in it is no sign of a helper.
fn routes(signature: &Signature, body: &Block) -> bool {
    mentions::has_word(signature.to_token_stream(), |word| word.ends_with("Router") || word == "Handler")
        || mentions::adds_route(body.to_token_stream())
}

/// Has the compiler confirm that the others return no routes, if they have a future that could be in one.
fn confirm_no_routers(declaration: &Declaration, members: &mut [Member<'_>], reach: Reach<'_>) {
    let handlers: Vec<_> =
        members.iter().map(|it| it.sig).filter(|it| matches!(shape::of(it), Shape::Handler)).collect();
    for Member { sig, block, .. } in members.iter_mut().filter(|member| !member.routes) {
        let body = block.to_token_stream();
        let calls = |other: &&Signature| Mentions::of(body.clone(), &other.ident, reach, Calls::All).called;
        if let ReturnType::Type(_, ty) = &sig.output
            && !matches!(**ty, Type::Never(_))
            && (mentions::inline_handler(body.clone()).is_some() || handlers.iter().any(calls))
        {
            confirm(&declaration.runtime(), ["is_no_router", "routes"], ty, block);
        }
    }
}
