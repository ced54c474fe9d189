//! Finds the nearest declaration behind a route, although axum shows a layer only an opaque service.
//!
//! Cloning a route clones everything down to its handler. So a layer clones its route once, and
//! handlers and groups that are cloned meanwhile announce themselves through a thread-local. What
//! is found here only ever lifts a limit: handlers and groups enforce their own regardless.

use std::cell::{Cell, RefCell};

use crate::policy::{Declaration, Target};

/// A handler's attribute, or a group's layer.
#[derive(Clone, Debug)]
pub(super) struct Declared {
    /// Tells declarations apart.
    pub id: u64,
    /// `None` for an exemption.
    pub target: Option<Target>,
}

impl From<&'static Declaration> for Declared {
    fn from(declaration: &'static Declaration) -> Self {
        Self {
            id: std::ptr::from_ref(declaration).addr() as u64,
            target: (!declaration.uses.is_empty()).then_some(Target::Handler(declaration)),
        }
    }
}

thread_local! {
    static PROBING: Cell<bool> = const { Cell::new(false) };
    static FOUND: RefCell<Option<Declared>> = const { RefCell::new(None) };
}

pub(super) fn nearest(route: &impl Clone) -> Option<Declared> {
    FOUND.set(None);
    PROBING.set(true);
    drop(route.clone());
    PROBING.set(false);
    FOUND.take()
}

/// Of several handlers behind one route an exempt one prevails, since the others still pay.
#[inline]
pub(super) fn announce(declared: impl FnOnce() -> Declared) {
    if PROBING.get() {
        let declared = declared();
        FOUND.with_borrow_mut(|found| {
            if found.is_none() || declared.target.is_none() {
                *found = Some(declared);
            }
        });
    }
}
