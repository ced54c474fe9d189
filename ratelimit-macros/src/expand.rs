//! Merges the attributes on an item, and sends it to the expansion for its kind.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{
    Attribute, Error, Item, Result, Visibility,
    parse::{ParseStream, Parser},
};

use crate::{
    container,
    declaration::{Declaration, Kind},
    endpoint,
    function::{Function, is_built_in},
};

/// On an error the item is kept as it was, so that the error is the only one and editors can
/// still help inside it.
pub fn attribute(kind: Kind, arguments: TokenStream, item: TokenStream) -> TokenStream {
    let split =
        |input: ParseStream<'_>| Ok((input.call(Attribute::parse_outer)?, input.parse::<TokenStream>()?));
    let (attributes, bare) = split.parse2(item.clone()).unwrap_or((Vec::new(), item));
    let (ours, others): (Vec<_>, Vec<_>) =
        attributes.into_iter().partition(|attribute| Kind::of(attribute).is_some());
    let item = quote!(#(#others)* #bare);
    let expansion = merge(kind, arguments, &ours).and_then(|declaration| {
        let subject = parse(&item, bare.clone())?;
        // Other macros need the item as it was written, and one may be ours under another name.
        if kind != Kind::Merged && !others.iter().all(is_built_in) {
            let last = declaration.attribute();
            return Ok(quote!(#(#others)* #last #bare));
        }
        match subject {
            Subject::Function(function) => endpoint::expand(&declaration, &function),
            Subject::Container(container) => container::expand(&declaration, container),
        }
    });
    expansion.unwrap_or_else(|error| {
        let error = error.into_compile_error();
        quote!(#error #item)
    })
}

fn merge(kind: Kind, arguments: TokenStream, stacked: &[Attribute]) -> Result<Declaration> {
    let mut declaration = Declaration::parse(kind, arguments, Span::call_site())?;
    for attribute in stacked {
        declaration.merge(Kind::of(attribute).unwrap_or(kind), attribute)?;
    }
    Ok(declaration)
}

enum Subject {
    Function(Function),
    Container(Item),
}

fn parse(item: &TokenStream, bare: TokenStream) -> Result<Subject> {
    if let Ok(function) = syn::parse2(item.clone()) {
        return Ok(Subject::Function(function));
    }
    if let item @ (Item::Impl(_) | Item::Mod(_)) = syn::parse2(item.clone())? {
        return Ok(Subject::Container(item));
    }
    let keyword = |input: ParseStream<'_>| {
        input.parse::<Visibility>()?;
        let span = input.span();
        input.parse::<TokenStream>().map(|_| span)
    };
    let message = "put this attribute on a handler function, an `impl` block or an inline `mod`";
    Err(Error::new(keyword.parse2(bare)?, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expansion(arguments: TokenStream, item: TokenStream) -> String {
        attribute(Kind::Enable, arguments, item).to_string()
    }

    #[test]
    fn a_half_typed_body_is_passed_through() {
        let body = quote!({ let user = db.; user. });
        let output = expansion(quote!("login"), quote!(async fn login(db: Db) #body));
        assert!(output.contains(&body.to_string()), "{output}");
        assert!(!output.contains("compile_error"), "{output}");
    }

    #[test]
    fn the_item_survives_any_error() {
        let cases = [
            (quote!(7), quote!(async fn login(db: Db) { db. })),
            (quote!("login"), quote!(impl Api { async fn login(db: Db) { db. } })),
            (quote!("login"), quote!(async fn login(db: ) {})),
        ];
        for (arguments, item) in cases {
            let output = expansion(arguments, item.clone());
            assert!(output.ends_with(&item.to_string()), "{output}");
            assert_eq!(output.matches("compile_error").count(), 1, "{output}");
        }
    }
}
