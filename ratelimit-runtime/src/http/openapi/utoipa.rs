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
        let handlers: Vec<_> =
            inventory::iter::<Documented>().map(|Documented(it, describe)| (it, describe())).collect();
        let (status, by_default) = (self.config().status, self.config().has_global() || self.has_groups());
        let Some(refusal) = refusal::<Response>() else { return };
        for (path, item) in &mut document.paths.paths {
            for operation in operations(item) {
                // Nesting puts something before the path.
                let is_its = |Description { id, path: own }: &Description| {
                    id.is_some()
                        && *id == operation.operation_id
                        && path.trim_end_matches('/').ends_with(own.trim_end_matches('/'))
                };
                let own = handlers
                    .iter()
                    .filter(|(_, it)| is_its(it))
                    .max_by_key(|(it, own)| (own.path.len(), it.uses.len()));
                if own.map_or(by_default, |(declaration, _)| !declaration.uses.is_empty()) {
                    operation
                        .responses
                        .responses
                        .entry(status.as_str().into())
                        .or_insert_with(|| refusal.clone().into());
                }
            }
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
