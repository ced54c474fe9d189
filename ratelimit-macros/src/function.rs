use proc_macro2::{Delimiter, Group, TokenTree};

use syn::{
    Attribute, Ident, Meta, Result, Signature, Visibility,
    parse::{Parse, ParseStream},
};

/// Attributes that mean the same on the constant that takes the function's place.
const FORWARDED: [&str; 8] = ["doc", "cfg", "allow", "expect", "warn", "deny", "forbid", "deprecated"];
/// Built-in attributes that only a function can have.
const DROPPED: [&str; 4] = ["inline", "cold", "must_use", "track_caller"];

/// A function whose body is left as tokens, so that half-typed code still expands.
pub struct Function {
    pub attrs: Vec<Attribute>,
    pub vis: Visibility,
    pub sig: Signature,
    pub body: Group,
}

fn is_among(attribute: &Attribute, names: &[&str]) -> bool {
    names.iter().any(|name| attribute.path().is_ident(name))
}

pub fn is_built_in(attribute: &Attribute) -> bool {
    is_among(attribute, &FORWARDED) || is_among(attribute, &DROPPED)
}

impl Function {
    pub fn forwarded_attrs(&self) -> impl Iterator<Item = Attribute> {
        self.attrs.iter().filter(|attribute| !is_among(attribute, &DROPPED)).cloned().map(|mut attribute| {
            // A lint about functions can no longer fire, which `expect` would complain of.
            if let Meta::List(list) = &mut attribute.meta
                && let Some(span) = list.path.get_ident().filter(|name| *name == "expect").map(Ident::span)
            {
                list.path = Ident::new("allow", span).into();
                attribute.pound_token = syn::token::Pound::default();
            }
            attribute
        })
    }
}

impl Parse for Function {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let (attrs, vis, sig) = (input.call(Attribute::parse_outer)?, input.parse()?, input.parse()?);
        let body = block(input.parse()?).ok_or_else(|| input.error("expected a function body"))?;
        Ok(Self { attrs, vis, sig, body })
    }
}

fn block(token: TokenTree) -> Option<Group> {
    let TokenTree::Group(group) = token else { return None };
    match group.delimiter() {
        Delimiter::Brace => Some(group),
        // How a `$body:block` arrives from `macro_rules!`.
        Delimiter::None => block(group.stream().into_iter().next()?),
        _ => None,
    }
}
