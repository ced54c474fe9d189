//! Compiles the examples in the README and the manual.

macro_rules! pages {
    ($($(#[$condition:meta])* $name:ident: $path:literal,)*) => {
        $(
            $(#[$condition])*
            #[cfg(doctest)]
            #[doc = include_str!($path)]
            mod $name {}
        )*
    };
}

pages! {
    readme: "../README.md",
    algorithms: "algorithms.md",
    attributes: "attributes.md",
    configuration: "configuration.md",
    keys: "keys.md",
    metering: "metering.md",
    metrics: "metrics.md",
    operations: "operations.md",
    policies: "policies.md",
    #[cfg(feature = "redis")]
    redis: "redis.md",
    responses: "responses.md",
    testing: "testing.md",
}
