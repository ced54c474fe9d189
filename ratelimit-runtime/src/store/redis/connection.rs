//! Reaches the server, or the cluster, that holds the counters.

use std::{
    future::pending,
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind, RedisResult,
    ServerErrorKind, Value,
    aio::MultiplexedConnection,
    cluster::ClusterClientBuilder,
    cluster_async::ClusterConnection,
    cluster_routing::{RoutingInfo, SingleNodeRoutingInfo},
    io::tcp::TcpSettings,
};
use tokio::time::{sleep, timeout};

use super::{
    error::{Failure, RedisError},
    keys::KeyNames,
    servers::{Deployment, Source, without_delay},
    wire::{Request, SCRIPT},
};
use crate::store::decision::Partition;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// For steps that take several round trips, or the application's own code.
const SETUP_TIMEOUT: Duration = Duration::from_secs(3);
/// A failover that nobody's failure caused leaves the old primary taking writes.
const ASK_SENTINEL_EVERY: Duration = Duration::from_millis(200);

static SCRIPT_HASH: LazyLock<String> = LazyLock::new(|| redis::Script::new(SCRIPT).get_hash().into());

/// Uses every command that the script does, and leaves nothing behind. Only a write tells a sound
/// server from a replica, or from one that is out of memory.
const PROBE: &str = "
for _, key in ipairs(KEYS) do
  for _, command in ipairs {
    { 'SET', key, '', 'PX', 1000 }, { 'MGET', key }, { 'DEL', key }, { 'ZADD', key, 1, '' }, { 'PEXPIRE', key, 1000 },
    { 'PTTL', key }, { 'ZCOUNT', key, 0, 1 }, { 'ZREMRANGEBYSCORE', key, 0, 0 }, { 'ZREM', key, '' }, { 'TIME' },
  } do
    local answer = redis.pcall(unpack(command))
    if type(answer) == 'table' and answer.err then
      return redis.error_reply(answer.err .. ' (' .. command[1] .. ' ' .. key .. ')')
    end
  end
end";

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection, Option<Arc<Sentinel>>),
    Cluster(ClusterConnection),
}

/// The sentinel that named a primary.
#[derive(Clone)]
pub(super) struct Sentinel {
    connection: MultiplexedConnection,
    answer: Value,
    all: Arc<[Client]>,
    question: Cmd,
}

pub(super) async fn connect(source: Source) -> Result<Connection, Failure> {
    let servers =
        timeout(SETUP_TIMEOUT, source()).await?.map_err(|error| RedisError::NoSettings(error.to_string()))?;
    match servers.0 {
        Deployment::Single(server) => connect_single(server.get_connection_info().clone(), None).await,
        Deployment::Cluster(cluster) => connect_cluster(*cluster).await,
        Deployment::Sentinel { sentinels, primary } => {
            let primary = primary.get_connection_info();
            let mut address = primary.addr().clone();
            let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) = &mut address
            else {
                return Err(RedisError::BadUrl.into());
            };
            let question = redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(&*host).take();
            let sentinel = ask_sentinels(&sentinels.into(), &question).await?;
            (*host, *port) = redis::from_redis_value_ref(&sentinel.answer).map_err(|_| Failure::Garbled)?;
            connect_single(primary.clone().set_addr(address), Some(sentinel)).await
        }
    }
}

/// Connects to one server, and returns its answer to `greeting`.
async fn greet(
    server: ConnectionInfo,
    greeting: &Cmd,
) -> Result<(MultiplexedConnection, RedisResult<Value>), Failure> {
    let attempt = async {
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let tcp = without_delay(server.tcp_settings().clone());
        let client = Client::open(server.set_tcp_settings(tcp))?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        let answer = greeting.query_async(&mut connection).await;
        Ok((connection, answer))
    };
    timeout(CONNECT_TIMEOUT, attempt).await?
}

async fn connect_single(server: ConnectionInfo, sentinel: Option<Sentinel>) -> Result<Connection, Failure> {
    let (connection, slots) = greet(server, redis::cmd("CLUSTER").arg("SLOTS")).await?;
    match slots.map_err(Failure::from) {
        Ok(Value::Array(slots)) if !slots.is_empty() => Err(RedisError::IsCluster.into()),
        Err(failure) if !failure.is_an_answer() || failure.mistake() == Some(RedisError::Unauthorized) => {
            Err(failure)
        }
        _ => Ok(Connection::Single(connection, sentinel.map(Arc::new))),
    }
}

async fn connect_cluster(cluster: ClusterClientBuilder) -> Result<Connection, Failure> {
    // The retries follow redirects. A call that is sent twice runs once, thanks to its receipt.
    let cluster = cluster.retries(4).min_retry_wait(0).max_retry_wait(2);
    let client = cluster.tcp_settings(without_delay(TcpSettings::default())).build()?;
    let mut connection = timeout(SETUP_TIMEOUT, client.get_async_connection()).await??;
    // The client keeps to itself why it could not reach a node.
    let any_node = RoutingInfo::SingleNode(SingleNodeRoutingInfo::Random);
    match timeout(SETUP_TIMEOUT, connection.route_command(redis::cmd("PING"), any_node)).await? {
        Err(error) if error.kind() == ErrorKind::ClusterConnectionNotFound => {
            Err(RedisError::UnreachableNodes.into())
        }
        _ => Ok(Connection::Cluster(connection)),
    }
}

/// The first sentinel to name the service's primary.
async fn ask_sentinels(sentinels: &Arc<[Client]>, question: &Cmd) -> Result<Sentinel, Failure> {
    let ask = |sentinel: &Client| greet(sentinel.get_connection_info().clone(), question);
    let (mut asking, mut failures) = (sentinels.iter().map(ask).collect::<FuturesUnordered<_>>(), Vec::new());
    while let Some(answer) = asking.next().await {
        match answer.and_then(|(connection, answer)| Ok((connection, answer?))) {
            Ok((_, Value::Nil)) => failures.push(RedisError::UnknownService.into()),
            Ok((connection, answer)) => {
                return Ok(Sentinel {
                    connection,
                    answer,
                    all: sentinels.clone(),
                    question: question.clone(),
                });
            }
            Err(failure) => failures.push(failure),
        }
    }
    let telling = failures.into_iter().max_by_key(|failure| failure.mistake().is_some());
    Err(telling.unwrap_or(RedisError::BadUrl.into()))
}

impl Connection {
    pub async fn send(&mut self, command: &Cmd) -> RedisResult<Value> {
        match self {
            Self::Single(connection, _) => command.query_async(connection).await,
            Self::Cluster(cluster) => command.query_async(cluster).await,
        }
    }

    pub async fn run(&mut self, request: &Request) -> RedisResult<Value> {
        match self.send(&request.command("EVALSHA", &SCRIPT_HASH)).await {
            // Unlike `SCRIPT LOAD`, this needs only the one node.
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.send(&request.command("EVAL", SCRIPT)).await
            }
            answer => answer,
        }
    }

    /// Makes sure that the script can work in a slot within `patience`, and says whether a call can have keys in several.
    pub async fn probe(
        &mut self,
        names: &KeyNames,
        slot: Partition,
        patience: Duration,
    ) -> Result<bool, Failure> {
        let probe = |slots| redis::cmd("EVAL").arg(PROBE).arg(2).arg(&names.probes(slots)).take();
        let attempt = async {
            let other = Partition { low: !slot.low, ..slot };
            let mut spans_slots = matches!(self, Self::Single(..));
            match self.send(&probe([slot, if spans_slots { other } else { slot }])).await {
                Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::CrossSlot) => {
                    spans_slots = false;
                    self.send(&probe([slot; 2])).await.map_err(|error| match error.redirect_node() {
                        Some(_) => RedisError::IsCluster.into(),
                        None => Failure::from(error),
                    })?
                }
                answer => answer?,
            };
            let [key, _] = names.probes([slot; 2]);
            let request = Request::empty(key);
            self.run(&request).await?;
            timeout(patience, self.run(&request)).await??;
            Ok(spans_slots)
        };
        timeout(SETUP_TIMEOUT, attempt).await?
    }

    /// Ends when a sentinel names another primary.
    pub async fn superseded(self) {
        let Self::Single(_, Some(sentinel)) = self else { return pending().await };
        let Sentinel { mut connection, answer, all, question } = Sentinel::clone(&sentinel);
        loop {
            sleep(ASK_SENTINEL_EVERY).await;
            match timeout(CONNECT_TIMEOUT, question.query_async::<Value>(&mut connection)).await {
                Ok(Ok(latest)) if latest == answer => {}
                Ok(Ok(Value::Array(_))) => return,
                _ => connection = ask_sentinels(&all, &question).await.map_or(connection, |it| it.connection),
            }
        }
    }
}
