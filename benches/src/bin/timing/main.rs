//! Prints the table that its argument names.

mod build;
mod features;
mod flood;
mod http;
mod keyed;
mod layer;
mod metering;
mod production;
mod redis;
mod replicas;
mod scale;
mod servers;
mod tracking;

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("keyed") => keyed::run(),
        Some("layer") => layer::run(),
        Some("features") => features::run(),
        Some("metering") => metering::run(),
        Some("tracking") => tracking::run(),
        Some("production") => production::run(),
        Some("scale") => scale::run(),
        Some("flood") => flood::run(),
        Some("redis") => redis::run(),
        Some("replicas") => replicas::run(),
        Some("http") => http::run(),
        Some("build") => build::run(),
        other => panic!("there is no table {other:?}"),
    }
}
