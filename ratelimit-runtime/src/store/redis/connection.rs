//! Reaches the server, or the cluster, that holds the counters.
//!
//! A command is sent again only after an answer that says it did not run.

use std::{sync::LazyLock, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo,
    RedisResult, ServerErrorKind, Value, aio::MultiplexedConnection, cluster::ClusterClient,
    cluster_async::ClusterConnection, cluster_routing::SingleNodeRoutingInfo, io::tcp::TcpSettings,
};

use super::{
    error::{Failure, RedisError},
    job::Job,
    wire::{self, LeaseTerms, SCRIPT},
};
use crate::store::remote::Reply;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) enum Deployment {
    Single(ConnectionInfo),
    Cluster(Vec<ConnectionInfo>),
    /// The primary's host is the service's name.
    Sentinel {
        sentinels: Vec<ConnectionInfo>,
        primary: ConnectionInfo,
    },
}

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

fn tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

pub(super) fn parse_url(url: &str) -> Result<ConnectionInfo, RedisError> {
    let server = url.trim().into_connection_info().map_err(|_| RedisError::BadUrl)?;
    #[cfg(feature = "redis-tls")]
    if matches!(server.addr(), ConnectionAddr::TcpTls { .. })
        && rustls::crypto::CryptoProvider::get_default().is_none()
    {
        return Err(RedisError::NoCryptoProvider);
    }
    Ok(server.set_tcp_settings(tcp_settings()))
}

impl Deployment {
    pub fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    pub async fn connect(&self) -> Result<Connection, Failure> {
        match self {
            Self::Single(server) => connect_single(server).await,
            Self::Cluster(nodes) => connect_cluster(nodes).await,
            Self::Sentinel { sentinels, primary } => {
                connect_single(&find_primary(sentinels, primary).await?).await
            }
        }
    }
}

/// Connects to one server, and returns its answer to `greeting`.
async fn greet(
    server: &ConnectionInfo,
    greeting: &Cmd,
) -> Result<(MultiplexedConnection, RedisResult<Value>), Failure> {
    let attempt = async {
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let mut connection =
            Client::open(server.clone())?.get_multiplexed_async_connection_with_config(&config).await?;
        let answer = greeting.query_async(&mut connection).await;
        Ok((connection, answer))
    };
    tokio::time::timeout(CONNECT_TIMEOUT, attempt).await.map_err(|_| Failure::TimedOut)?
}

async fn connect_single(server: &ConnectionInfo) -> Result<Connection, Failure> {
    // A cluster, even one behind a proxy, gives itself away by refusing keys in two slots.
    let (connection, answer) = greet(server, redis::cmd("EVAL").arg(("return 1", 2, "{a}", "{b}"))).await?;
    match answer.map_err(Failure::from) {
        Err(failure) if failure.mistake().is_some() => Err(failure),
        _ => Ok(Connection::Single(connection)),
    }
}

/// The first useful answer that any of `servers` gives to `question`.
async fn ask_any(servers: &[ConnectionInfo], question: &Cmd) -> Result<Value, Failure> {
    let mut asking: FuturesUnordered<_> = servers.iter().map(|server| greet(server, question)).collect();
    let mut failures = Vec::new();
    while let Some(answer) = asking.next().await {
        match answer.and_then(|(_, answer)| Ok(answer?)) {
            // A sentinel's way to say so.
            Ok(Value::Nil) => failures.push(RedisError::UnknownService.into()),
            Ok(answer) => return Ok(answer),
            Err(failure) => failures.push(failure),
        }
    }
    let telling = failures.into_iter().max_by_key(|failure| failure.mistake().is_some());
    Err(telling.unwrap_or(RedisError::BadUrl.into()))
}

async fn connect_cluster(nodes: &[ConnectionInfo]) -> Result<Connection, Failure> {
    // The cluster client reports a wrong password, or a server that is no cluster, as an outage.
    ask_any(nodes, redis::cmd("CLUSTER").arg("SLOTS")).await?;
    // With any retries, it would send a script again after losing a connection.
    let client = ClusterClient::builder(nodes.to_vec()).retries(0).tcp_settings(tcp_settings()).build()?;
    let connection = tokio::time::timeout(3 * CONNECT_TIMEOUT, client.get_async_connection()).await;
    Ok(Connection::Cluster(connection.map_err(|_| Failure::TimedOut)??))
}

async fn find_primary(
    sentinels: &[ConnectionInfo],
    primary: &ConnectionInfo,
) -> Result<ConnectionInfo, Failure> {
    let mut address = primary.addr().clone();
    let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) = &mut address else {
        return Err(RedisError::BadUrl.into());
    };
    let answer =
        ask_any(sentinels, redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(&*host)).await?;
    (*host, *port) = redis::from_redis_value(answer).map_err(|_| Failure::Garbled)?;
    Ok(primary.clone().set_addr(address))
}

impl Connection {
    /// Runs the jobs in one call of the script.
    pub async fn run(&mut self, jobs: &[Job], leases: LeaseTerms) -> Result<Vec<Reply>, Failure> {
        static HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(SCRIPT).get_hash().into());
        let answer = match self.send(call("EVALSHA", &HASH, jobs, leases)).await {
            // Unlike `SCRIPT LOAD`, this needs only the one node.
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.send(call("EVAL", SCRIPT, jobs, leases)).await
            }
            answer => answer,
        };
        match answer? {
            Value::BulkString(bytes) => wire::decode(jobs, &bytes).ok_or(Failure::Garbled),
            _ => Err(Failure::Garbled),
        }
    }

    async fn send(&mut self, command: Cmd) -> RedisResult<Value> {
        let cluster = match self {
            Self::Single(connection) => return command.query_async(connection).await,
            Self::Cluster(cluster) => cluster,
        };
        let answer = command.query_async(cluster).await;
        let Some(node) = answer.as_ref().err().and_then(redirect) else { return answer };
        // `ASKING` is for a slot on the move, and does no harm once it has moved.
        let mut redirected = redis::pipe();
        redirected.cmd("ASKING").add_command(command);
        let answers = cluster.route_pipeline(redirected, 1, 1, node).await?;
        answers.into_iter().next_back().unwrap_or(Value::Nil).extract_error()
    }
}

pub(super) fn call(verb: &str, script: &str, jobs: &[Job], leases: LeaseTerms) -> Cmd {
    let keys = || jobs.iter().flat_map(|job| &job.entries).map(|entry| &entry.key);
    let mut command = Cmd::with_capacity(jobs.len() + 4, jobs.len() * 128 + 64);
    command.arg(verb).arg(script).arg(keys().count());
    keys().fold(&mut command, Cmd::arg).arg(&wire::encode(jobs, leases)[..]);
    command
}

fn redirect(error: &redis::RedisError) -> Option<SingleNodeRoutingInfo> {
    let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
    Some(SingleNodeRoutingInfo::ByAddress { host: host.into(), port: port.parse().ok()? })
}
