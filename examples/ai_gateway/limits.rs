//! Each customer's requests a minute, tokens a minute and monthly budget.

use std::{error::Error, path::Path, time::Duration};

use axum::http::StatusCode;
use ratelimit_runtime::{FileStore, Key, Limit, Period, Policy, RateLimiter, Rejection};

use crate::customer::Customer;

const MINUTE: Duration = Duration::from_secs(60);

fn requests(customer: &Customer) -> Policy {
    Limit::sliding_window(customer.plan.requests_a_minute, MINUTE).per(Key::value("customer", &customer.name))
}

fn tokens(customer: &Customer) -> Policy {
    let Customer { name, plan, billed_since } = customer;
    let rate = Limit::token_bucket(plan.tokens_a_minute, MINUTE).named("tokens");
    let budget =
        Limit::calendar(plan.tokens_a_month, Period::Month).starting_at(*billed_since).named("budget");
    let pay_up = async |rejection: Rejection, _| (StatusCode::PAYMENT_REQUIRED, rejection.to_string());
    rate.per(Key::value("customer", name)).and(budget.per(Key::value("customer", name)).on_rejected(pay_up))
}

pub fn limiter(usage: &Path) -> Result<RateLimiter, Box<dyn Error>> {
    let builder = RateLimiter::builder().store(FileStore::open(usage)?);
    Ok(builder
        .policy("requests", Policy::plan_for(requests))
        .policy("tokens", Policy::plan_for(tokens))
        .build()?)
}
