//! Finds where a function's name is used, in tokens, so that it works inside macro calls too.

use proc_macro2::{Delimiter, Group, Ident, Span, TokenStream, TokenTree};
use quote::quote_spanned;

/// Without `any`, which iterators have too.
const ROUTING: [&str; 11] =
    ["get", "post", "put", "patch", "delete", "head", "options", "trace", "connect", "on", "fallback"];

/// How a function can be reached from the code being read.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    /// As `name` or `self::name`.
    Free,
    /// As `Self::name`, or through this type's name.
    Associated(&'a str),
}

/// Which calls of a function are ordinary ones, that cannot be a way to route it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Calls {
    All,
    /// In a function that builds a router, any other may be inside a closure that it routes.
    Awaited,
}

#[derive(Clone, Copy, Default)]
pub struct Mentions {
    pub called: bool,
    /// Used in any other way, as a router does.
    pub named: bool,
}

impl Mentions {
    pub fn of(tokens: TokenStream, name: &Ident, reach: Reach<'_>, calls: Calls) -> Self {
        let mut mentions = Self::default();
        visit(tokens, name, reach, calls, &mut |is_call| {
            mentions.called |= is_call;
            mentions.named |= !is_call;
        });
        mentions
    }
}

pub fn calls(tokens: TokenStream, name: &Ident) -> bool {
    // Walking the tokens is slow, and few functions mention their own name.
    tokens.to_string().contains(&name.to_string())
        && Mentions::of(tokens, name, Reach::Free, Calls::All).called
}

/// Turns each `name(…)` into `name.unlimited()(…)`.
pub fn call_unlimited(tokens: TokenStream, name: &Ident, reach: Reach<'_>, calls: Calls) -> TokenStream {
    visit(tokens, name, reach, calls, &mut |_| ())
}

/// Reports each mention, and returns the tokens with each call made [unlimited](call_unlimited).
fn visit(
    tokens: TokenStream,
    name: &Ident,
    reach: Reach<'_>,
    calls: Calls,
    found: &mut impl FnMut(bool),
) -> TokenStream {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut output = TokenStream::new();
    let mut call_at = None;
    for (at, token) in tokens.iter().enumerate() {
        if call_at == Some(at) {
            output.extend(quote_spanned!(token.span()=> .unlimited()));
        }
        match token {
            TokenTree::Group(group) => {
                let mut visited =
                    Group::new(group.delimiter(), visit(group.stream(), name, reach, calls, found));
                visited.set_span(group.span());
                output.extend([TokenTree::Group(visited)]);
                continue;
            }
            TokenTree::Ident(word) if word == name && reaches(&tokens[..at], reach) => {
                let next = at + 1 + turbofish_length(&tokens[at + 1..]);
                let is_awaited = tokens.get(next + 2).is_some_and(|word| is_word(word, "await"));
                let is_call = is_parenthesised(tokens.get(next)) && (calls == Calls::All || is_awaited);
                call_at = is_call.then_some(next);
                found(is_call);
            }
            _ => {}
        }
        output.extend([token.clone()]);
    }
    output
}

fn reaches(before: &[TokenTree], reach: Reach<'_>) -> bool {
    let is_path = |first, second| is_punct(first, ':') && is_punct(second, ':');
    match (before, reach) {
        ([.., owner, first, second], Reach::Free) if is_path(first, second) => is_word(owner, "self"),
        ([.., owner, first, second], Reach::Associated(ty)) if is_path(first, second) => {
            is_word(owner, "Self") || is_word(owner, ty)
        }
        (_, Reach::Associated(_)) => false,
        ([.., last], Reach::Free) => !is_punct(last, '.') && !is_word(last, "fn"),
        ([], Reach::Free) => true,
    }
}

/// How many of the first tokens are `::<…>`.
fn turbofish_length(tokens: &[TokenTree]) -> usize {
    if !matches!(tokens, [first, second, open, ..] if is_punct(first, ':') && is_punct(second, ':') && is_punct(open, '<'))
    {
        return 0;
    }
    let mut depth = 0;
    let closes = (2..tokens.len()).find(|&at| {
        depth += i32::from(is_punct(&tokens[at], '<'));
        depth -= i32::from(is_punct(&tokens[at], '>') && !is_punct(&tokens[at - 1], '-'));
        depth == 0
    });
    closes.map_or(0, |at| at + 1)
}

/// Where a function that builds a router writes a handler in place, as in `get(|| async { … })`.
pub fn inline_handler(tokens: TokenStream) -> Option<Span> {
    const NO_ROUTING: [&str; 7] =
        ["shutdown", "layer", "from_fn", "map_re", "HandleError", "handle_error", "spawn"];
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut is_annotated = false;
    tokens.iter().enumerate().find_map(|(at, token)| {
        let before = at.checked_sub(1).map(|before| tokens[before].to_string()).unwrap_or_default();
        let TokenTree::Group(group) = token else {
            return (is_word(token, "async") && !is_annotated).then(|| token.span());
        };
        if group.delimiter() == Delimiter::Bracket {
            is_annotated |= has_word(group.stream(), |word| word.ends_with("_rate_limiting"));
        }
        // The body of a function that has an attribute of its own.
        let is_covered = group.delimiter() == Delimiter::Brace && std::mem::take(&mut is_annotated);
        let is_call =
            is_parenthesised(Some(token)) && matches!(tokens[..at].last(), Some(TokenTree::Ident(_)));
        let is_harmless = is_call && NO_ROUTING.iter().any(|name| before.contains(name));
        if is_covered || (is_harmless && !adds_route(group.stream())) {
            return None;
        }
        let closure =
            group.stream().into_iter().find(|token| ROUTING.contains(&&*before) && is_punct(token, '|'));
        closure.map(|bar| bar.span()).or_else(|| inline_handler(group.stream()))
    })
}

/// Whether there is a call like `.route("/", get(…))`, or like `get(|| …)`.
pub fn adds_route(tokens: TokenStream) -> bool {
    let tokens: Vec<_> = tokens.into_iter().collect();
    tokens.iter().enumerate().any(|(at, token)| {
        let TokenTree::Group(group) = token else { return false };
        let is_route =
            matches!(&tokens[..at], [.., dot, name] if is_punct(dot, '.') && is_word(name, "route"));
        let is_routing = matches!(&tokens[..at], [before @ .., name]
            if ROUTING.iter().any(|it| is_word(name, it)) && !before.last().is_some_and(|it| is_punct(it, '.')));
        let starts_closure = |it: TokenTree| is_punct(&it, '|') || is_word(&it, "move") || is_word(&it, "async");
        let method_router = group.stream().into_iter().skip_while(|token| !is_punct(token, ','));
        (is_route && has_word(method_router.collect(), |word| word == "any" || ROUTING.contains(&word)))
            || is_routing && group.stream().into_iter().next().is_some_and(starts_closure)
            || adds_route(group.stream())
    })
}

pub fn has_word(tokens: TokenStream, is_it: impl Fn(&str) -> bool + Copy) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(word) => is_it(&word.to_string()),
        TokenTree::Group(group) => has_word(group.stream(), is_it),
        _ => false,
    })
}

fn is_punct(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark)
}

fn is_word(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(ident) if ident == word)
}

fn is_parenthesised(token: Option<&TokenTree>) -> bool {
    matches!(token, Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Parenthesis)
}
