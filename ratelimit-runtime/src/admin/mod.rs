//! The admin router: a JSON API for seeing who is limited and acting on it, and one page on top.

mod actions;
mod failure;
mod guard;
mod overview;
mod page;

use std::sync::Arc;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    http::request::Parts,
    middleware::from_fn_with_state,
    routing::{get, post},
};

use crate::RateLimiter;

const LARGEST_BODY: usize = 16 * 1024;

impl RateLimiter {
    /// A page and a JSON API for operators, to nest anywhere. Feature `admin`.
    ///
    /// `operator` says who may use it. It returns a name for the log of changes, or `None` for a 403.
    /// Operators are exempt from the global limit, and those who are turned away are not.
    ///
    /// Keys are tracked from this call on, so make it on every replica.
    pub fn admin<S: Clone + Send + Sync + 'static>(
        &self,
        operator: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Router<S> {
        self.start_tracking();
        Router::new()
            .route("/", get(page::serve))
            .route("/api/overview", get(overview::serve))
            .route("/api/lookup", post(actions::look_up))
            .route("/api/reset", post(actions::reset))
            .route("/api/block", post(actions::block))
            .route("/api/override", post(actions::set_override))
            .route("/api/clear-overrides", post(actions::clear_overrides))
            .route_layer(DefaultBodyLimit::max(LARGEST_BODY))
            .route_layer(self.exempt_layer())
            .route_layer(from_fn_with_state(Arc::new(operator) as guard::Identify, guard::check))
            .with_state(self.clone())
    }
}
