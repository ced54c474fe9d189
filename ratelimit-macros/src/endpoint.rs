//! Turns a function into a value that axum can route, and that knows its declaration.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Error, GenericParam, Ident, Path, Result, ext::IdentExt, parse_quote, spanned::Spanned};

use crate::{
    declaration::Declaration,
    function::Function,
    mentions,
    registration::register,
    signature::{Argument, HandlerSignature},
    supplier::{excuse_unused, supplier},
};

struct Endpoint<'a> {
    declaration: &'a Declaration,
    function: &'a Function,
    signature: HandlerSignature,
    runtime: Path,
    /// The items that the value's expression needs around it.
    preamble: TokenStream,
}

pub fn expand(declaration: &Declaration, function: &Function) -> Result<TokenStream> {
    let name = &function.sig.ident;
    let mut signature = HandlerSignature::new(&function.sig)?;
    excuse_unused(declaration, &mut signature.arguments);
    let mut preamble = register(declaration, name, &signature.arguments);
    // A constant would turn the body's own variables of that name into patterns. But where the
    // body calls the name, it means another function.
    if !mentions::calls(function.body.stream(), name) {
        let name = Ident::new_raw(&name.unraw().to_string(), Span::call_site());
        preamble.extend(quote!(#[allow(dead_code, non_snake_case)] fn #name() {}));
    }
    let endpoint = Endpoint { declaration, function, signature, runtime: declaration.runtime(), preamble };
    if endpoint.signature.generics.params.is_empty() {
        return Ok(endpoint.constant());
    }
    let in_impl = declaration.inherited.as_ref().is_some_and(|inherited| !inherited.prefix.is_empty());
    if in_impl || mentions::has_word(function.sig.to_token_stream(), |word| word == "Self") {
        let message = "a generic function in an `impl` block cannot be rate-limited; \
                       move its type parameters to the `impl`, or the function out of it";
        return Err(Error::new(name.span(), message));
    }
    Ok(endpoint.variant())
}

impl Endpoint<'_> {
    /// A constant is also valid in an `impl` block, and does not clash with a module's name.
    fn constant(&self) -> TokenStream {
        let Self { function, preamble, .. } = self;
        let (attrs, vis, name) = (function.forwarded_attrs(), &function.vis, &function.sig.ident);
        let (endpoint, value) = (self.endpoint_type(), self.value());
        // These spans make the item the user's own, so that it is reported if it is never routed.
        let (keyword, end) =
            (syn::Token![const](function.sig.fn_token.span), syn::Token![;](function.body.span()));
        quote! {
            #(#attrs)*
            #[allow(non_upper_case_globals, clippy::type_complexity)]
            #vis #keyword #name: #endpoint = { #preamble #value } #end
        }
    }

    /// Constants cannot be generic, but an imported variant takes its enum's type arguments.
    fn variant(&self) -> TokenStream {
        let Self { function, runtime, preamble, .. } = self;
        let (vis, name) = (&function.vis, &function.sig.ident);
        let (docs, lints): (Vec<_>, Vec<_>) = function.forwarded_attrs().partition(|attribute| {
            attribute.path().is_ident("doc") || attribute.path().is_ident("deprecated")
        });
        let family = format_ident!("__rate_limited_{}", name.unraw());
        let (pointer, value) = (self.pointer_type(), self.value());
        let endpoint = self.endpoint_type();

        let generics = self.sendable_generics();
        let (_, arguments, bounds) = generics.split_for_impl();
        let params: Vec<_> = generics.params.iter().collect();
        let bare_params = params.iter().map(|param| match param {
            GenericParam::Type(param) => {
                let name = &param.ident;
                quote!(#name: ?::core::marker::Sized)
            }
            other => quote!(#other),
        });
        let types = generics.type_params().map(|param| &param.ident);
        let private = quote!(#runtime::__private);
        // Written out, since the handler's arguments may be more private than it is.
        let future = quote!(#runtime::ResponseFuture<#private::HandlerFuture<#private::Response>>);
        quote! {
            #[doc(hidden)]
            #[allow(dead_code, non_camel_case_types, missing_debug_implementations, clippy::type_complexity)]
            #vis enum #family<#(#bare_params),*> {
                #(#docs)*
                #name,
                __Types(::core::convert::Infallible, #(::core::marker::PhantomData<fn(&#types)>),*),
            }
            #vis use #family::#name;

            #(#lints)*
            #[allow(deprecated, private_bounds, private_interfaces, clippy::type_complexity, clippy::multiple_bound_locations)]
            const _: () = {
                #preamble
                impl<#(#params),*> #family #arguments #bounds {
                    const __ENDPOINT: #endpoint = #value;

                    /// The handler as a plain async function, with no limit.
                    #[allow(dead_code)]
                    #vis fn unlimited(&self) -> #pointer {
                        Self::__ENDPOINT.unlimited()
                    }
                }
                impl<#(#params),*> ::core::clone::Clone for #family #arguments #bounds {
                    fn clone(&self) -> Self {
                        let _ = ::core::clone::Clone::clone(&Self::__ENDPOINT);
                        Self::#name
                    }
                }
                impl<#(#params,)* __Extractors, __State> #private::Handler<__Extractors, __State> for #family #arguments
                #bounds #endpoint: #private::Handler<__Extractors, __State, Future = #future>
                {
                    type Future = #future;

                    fn call(self, __request: #private::Request, __state: __State) -> Self::Future {
                        #private::Handler::call(Self::__ENDPOINT, __request, __state)
                    }
                }
                #private::if_aide! {
                    impl<#(#params,)* __In: #private::aide::OperationInput, __Out: #private::aide::OperationOutput>
                        #private::aide::operation::OperationHandler<__In, __Out> for #family #arguments
                    #bounds #endpoint: #private::aide::operation::OperationHandler<__In, __Out> {}
                }
            };
        }
    }

    /// The generics with what axum will demand of them. The `where` clause ends in a comma.
    fn sendable_generics(&self) -> syn::Generics {
        let mut generics = self.signature.generics.clone();
        let names: Vec<_> = generics.type_params().map(|param| param.ident.clone()).collect();
        let predicates = &mut generics.make_where_clause().predicates;
        for name in names {
            predicates.push(parse_quote!(#name: ::core::marker::Send + ::core::marker::Sync + 'static));
        }
        for Argument { ty, .. } in &self.signature.arguments {
            predicates.push(parse_quote!(#ty: ::core::marker::Send + 'static));
        }
        predicates.push(parse_quote!(Self: 'static));
        predicates.push_punct(<syn::Token![,]>::default());
        generics
    }

    fn endpoint_type(&self) -> TokenStream {
        let (runtime, pointer, is_limited) =
            (&self.runtime, self.pointer_type(), !self.declaration.uses.is_empty());
        quote!(#runtime::Endpoint<#pointer, #is_limited>)
    }

    fn pointer_type(&self) -> TokenStream {
        let Self { signature, runtime, .. } = self;
        let arguments = signature.arguments.iter().map(|argument| {
            let (conditions, ty) = (argument.conditions(), &argument.ty);
            quote!(#conditions #ty)
        });
        let yields =
            signature.yields.as_ref().map_or_else(|| quote!(#runtime::__private::Response), |ty| quote!(#ty));
        quote!(fn(#(#arguments),*) -> #runtime::__private::HandlerFuture<#yields>)
    }

    /// The body goes in a closure, which unlike a nested function sees `Self` and an `impl`'s generics.
    fn value(&self) -> TokenStream {
        let Self { function, signature, runtime, .. } = self;
        let passed = signature.arguments.iter().enumerate().map(|(position, argument)| {
            let (conditions, name) = (argument.conditions(), argument_name(position));
            quote!(#conditions #name)
        });
        let passed = quote!(#(#passed),*);
        let future = if function.sig.asyncness.is_some() { self.async_block() } else { self.call(&passed) };
        let span = function.sig.output.span().resolved_at(Span::call_site());
        let boxed = if signature.yields.is_some() { "boxed" } else { "boxed_response" };
        let boxed = Ident::new(boxed, span);
        let boxed = quote_spanned!(span=> #runtime::__private::#boxed(#future));
        let supplier = supplier(self.declaration, &signature.arguments, runtime);
        quote!(#runtime::Endpoint::new(&__DECLARATION, #supplier, |#passed| #boxed))
    }

    /// What the compiler makes of an `async fn`. An async closure would be shorter, but takes far
    /// longer to check.
    fn async_block(&self) -> TokenStream {
        let HandlerSignature { arguments, returns, .. } = &self.signature;
        let (bounds, body) = (self.state_bounds(), &self.function.body);
        let bindings = arguments.iter().enumerate().map(|(position, argument)| {
            let Argument { attrs, pattern, ty } = argument;
            let (conditions, name) = (argument.conditions(), argument_name(position));
            // The first binding keeps what the pattern leaves out alive to the end.
            quote! {
                #conditions let mut #name: #ty = #name;
                #[allow(clippy::no_effect_underscore_binding)]
                #(#attrs)* let #pattern = #name;
            }
        });
        quote! {
            async move {
                // A block cannot state its type, so an early return that is never taken does.
                if let ::core::option::Option::Some(__returned) = ::core::option::Option::None::<#returns> {
                    #bounds
                    return __returned;
                }
                #(#bindings)*
                #[allow(unused_braces)]
                #body
            }
        }
    }

    /// The call of a plain function that returns a future.
    fn call(&self, passed: &TokenStream) -> TokenStream {
        let HandlerSignature { arguments, returns, .. } = &self.signature;
        let (bounds, body) = (self.state_bounds(), &self.function.body);
        let parameters =
            arguments.iter().map(|Argument { attrs, pattern, ty }| quote!(#(#attrs)* #pattern: #ty));
        quote!({
            let __handler = |#(#parameters),*| -> #returns #body;
            let __returned = __handler(#passed);
            #bounds
            __returned
        })
    }

    fn state_bounds(&self) -> Option<TokenStream> {
        self.signature.bounds.as_ref().map(|bounds| quote!({ #bounds __returns(&__returned); }))
    }
}

fn argument_name(position: usize) -> Ident {
    format_ident!("__argument{position}")
}
