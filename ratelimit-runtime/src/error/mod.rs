//! What can be wrong with a set-up.

mod build;
mod limit;

pub use build::{BuildError, HandlerInfo, Problem};
pub use limit::LimitError;
