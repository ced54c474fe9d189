//! What users declare.
//!
//! A [`Policy`] is made of [`Limit`]s and [`Key`]s. A limiter's policies and settings are its
//! [`Spec`], which a [`Config`] is laid over.

#[cfg_attr(not(feature = "calendar"), path = "no_calendar.rs")]
mod calendar;
mod config;
mod definition;
mod inputs;
mod key;
mod limit;
mod methods;
mod overrides;
mod plan;
mod spec;

pub use config::Config;
#[cfg(feature = "toml")]
pub use config::ConfigError;
pub use definition::{IntoPolicy, Policy};
pub(crate) use definition::{Options, Part, PartKind};
pub use inputs::Values;
pub(crate) use inputs::{Inputs, Takes};
pub use key::Key;
pub(crate) use key::{Computed, Source};
pub use limit::Limit;
pub(crate) use methods::{Methods, standard_method};
pub(crate) use overrides::DeclaredOverride;
pub use overrides::Override;
pub(crate) use plan::{Chooser, Plan};
pub(crate) use spec::{GLOBAL, Spec, is_fit_name};
