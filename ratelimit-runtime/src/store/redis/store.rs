use std::{
    error::Error,
    fmt,
    future::ready,
    sync::{Arc, LazyLock, mpsc::sync_channel},
    thread,
    time::Duration,
};

use ahash::RandomState;
use futures_util::{FutureExt, TryFutureExt};
use redis::{Client, cluster::ClusterClientBuilder};
use tokio::runtime::{Builder, Handle};
use tracing::{Dispatch, instrument::WithSubscriber, subscriber::NoSubscriber};

use super::{
    board::Board,
    commands::Commands,
    connection::{Connection, connect},
    error::{Failure, RedisError},
    keys::KeyNames,
    rulings::exchange,
    servers::{RedisServers, Source, parse_url},
    supervisor::Supervisor,
    worker::Worker,
};
use crate::store::{
    remote::{Exchange, Link, OnOutage, Remote},
    rulings::Rulings,
};

/// How long `build` waits to hear whether the store can work under its prefix.
const STARTUP_CHECK: Duration = Duration::from_millis(500);

/// Stores have a thread of their own, so they work whatever becomes of the runtime that made them.
static RUNTIME: LazyLock<std::io::Result<Handle>> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name("ratelimit-redis".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
});

/// Redis or Valkey, as the place where replicas share their limits. Feature `redis`.
///
/// Connecting succeeds even if the server is down, and sharing begins when it is up.
/// The manual's page on Redis says what happens in an outage.
#[derive(Clone)]
#[must_use]
pub struct RedisStore {
    source: Source,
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
    /// If the URL is malformed, or the server refuses the password, has a wrong certificate or is part of a cluster.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, RedisError> {
        let server = parse_url(url)?;
        Self::connect_with(move || ready(Ok::<_, RedisError>(server.clone()))).await
    }

    /// Connects to a cluster, through the URLs of any of its nodes.
    ///
    /// # Errors
    /// If a URL is malformed, or the nodes refuse the password or are no cluster.
    pub async fn connect_cluster(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, RedisError> {
        let nodes: Vec<_> = parse_urls(urls)?.iter().map(|node| node.get_connection_info().clone()).collect();
        Self::connect_with(move || ready(Ok::<_, RedisError>(ClusterClientBuilder::new(nodes.clone())))).await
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
        let (sentinels, primary) = (parse_urls(sentinels)?, parse_url(primary)?);
        let servers = move || RedisServers::sentinel(sentinels.clone(), primary.clone());
        Self::connect_with(move || ready(Ok::<_, RedisError>(servers()))).await
    }

    /// Connects with the [`redis`] crate's own settings: client certificates, a cluster's names, a token.
    ///
    /// `servers` is called before each attempt to connect, on the store's own thread, so it can
    /// fetch credentials that rotate. It has three seconds.
    ///
    /// ```no_run
    /// # use ratelimit_runtime::{RedisStore, redis::Client};
    /// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
    /// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
    /// let store = RedisStore::connect_with(|| async {
    ///     let url = format!("redis://app:{}@cache:6379", fetch_token().await?);
    ///     Client::open(url)
    /// });
    /// # store.await?; Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the first call of `servers` fails, and as for the other ways to connect.
    pub async fn connect_with<F, S, E>(
        servers: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Self, RedisError>
    where
        F: Future<Output = Result<S, E>> + Send + 'static,
        S: Into<RedisServers> + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let source: Source = Arc::new(move || servers().ok_into().err_into().boxed());
        let no_thread =
            |cause: &dyn fmt::Display| RedisError::Refused(format!("the store's thread failed: {cause}"));
        let runtime = RUNTIME.as_ref().map_err(|cause| no_thread(cause))?.clone();
        let connection = runtime.spawn(connect(source.clone())).await.map_err(|cause| no_thread(&cause))?;
        if let Some(mistake) = connection.as_ref().err().and_then(Failure::mistake) {
            return Err(mistake);
        }
        Ok(Self {
            source,
            connection: connection.map_err(Arc::new),
            runtime,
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

    /// How long a request waits for Redis, from 1 ms to 1 minute. The default is 100 ms. Five times
    /// that with no answer is an outage.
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

    /// What to do with a request that Redis does not answer in time. The default is to limit them locally.
    pub fn on_outage(mut self, on_outage: OnOutage) -> Self {
        self.on_outage = on_outage;
        self
    }

    /// Starts the worker, which tells `on_change` whether Redis is available, now and later.
    pub(crate) fn start(
        self,
        rulings: Arc<Rulings>,
        on_change: impl Fn(bool) + Send + Sync + 'static,
    ) -> Result<(Remote, Board), Vec<String>> {
        let faults = self.faults();
        if !faults.is_empty() {
            return Err(faults);
        }
        let ((link, inbox), (builder, mistakes)) =
            (Link::new(self.connection.is_ok(), Exchange::new(rulings, self.deadline)), sync_channel(1));
        let names = KeyNames { prefix: self.prefix, holder: RandomState::new().hash_one(0) };
        let supervisor = Supervisor::new(
            (link.clone(), self.source, names.clone()),
            self.deadline,
            self.connection,
            Box::new(on_change),
            builder,
        );
        let commands = Commands::default();
        let rounds = exchange(link.clone(), commands.clone(), names.rulings());
        let worker = Worker::new(link.clone(), supervisor, commands.clone(), names.clone(), self.lease)
            .run(inbox, self.deadline);
        let worker = async {
            tokio::select! { () = worker => {}, () = rounds => {} }
        };
        match tracing::dispatcher::get_default(Dispatch::clone) {
            // A global one may yet be set.
            logs if logs.is::<NoSubscriber>() => self.runtime.spawn(worker),
            logs => self.runtime.spawn(worker.with_subscriber(logs)),
        };
        let remote = (Remote::new(link, self.on_outage), Board::new(commands, &names, self.runtime));
        mistakes.recv_timeout(STARTUP_CHECK).map_or(Ok(remote), |mistake| Err(vec![mistake.to_string()]))
    }

    fn faults(&self) -> Vec<String> {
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
        checks.into_iter().filter(|&(holds, _fault)| !holds).map(|(_holds, fault)| fault.into()).collect()
    }
}

fn parse_urls(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<Client>, RedisError> {
    urls.into_iter().map(parse_url).collect()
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
