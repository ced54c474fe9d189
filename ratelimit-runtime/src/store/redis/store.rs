use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize},
    },
    time::Duration,
};

use ahash::{HashMap, RandomState};
use redis::ConnectionInfo;
use tokio::{runtime::Handle, sync::mpsc};

use super::{
    backend::RedisBackend,
    connection::{Connection, Deployment, parse_url},
    error::{Failure, RedisError},
    wire::LeaseTerms,
    worker::Worker,
};
use crate::{
    algorithm::micros,
    store::remote::{OnOutage, Remote},
};

/// Redis or Valkey, as the place where replicas share their limits. Feature `redis`.
///
/// Connecting succeeds even if the server is down, and sharing begins when it is up.
/// The manual's page on Redis says what happens in an outage.
#[derive(Clone)]
#[must_use]
pub struct RedisStore {
    deployment: Deployment,
    connection: Result<Connection, Arc<Failure>>,
    runtime: Handle,
    prefix: String,
    deadline: Duration,
    lease: Duration,
    on_outage: OnOutage,
}

impl RedisStore {
    /// Connects to a single server: `redis://[user:password@]host[:port][/database]`, or
    /// `rediss://…` for TLS (feature `redis-tls`).
    ///
    /// # Errors
    /// If the URL is malformed, or the server refuses the password or is part of a cluster.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, RedisError> {
        Self::new(Deployment::Single(parse_url(url.as_ref())?)).await
    }

    /// Connects to a cluster, through the URLs of any of its nodes.
    ///
    /// # Errors
    /// If a URL is malformed, or the nodes refuse the password or are no cluster.
    pub async fn connect_cluster(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, RedisError> {
        Self::new(Deployment::Cluster(parse_urls(urls)?)).await
    }

    /// Connects to whichever server the sentinels say is the primary.
    ///
    /// `primary` is a URL with the service's name as its host: `redis://:password@mymaster/0`.
    ///
    /// # Errors
    /// If a URL is malformed, a password is refused, or no sentinel knows the service.
    pub async fn connect_sentinel(
        sentinels: impl IntoIterator<Item: AsRef<str>>,
        primary: impl AsRef<str>,
    ) -> Result<Self, RedisError> {
        let (sentinels, primary) = (parse_urls(sentinels)?, parse_url(primary.as_ref())?);
        Self::new(Deployment::Sentinel { sentinels, primary }).await
    }

    async fn new(deployment: Deployment) -> Result<Self, RedisError> {
        let connection = deployment.connect().await;
        if let Some(mistake) = connection.as_ref().err().and_then(Failure::mistake) {
            return Err(mistake);
        }
        Ok(Self {
            deployment,
            connection: connection.map_err(Arc::new),
            runtime: Handle::current(),
            prefix: "ratelimit".into(),
            deadline: Duration::from_millis(100),
            lease: Duration::from_secs(10),
            on_outage: OnOutage::default(),
        })
    }

    /// What every key starts with: 1 to 64 visible ASCII characters, and no braces. The default
    /// is `ratelimit`. Apps that share a server and must not share limits each need their own.
    pub fn prefix(mut self, prefix: &str) -> Self {
        prefix.clone_into(&mut self.prefix);
        self
    }

    /// How long a call may take before Redis counts as down, from 1 ms to 1 minute. The default
    /// is 100 ms.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// How long a dead replica keeps its concurrency permits, from 100 ms to 1 hour. The default
    /// is 10 seconds. A live one renews its leases for as long as it needs them.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// What to do with requests while Redis is down. The default is to limit them locally.
    pub fn on_outage(mut self, on_outage: OnOutage) -> Self {
        self.on_outage = on_outage;
        self
    }

    /// Starts the worker, which tells `on_change` whether Redis is available, now and later.
    pub(crate) fn start(
        self,
        on_change: impl Fn(bool) + Send + 'static,
    ) -> Result<Remote, Vec<&'static str>> {
        let faults = self.faults();
        if !faults.is_empty() {
            return Err(faults);
        }
        on_change(self.connection.is_ok());
        let (sender, inbox) = mpsc::unbounded_channel();
        let backend = RedisBackend {
            worker: sender,
            available: Arc::new(AtomicBool::new(self.connection.is_ok())),
            backstop: self.deadline + Duration::from_secs(2),
            prefix: self.prefix.clone(),
            is_cluster: self.deployment.is_cluster(),
            leases_issued: AtomicUsize::new(0),
        };
        let worker = Worker {
            inbox,
            address: backend.worker.downgrade(),
            available: backend.available.clone(),
            on_change: Box::new(on_change),
            deployment: self.deployment,
            prefix: self.prefix,
            deadline: self.deadline,
            lease_terms: LeaseTerms { holder: RandomState::new().hash_one(0), lifetime: micros(self.lease) },
            leases: HashMap::default(),
            suspect: "0".into(),
        };
        self.runtime.spawn(worker.run(self.connection));
        Ok(Remote::new(backend, self.on_outage))
    }

    fn faults(&self) -> Vec<&'static str> {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"{}".contains(&byte);
        let checks = [
            (
                (1..=64).contains(&self.prefix.len()) && self.prefix.bytes().all(is_plain),
                "`prefix` must be 1 to 64 visible ASCII characters, and no braces",
            ),
            (
                (Duration::from_millis(1)..=Duration::from_secs(60)).contains(&self.deadline),
                "`deadline` must be from 1 ms to 1 minute",
            ),
            (
                (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&self.lease),
                "`lease` must be from 100 ms to 1 hour",
            ),
        ];
        checks.into_iter().filter_map(|(holds, fault)| (!holds).then_some(fault)).collect()
    }
}

fn parse_urls(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<ConnectionInfo>, RedisError> {
    urls.into_iter().map(|url| parse_url(url.as_ref())).collect()
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("prefix", &self.prefix)
            .field("deadline", &self.deadline)
            .field("on_outage", &self.on_outage)
            .finish_non_exhaustive()
    }
}
