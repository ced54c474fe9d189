//! The limiter in an axum app, in process and on the test clock.

mod client_address;
mod config;
mod keys;
mod lifting;
mod mounting;
mod observing;
mod precedence;
mod responses;
#[path = "../support/mod.rs"]
mod support;
mod waiting;

#[path = "../support"]
mod in_memory {
    mod behaviour;
    mod counters;
    mod pending;

    async fn builder() -> ratelimit_runtime::Builder {
        thread_local!(static PAUSED: () = tokio::time::pause());
        PAUSED.with(|()| crate::builder!())
    }
}
