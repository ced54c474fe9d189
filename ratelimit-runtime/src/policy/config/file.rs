use std::fmt;

use super::Config;

const MAX_BYTES: usize = 4 << 20;

/// Why a text is not a [`Config`]. It names the cause and its line. Feature `toml`.
///
/// Its `Debug` form is its `Display` form, so that it reads well when `main` returns it.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct ConfigError(Cause);

#[derive(Clone, Debug, thiserror::Error)]
enum Cause {
    #[error("the rate limit config is {0} bytes long, and the most is 4 MiB")]
    TooLong(usize),
    #[error("in the rate limit config: {0}")]
    Toml(toml::de::Error),
}

impl Config {
    /// Reads a config from TOML of up to 4 MiB. Feature `toml`.
    ///
    /// # Errors
    /// For bad syntax, an unknown key, or a value of the wrong type or form.
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        if text.len() > MAX_BYTES {
            return Err(ConfigError(Cause::TooLong(text.len())));
        }
        toml::from_str(text).map_err(|error| ConfigError(Cause::Toml(error)))
    }
}

impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
