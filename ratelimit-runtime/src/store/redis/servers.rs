//! Where Redis is, as the user says it.

use std::{error::Error, fmt, pin::Pin, sync::Arc};

use redis::{Client, IntoConnectionInfo, cluster::ClusterClientBuilder, io::tcp::TcpSettings};

use super::error::RedisError;

/// The way to Redis in the `redis` crate's own terms, for [`RedisStore::connect_with`](crate::RedisStore::connect_with).
///
/// Make one from a [`Client`] or a [`ClusterClientBuilder`], or with [`sentinel`](Self::sentinel). Feature `redis`.
pub struct RedisServers(pub(super) Deployment);

pub(super) enum Deployment {
    Single(Client),
    Cluster(Box<ClusterClientBuilder>),
    Sentinel { sentinels: Vec<Client>, primary: Client },
}

type Settings = Result<RedisServers, Box<dyn Error + Send + Sync>>;

/// Asked before each attempt to connect.
pub(super) type Source = Arc<dyn Fn() -> Pin<Box<dyn Future<Output = Settings> + Send>> + Send + Sync>;

impl RedisServers {
    /// Whichever server the sentinels say is the primary. `primary` has the service's name as its host.
    pub fn sentinel(sentinels: impl IntoIterator<Item = Client>, primary: Client) -> Self {
        Self(Deployment::Sentinel { sentinels: sentinels.into_iter().collect(), primary })
    }
}

impl From<Client> for RedisServers {
    fn from(server: Client) -> Self {
        Self(Deployment::Single(server))
    }
}

impl From<ClusterClientBuilder> for RedisServers {
    /// Its settings for retries and TCP are replaced.
    fn from(cluster: ClusterClientBuilder) -> Self {
        Self(Deployment::Cluster(Box::new(cluster)))
    }
}

impl fmt::Debug for RedisServers {
    /// The settings hold passwords.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisServers").finish_non_exhaustive()
    }
}

pub(super) fn without_delay(settings: TcpSettings) -> TcpSettings {
    settings.set_nodelay(true)
}

pub(super) fn parse_url(url: impl AsRef<str>) -> Result<Client, RedisError> {
    let server = url.as_ref().trim().into_connection_info().map_err(|_| RedisError::BadUrl)?;
    #[cfg(feature = "redis-tls")]
    if matches!(server.addr(), redis::ConnectionAddr::TcpTls { .. })
        && rustls::crypto::CryptoProvider::get_default().is_none()
    {
        return Err(RedisError::NoCryptoProvider);
    }
    Client::open(server).map_err(|_| RedisError::BadUrl)
}
