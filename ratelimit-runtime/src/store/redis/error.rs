use redis::{ErrorKind, ServerErrorKind};

/// A mistake in the way to Redis, as opposed to an outage. It never holds a URL or a password.
/// Feature `redis`.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RedisError {
    /// A URL is malformed, or needs a feature that is off.
    #[error(
        "a Redis URL is missing or malformed: write `redis://[user:password@]host[:port][/database]`, with \
         the password percent-encoded; `rediss://` needs the feature `redis-tls`"
    )]
    BadUrl,
    /// The server wants a password, or another one.
    #[error("Redis refused the user name or password, or wants one")]
    Unauthorized,
    /// [`connect`](crate::RedisStore::connect) found a node of a cluster.
    #[error("this Redis is part of a cluster: use `RedisStore::connect_cluster`")]
    IsCluster,
    /// The sentinels answer, and none watches the service.
    #[error("no sentinel knows the service that the primary's URL names")]
    UnknownService,
    /// TLS needs a choice that only the application can make.
    #[error(
        "TLS needs a rustls crypto provider: call, for example, `rustls::crypto::aws_lc_rs::default_provider().install_default()`"
    )]
    NoCryptoProvider,
    /// The user may not run a command, or reach a key. The text is the server's.
    #[error("Redis denies the limiter something that it needs: {0}. The manual lists what an ACL must allow")]
    Forbidden(String),
    /// The server's certificate was not accepted, or ours was not.
    #[error(
        "TLS with Redis failed over a certificate: {0}. `RedisStore::connect_with` takes certificates and names"
    )]
    Certificate(String),
    /// A cluster answers at its URL, and at none of the addresses that it announces.
    #[error(
        "no node of the Redis cluster can be reached at the address that it announces. With TLS, the certificate may \
         be for a name alone: give `RedisStore::connect_with` a `ClusterClientBuilder` with a `node_address_map`"
    )]
    UnreachableNodes,
    /// The closure that was given to [`connect_with`](crate::RedisStore::connect_with) failed.
    #[error("the settings for Redis could not be had: {0}")]
    NoSettings(String),
    /// The server refused the set-up in some other way, such as a database that it does not have.
    #[error("Redis refused the connection's set-up: {0}")]
    Refused(String),
}

/// Reads well when `main` returns it.
impl std::fmt::Debug for RedisError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// Why a call or an attempt to connect failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("no answer in time")]
    TimedOut,
    #[error("an answer that is not the script's")]
    Garbled,
    #[error(transparent)]
    Setup(#[from] RedisError),
    #[error(transparent)]
    Client(#[from] redis::RedisError),
}

impl From<tokio::time::error::Elapsed> for Failure {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::TimedOut
    }
}

impl Failure {
    /// The mistake behind this failure, unless it may pass by itself.
    pub fn mistake(&self) -> Option<RedisError> {
        let error = match self {
            Self::Setup(mistake) => return Some(mistake.clone()),
            Self::Client(error) => error,
            Self::TimedOut | Self::Garbled => return None,
        };
        // The cluster client, TLS and scripts all pass a cause on as text alone.
        let (text, detail) = (error.to_string(), error.detail());
        let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
        let cause = || detail.unwrap_or(&text).to_owned();
        Some(match error.kind() {
            _ if says(&["NOAUTH", "WRONGPASS", "Authentication required", "AuthenticationFailed"]) => {
                RedisError::Unauthorized
            }
            _ if says(&[
                "no permissions",
                "can't run this command",
                "can't access",
                "No permissions",
                "ACL failure",
            ]) =>
            {
                RedisError::Forbidden(cause())
            }
            _ if says(&["certificate", "Certificate", "UnknownCA"]) => RedisError::Certificate(cause()),
            _ if says(&[
                "DB index",
                "cluster support disabled",
                "SELECT is not allowed",
                "unknown command",
            ]) =>
            {
                RedisError::Refused(cause())
            }
            ErrorKind::InvalidClientConfig => RedisError::BadUrl,
            _ => return None,
        })
    }

    /// Whether the server said so, as opposed to a connection that failed.
    pub fn is_an_answer(&self) -> bool {
        match self {
            Self::Client(error) => error.code().is_some(),
            Self::Garbled => true,
            Self::TimedOut | Self::Setup(_) => false,
        }
    }

    /// Whether only this call is affected: its keys are on their way to another node.
    pub fn is_slot_moving(&self) -> bool {
        matches!(self, Self::Client(error) if error.kind() == ErrorKind::Server(ServerErrorKind::TryAgain))
    }
}
