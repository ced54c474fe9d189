//! What the layers leave in a request for those further in. Each extension costs an allocation,
//! so there is one.

use axum::http::Extensions;

use super::prepaid::Deposits;
use crate::policy::{Settings, Snapshot};

#[derive(Clone, Default)]
pub(super) struct Trail {
    /// Of the innermost limiter, in which the handler's names resolve. A request keeps them to its
    /// end, so it never meets a mixture of two configs.
    pub settings: Option<Snapshot>,
    /// Of the other limiters that it has passed.
    outer: Vec<Snapshot>,
    /// A layer applied its global limit without knowing of any nearer declaration.
    pub global_applied: bool,
    /// A group applied its policy without knowing of any nearer declaration.
    pub group_applied: bool,
    /// A gate has quota headers to offer the response.
    pub offers_quota: bool,
    pub deposits: Deposits,
}

impl Trail {
    #[inline]
    pub fn of(extensions: &Extensions) -> Option<&Self> {
        extensions.get()
    }

    #[inline]
    pub fn of_mut(extensions: &mut Extensions) -> &mut Self {
        extensions.get_or_insert_default()
    }

    #[inline]
    pub fn has_passed(&self, settings: &Settings) -> bool {
        self.settings.iter().chain(&self.outer).any(|passed| passed.is_of_same_limiter(settings))
    }

    #[inline]
    pub fn enter(&mut self, settings: Snapshot) {
        if let Some(former) = self.settings.replace(settings) {
            self.outer.push(former);
        }
    }
}
