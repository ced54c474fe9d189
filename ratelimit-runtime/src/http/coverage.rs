//! What the layers leave in a request for the handler.

use std::sync::Arc;

use axum::http::Extensions;

use crate::policy::Settings;

#[derive(Clone)]
pub(super) struct Coverage {
    /// Of the innermost limiter, in which the handler's names resolve. A request keeps them to its
    /// end, so it never meets a mixture of two configs.
    pub settings: Arc<Settings>,
    /// Of the other limiters that it has passed.
    outer: Vec<Arc<Settings>>,
    /// A layer applied its global limit without knowing of any nearer declaration.
    pub global_applied: bool,
}

/// Left by a group that applied its policy without knowing of any nearer declaration.
#[derive(Clone, Copy)]
pub(super) struct GroupApplied;

impl Coverage {
    #[inline]
    pub fn of(extensions: &Extensions) -> Option<&Self> {
        extensions.get()
    }

    /// The coverage of a request that enters a limiter's layer, and whether it had passed that
    /// limiter before.
    #[inline]
    pub fn entering(extensions: &mut Extensions, settings: Arc<Settings>) -> (Self, bool) {
        let Some(Self { settings: former, mut outer, global_applied }) = extensions.remove() else {
            return (Self { settings, outer: Vec::new(), global_applied: false }, false);
        };
        outer.push(former);
        let is_repeat = outer.iter().any(|passed| passed.is_of_same_limiter(&settings));
        (Self { settings, outer, global_applied }, is_repeat)
    }
}
