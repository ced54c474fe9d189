//! What the attributes and `policies!` declared, gathered from the whole binary.
//!
//! The list serves `build` and the policy table. No limit depends on it.

use once_cell::sync::Lazy;

use crate::{error::HandlerInfo, observe::Throttle, warning::FirstTime};

/// What the attributes on one handler say.
#[derive(Debug)]
pub struct Declaration {
    pub(crate) handler: HandlerInfo,
    /// Empty for a handler that is exempt.
    pub(crate) uses: &'static [Use],
    pub(crate) complaints: Throttle,
    pub(crate) hiding_warning: FirstTime,
}

/// A policy that a handler names, and what a request costs it.
#[derive(Debug, PartialEq, Eq)]
pub struct Use {
    /// The policy's name.
    pub policy: &'static str,
    /// At least 1.
    pub cost: u64,
    /// The place of the attribute that names it, among the handler's.
    pub attribute: usize,
    /// Whether that attribute works out a key from the handler's arguments.
    pub has_key: bool,
    /// Likewise a cost.
    pub has_cost: bool,
    /// Whether it gives any cost, which makes that an estimate to settle.
    pub is_metered: bool,
}

impl Use {
    /// How the layer, a group or a handle uses its policy.
    pub(super) const PLAIN: &Self = &Self {
        policy: "",
        cost: 1,
        attribute: usize::MAX,
        has_key: false,
        has_cost: false,
        is_metered: false,
    };
}

/// A [`Declaration`] in the registry.
#[derive(Debug)]
pub struct Listed(pub &'static Declaration);

/// One crate's `policies!`.
#[derive(Debug)]
#[expect(missing_docs, reason = "only macros see it")]
pub struct NameList {
    pub names: &'static [&'static str],
    pub module: &'static str,
    pub file: &'static str,
    pub line: u32,
}

inventory::collect!(Listed);
inventory::collect!(NameList);

impl Declaration {
    /// Declares the handler `name` in `module`.
    #[must_use]
    pub const fn new(
        module: &'static str,
        name: &'static str,
        file: &'static str,
        line: u32,
        uses: &'static [Use],
    ) -> Self {
        Self {
            handler: HandlerInfo { module, name, file, line },
            uses,
            complaints: Throttle::new(),
            hiding_warning: FirstTime::new(),
        }
    }
}

/// The modules whose declarations a limiter answers for. None means all.
#[derive(Clone, Debug, Default)]
pub(super) struct Scope(pub Vec<String>);

impl Scope {
    fn covers(&self, module: &str) -> bool {
        let is_inside = |outer: &String| {
            module.strip_prefix(outer.as_str()).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
        };
        self.0.is_empty() || self.0.iter().any(is_inside)
    }

    /// In the order of their source files.
    pub fn handlers(&self) -> impl Iterator<Item = &'static Declaration> {
        static HANDLERS: Lazy<Vec<&Declaration>> = Lazy::new(|| {
            let mut handlers: Vec<_> = inventory::iter::<Listed>().map(|listed| listed.0).collect();
            handlers.sort_by_key(|Declaration { handler, .. }| {
                (handler.file, handler.line, handler.module, handler.name)
            });
            // `debug_handler` copies the function, attribute and all.
            handlers.dedup_by_key(|declaration| (declaration.handler, declaration.uses));
            handlers
        });
        HANDLERS.iter().copied().filter(|declaration| self.covers(declaration.handler.module))
    }

    pub fn name_lists(&self) -> impl Iterator<Item = &'static NameList> {
        inventory::iter::<NameList>().filter(|list| self.covers(list.module))
    }
}
