//! What can be wrong with a set-up.

mod build;
mod limit;
mod overrides;

pub use build::{BuildError, HandlerInfo, Problem};
pub use limit::LimitError;
pub use overrides::OverrideError;
