use std::fmt;

use crate::error::HandlerInfo;

/// A limiter's policies and the handlers that use each. It prints as a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PolicyTable {
    /// Whether limiting is [switched on](crate::Builder::enabled).
    pub enabled: bool,
    /// The global limit if there is one, and then the others by name.
    pub policies: Vec<PolicyInfo>,
    /// The handlers under `#[disable_rate_limiting]`.
    pub exempt: Vec<HandlerInfo>,
}

/// One policy in a [`PolicyTable`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PolicyInfo {
    /// The policy's name, or `global`.
    pub name: String,
    /// Its limits, in words.
    pub limits: Vec<String>,
    /// The handlers that name it.
    pub handlers: Vec<HandlerInfo>,
}

impl fmt::Display for PolicyTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![["POLICY", "LIMITS", "HANDLERS"].map(String::from)];
        let mut add = |name: &str, limits: &[String], handlers: &[HandlerInfo]| {
            rows.extend((0..limits.len().max(handlers.len()).max(1)).map(|row| {
                let first = |text: &str| if row == 0 { text.into() } else { String::new() };
                let limit = limits.get(row).cloned().unwrap_or_else(|| first("no limit"));
                [first(name), limit, handlers.get(row).map(HandlerInfo::path).unwrap_or_default()]
            }));
        };
        for policy in &self.policies {
            add(&policy.name, &policy.limits, &policy.handlers);
        }
        if !self.exempt.is_empty() {
            add("(exempt)", &[], &self.exempt);
        }
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let (name_width, limit_width) = (width(0), width(1));
        for [name, limit, handler] in &rows {
            let line = format!("{name:name_width$}  {limit:limit_width$}  {handler}");
            writeln!(f, "{}", line.trim_end())?;
        }
        if !self.enabled {
            writeln!(f, "Rate limiting is switched off: none of these applies.")?;
        }
        Ok(())
    }
}
