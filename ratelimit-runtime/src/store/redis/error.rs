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

impl Failure {
    /// The mistake behind this failure, unless it may pass by itself.
    pub fn mistake(&self) -> Option<RedisError> {
        let error = match self {
            Self::Setup(mistake) => return Some(mistake.clone()),
            Self::Client(error) => error,
            Self::TimedOut | Self::Garbled => return None,
        };
        let detail = error.detail().unwrap_or_default();
        match (error.kind(), error.code()) {
            (ErrorKind::AuthenticationFailed, _) | (_, Some("NOAUTH" | "WRONGPASS")) => {
                Some(RedisError::Unauthorized)
            }
            _ if detail.contains("Authentication required") => Some(RedisError::Unauthorized),
            (ErrorKind::Server(ServerErrorKind::CrossSlot), _) => Some(RedisError::IsCluster),
            (ErrorKind::InvalidClientConfig, _) => Some(RedisError::BadUrl),
            _ if detail.contains("DB index")
                || detail.contains("cluster support disabled")
                || detail.contains("SELECT is not allowed") =>
            {
                Some(RedisError::Refused(detail.into()))
            }
            _ => None,
        }
    }

    /// Whether only this call is affected: its keys are on their way to another node.
    pub fn is_isolated(&self) -> bool {
        matches!(self, Self::Client(error) if error.kind() == ErrorKind::Server(ServerErrorKind::TryAgain))
    }
}
