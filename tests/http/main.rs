//! The limiter in an axum app, in process and on the test clock.

mod admin;
mod by_hand;
mod calendar;
mod client_address;
mod config;
mod config_files;
mod file;
mod grpc;
mod keys;
mod lifting;
mod mismatches;
mod mounting;
mod observing;
mod precedence;
mod responses;
#[path = "../support/mod.rs"]
mod support;
mod waiting;

#[path = "../support"]
mod in_memory {
    mod arguments;
    mod behaviour;
    mod counters;
    mod metering;
    mod pending;
    mod rulings;

    async fn builder() -> ratelimit_runtime::Builder {
        thread_local!(static PAUSED: () = tokio::time::pause());
        PAUSED.with(|()| crate::builder!("http::in_memory::behaviour"))
    }
}
