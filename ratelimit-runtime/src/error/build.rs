use std::fmt;

use super::LimitError;

/// Everything that is wrong with a limiter's set-up.
///
/// Its `Debug` form is its `Display` form, so that it reads well when `main` returns it.
#[derive(Clone, PartialEq, Eq)]
pub struct BuildError(Vec<Problem>);

/// One thing that is wrong with a limiter's set-up.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Problem {
    /// No policy has a `name` that a `handler` uses, or else a group or a handle. `nearest` is most like it.
    #[error("{} the policy {name:?}, which is not declared{}", user(handler.as_ref()), hint(nearest.as_deref()))]
    #[non_exhaustive]
    UnknownPolicy { name: String, handler: Option<HandlerInfo>, nearest: Option<String> },
    /// `policies!` lists a name that no policy has.
    #[error("`policies!` ({file}:{line}) lists {name:?}, which is not declared{}", hint(nearest.as_deref()))]
    #[non_exhaustive]
    ListedButMissing { name: String, file: &'static str, line: u32, nearest: Option<String> },
    /// Two policies have one name, or the global limit is set twice.
    #[error("the policy {name:?} is declared more than once; join its limits with `.and`")]
    #[non_exhaustive]
    Duplicate { name: String },
    /// A name is not fit for a header, a log and a Redis key, or is `global`.
    #[error(
        "{name:?} cannot name a policy: use 1 to 64 ASCII letters, digits or `-_.:/`, other than \"global\""
    )]
    #[non_exhaustive]
    BadName { name: String },
    /// A limit's numbers are impossible. A [`KeyedLimiter`](crate::KeyedLimiter)'s has no `policy`.
    #[error("{}{error}", policy.as_ref().map(|name| format!("policy {name:?}: ")).unwrap_or_default())]
    #[non_exhaustive]
    Limit { policy: Option<String>, error: LimitError },
    /// A handler's cost is above one of its limits.
    #[error("{handler} costs {cost}, but the policy {policy:?} never has more than {limit}")]
    #[non_exhaustive]
    CostTooHigh { handler: HandlerInfo, policy: String, cost: u64, limit: u64 },
    /// A handler's policies cannot apply together.
    #[error("{handler} {conflict}")]
    #[non_exhaustive]
    Conflict { handler: HandlerInfo, conflict: String },
    /// A policy is put together wrongly.
    #[error("policy {policy:?}: {fault}")]
    #[non_exhaustive]
    Policy { policy: String, fault: String },
    /// One of the limiter's own settings is impossible.
    #[error("`{setting}`: {fault}")]
    #[non_exhaustive]
    Setting { setting: &'static str, fault: String },
}

/// Where an annotated handler is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HandlerInfo {
    /// Its module's path.
    pub module: &'static str,
    /// Its name.
    pub name: &'static str,
    /// Its source file.
    pub file: &'static str,
    /// The line of its name.
    pub line: u32,
}

impl HandlerInfo {
    pub(crate) fn path(&self) -> String {
        format!("{}::{}", self.module, self.name)
    }
}

impl fmt::Display for HandlerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ({}:{})", self.path(), self.file, self.line)
    }
}

fn user(handler: Option<&HandlerInfo>) -> String {
    handler.map_or_else(|| "a group or a handle uses".into(), |handler| format!("{handler} uses"))
}

fn hint(nearest: Option<&str>) -> String {
    nearest.map_or_else(
        || "; declare it with `.policy(name, …)`".into(),
        |name| format!("; the nearest declared name is {name:?}"),
    )
}

impl Problem {
    pub(crate) fn policy(policy: &str, fault: impl Into<String>) -> Self {
        Self::Policy { policy: policy.into(), fault: fault.into() }
    }

    pub(crate) fn setting(setting: &'static str, fault: impl Into<String>) -> Self {
        Self::Setting { setting, fault: fault.into() }
    }
}

impl BuildError {
    pub(crate) fn new(problems: impl IntoIterator<Item = Problem>) -> Self {
        Self(problems.into_iter().collect())
    }

    pub(crate) fn unless_empty(problems: Vec<Problem>) -> Result<(), Self> {
        if problems.is_empty() { Ok(()) } else { Err(Self(problems)) }
    }

    /// The problems, of which there is at least one.
    #[must_use]
    pub fn problems(&self) -> &[Problem] {
        &self.0
    }
}

impl fmt::Display for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.len() {
            1 => write!(f, "the rate limiter has a problem:"),
            count => write!(f, "the rate limiter has {count} problems:"),
        }?;
        self.0.iter().try_for_each(|problem| write!(f, "\n  - {problem}"))
    }
}

impl fmt::Debug for BuildError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for BuildError {}
