#![forbid(unsafe_code)]
#![deny(warnings)]

ratelimit_runtime::policies![];

fn main() {
    let limiter = ratelimit_runtime::RateLimiter::builder().build().unwrap();
    assert_eq!(limiter.policies().policies, []);
}
