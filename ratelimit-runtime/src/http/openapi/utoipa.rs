use utoipa::{
    Path,
    openapi::{
        OpenApi, Response,
        path::{HttpMethod, Operation, PathItem},
    },
};

use super::refusal;
use crate::limiter::{Declaration, RateLimiter};

/// An annotated handler, and what `#[utoipa::path]` says of it.
#[derive(Debug)]
pub struct Documented(pub &'static Declaration, pub fn() -> Description);

inventory::collect!(Documented);

#[derive(Debug)]
pub struct Description {
    id: Option<String>,
    path: String,
}

/// Stands in for the type that `#[utoipa::path]` makes, beside a handler that lacks it.
#[derive(Debug)]
pub enum Undocumented {}

impl Path for Undocumented {
    fn methods() -> Vec<HttpMethod> {
        Vec::new()
    }

    fn path() -> String {
        String::new()
    }

    fn operation() -> Operation {
        Operation::new()
    }
}

/// What tells an operation from the others in a document.
#[must_use]
pub fn describe<P: Path>() -> Description {
    Description { id: P::operation().operation_id, path: P::path() }
}

impl RateLimiter {
    /// Adds the refusal, with its `Retry-After` and its body, to each limited operation of a utoipa
    /// document that lacks one. Feature `utoipa`.
    ///
    /// An operation is limited if its handler's attribute names a policy. With no attribute, it is taken
    /// for limited if there is a global limit or any group, so call this after making the groups.
    pub fn document(&self, document: &mut OpenApi) {
        let (status, by_default) = (self.config().status, self.config().has_global() || self.has_groups());
        let Some(refusal) = refusal::<Response>() else { return };
        let items = document.paths.paths.iter_mut();
        let mut all: Vec<_> =
            items.flat_map(|(path, item)| operations(item).map(move |it| (path, it, None))).collect();
        for Documented(declaration, describe) in inventory::iter::<Documented> {
            let (Description { id: id @ Some(_), path: own }, is_limited) =
                (describe(), !declaration.uses.is_empty())
            else {
                continue;
            };
            // Nesting puts something before the path. In doubt, an operation is taken for limited.
            let is_like = |path: &str| path.trim_end_matches('/').ends_with(own.trim_end_matches('/'));
            let alike: Vec<_> =
                all.iter_mut().filter(|(path, it, _)| it.operation_id == id && is_like(path)).collect();
            let is_sure = alike.len() == 1;
            for (.., verdict) in alike.into_iter().filter(|(path, ..)| is_limited || is_sure || **path == own)
            {
                *verdict = Some(is_limited).max(*verdict);
            }
        }
        for (_, operation, _) in all.into_iter().filter(|(.., verdict)| verdict.unwrap_or(by_default)) {
            operation
                .responses
                .responses
                .entry(status.as_str().into())
                .or_insert_with(|| refusal.clone().into());
        }
    }
}

fn operations(item: &mut PathItem) -> impl Iterator<Item = &mut Operation> {
    let PathItem {
        get, put, post, delete, options, head, patch, trace, query, additional_operations, ..
    } = item;
    [get, put, post, delete, options, head, patch, trace, query]
        .into_iter()
        .flatten()
        .chain(additional_operations.values_mut())
}
