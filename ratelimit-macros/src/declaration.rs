//! The attributes' arguments.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::{
    Attribute, Error, Expr, ExprLit, Ident, Lit, LitStr, Meta, Path, Result, Token, bracketed,
    ext::IdentExt,
    parenthesized,
    parse::{ParseStream, Parser},
    parse_quote,
    spanned::Spanned,
};

const MAX_COST: u64 = 1_000_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Enable,
    Disable,
    Merged,
}

impl Kind {
    pub fn of(attribute: &Attribute) -> Option<Self> {
        match attribute.path().segments.last()?.ident.to_string().as_str() {
            "enable_rate_limiting" => Some(Self::Enable),
            "disable_rate_limiting" => Some(Self::Disable),
            "rate_limited" => Some(Self::Merged),
            _ => None,
        }
    }
}

/// What all our attributes on one item say.
#[derive(Clone, Default)]
pub struct Declaration {
    /// One for each `enable_rate_limiting`, so none for `disable_rate_limiting`.
    pub uses: Vec<Use>,
    runtime: Option<Path>,
    /// Set if it is an `impl` block's or a module's, handed down to an item inside.
    pub inherited: Option<Inherited>,
}

#[derive(Clone)]
pub struct Use {
    /// Each is a literal or the path of a constant.
    pub names: Vec<Expr>,
    pub key: Option<Expr>,
    pub cost: Option<Expr>,
}

#[derive(Clone)]
pub struct Inherited {
    /// The `impl` block's type and `::`, or nothing.
    pub prefix: String,
    /// Whether to show the function in the policy table.
    pub listed: bool,
}

impl Declaration {
    pub fn parse(kind: Kind, arguments: TokenStream, span: Span) -> Result<Self> {
        match kind {
            Kind::Merged => Self::parse_merged.parse2(arguments),
            _ => (|input: ParseStream<'_>| Self::parse_written(kind, input, span)).parse2(arguments),
        }
    }

    fn parse_written(kind: Kind, input: ParseStream<'_>, span: Span) -> Result<Self> {
        let (mut named, mut runtime) = (Use { names: Vec::new(), key: None, cost: None }, None);
        while !input.is_empty() {
            if input.peek(Ident::peek_any) && input.peek2(Token![=]) {
                let key = input.call(Ident::parse_any)?;
                input.parse::<Token![=]>()?;
                let repeated = match (key.to_string().as_str(), kind) {
                    ("crate", _) => runtime.replace(input.call(Path::parse_mod_style)?).is_some(),
                    ("key", Kind::Enable) => named.key.replace(parse_value(input)?).is_some(),
                    ("cost", Kind::Enable) => named.cost.replace(parse_cost(input)?).is_some(),
                    (_, Kind::Enable) => return Err(Error::new(key.span(), unknown_argument(&key))),
                    _ => return Err(Error::new(key.span(), DISABLE_TAKES_NOTHING)),
                };
                if repeated {
                    return Err(Error::new(key.span(), format!("`{key}` is given twice; remove one")));
                }
            } else if kind == Kind::Enable {
                named.names.push(parse_name(input)?);
            } else {
                return Err(input.error(DISABLE_TAKES_NOTHING));
            }
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        if kind == Kind::Enable && named.names.is_empty() {
            return Err(Error::new(span, "name a policy: `#[enable_rate_limiting(\"login\")]`"));
        }
        let mut declaration = Self { runtime, ..Self::default() };
        declaration.add((kind == Kind::Enable).then_some(named))?;
        Ok(declaration)
    }

    /// Reads what [`attribute`](Self::attribute) wrote.
    fn parse_merged(input: ParseStream<'_>) -> Result<Self> {
        let list;
        bracketed!(list in input);
        let mut uses = Vec::new();
        while !list.is_empty() {
            let written;
            parenthesized!(written in list);
            uses.extend(Self::parse_written(Kind::Enable, &written, list.span())?.uses);
        }
        let runtime = Some(input.call(Path::parse_mod_style)?);
        let inherited = match input.parse::<Option<LitStr>>()? {
            Some(prefix) => {
                Some(Inherited { prefix: prefix.value(), listed: input.parse::<syn::LitBool>()?.value })
            }
            None => None,
        };
        Ok(Self { uses, runtime, inherited })
    }

    /// One attribute that says all this.
    pub fn attribute(&self) -> Attribute {
        let runtime = self.runtime();
        let uses = self.uses.iter().map(|Use { names, key, cost }| {
            let (key, cost) = (key.iter(), cost.iter());
            quote!((#(#names),* #(, key = #key)* #(, cost = #cost)*))
        });
        let inherited = self.inherited.as_ref().map(|Inherited { prefix, listed }| quote!(#prefix #listed));
        parse_quote!(#[#runtime::__private::rate_limited([#(#uses)*] #runtime #inherited)])
    }

    pub fn runtime(&self) -> Path {
        self.runtime.clone().unwrap_or_else(|| parse_quote!(::ratelimit_runtime))
    }

    /// Merges in another of our attributes on the same item. An inherited one gives way.
    pub fn merge(&mut self, kind: Kind, attribute: &Attribute) -> Result<()> {
        let arguments = match &attribute.meta {
            Meta::Path(_) => TokenStream::new(),
            meta => meta.require_list()?.tokens.clone(),
        };
        let other = Self::parse(kind, arguments, attribute.path().span())?;
        let runtime = self.runtime.take().or(other.runtime.clone());
        if self.inherited.is_some() {
            *self = other;
        } else if other.inherited.is_none() {
            if self.uses.is_empty() != other.uses.is_empty() {
                let message =
                    "`enable_rate_limiting` and `disable_rate_limiting` contradict each other; keep one";
                return Err(Error::new_spanned(attribute.path(), message));
            }
            self.add(other.uses)?;
        }
        self.runtime = runtime;
        Ok(())
    }

    fn add(&mut self, uses: impl IntoIterator<Item = Use>) -> Result<()> {
        self.uses.extend(uses);
        let text = |name: &Expr| name.to_token_stream().to_string();
        let is_repeated =
            |&(place, name): &(usize, &Expr)| self.names().take(place).any(|it| text(it) == text(name));
        let repeated = self.names().enumerate().find(is_repeated);
        repeated.map_or(Ok(()), |(_, name)| {
            Err(Error::new_spanned(name, "this policy is named twice; remove one"))
        })
    }

    pub fn names(&self) -> impl Iterator<Item = &Expr> {
        self.uses.iter().flat_map(|named| &named.names)
    }

    /// Its names and costs, which on a block are literals or constants. Each cost comes with `true`.
    pub fn constants(&mut self) -> impl Iterator<Item = (&mut Expr, bool)> {
        let all = self.uses.iter_mut().flat_map(|Use { names, cost, .. }| {
            names.iter_mut().map(|name| (name, false)).chain(cost.iter_mut().map(|cost| (cost, true)))
        });
        all.filter(|(value, _)| matches!(value, Expr::Path(_)))
    }
}

const DISABLE_TAKES_NOTHING: &str =
    "this lifts every limit, so it names none: write `#[disable_rate_limiting]`";

fn unknown_argument(key: &Ident) -> String {
    format!(
        "unknown argument `{key}`; write policy names as strings, and optionally `key = …`, `cost = …` or `crate = path`"
    )
}

/// An expression, without the invisible group that a `macro_rules!` argument arrives in.
fn parse_value(input: ParseStream<'_>) -> Result<Expr> {
    let mut value = input.parse()?;
    while let Expr::Group(group) = value {
        value = *group.expr;
    }
    Ok(value)
}

fn parse_name(input: ParseStream<'_>) -> Result<Expr> {
    let name = parse_value(input)?;
    let fault = match &name {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) if text.value().is_empty() => {
            "a policy name cannot be empty; write one such as \"login\"".into()
        }
        Expr::Lit(ExprLit { lit: Lit::Str(_), .. }) => return Ok(name),
        // No constant is spelt in lower case: these are forgotten quotes.
        Expr::Path(path) => match path.path.get_ident().map(Ident::to_string) {
            Some(word) if word == word.to_lowercase() => {
                format!("a policy name is a string: write \"{word}\"")
            }
            _ => return Ok(name),
        },
        _ => "a policy name is a string such as \"login\", or the path of a `&str` constant".into(),
    };
    Err(Error::new_spanned(name, fault))
}

fn parse_cost(input: ParseStream<'_>) -> Result<Expr> {
    let cost = parse_value(input)?;
    let is_valid = match &cost {
        Expr::Lit(ExprLit { lit: Lit::Int(number), .. }) => {
            number.base10_parse().is_ok_and(|cost| (1..=MAX_COST).contains(&cost))
        }
        Expr::Lit(_) => false,
        Expr::Unary(negated) => !matches!(*negated.expr, Expr::Lit(_)),
        _ => true,
    };
    if is_valid {
        return Ok(cost);
    }
    Err(Error::new_spanned(
        cost,
        format!(
            "a cost is a whole number from 1 to {MAX_COST}, a `u64` constant, or is worked out from the handler's arguments"
        ),
    ))
}
