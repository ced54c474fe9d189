//! Keeps a connection to Redis, and says when there is an outage.

use std::{
    future::pending,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::SyncSender},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::{Instant, sleep};

use super::{
    connection::{Connection, connect},
    error::{Failure, RedisError},
    keys::KeyNames,
    servers::Source,
};
use crate::{
    store::{decision::Partition, remote::Link},
    warning,
};

pub(super) const DEADLINES_TO_OUTAGE: u32 = 5;
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
const ANY_SLOT: Partition = Partition { high: 0, low: 0 };

pub(super) struct Supervisor {
    link: Arc<Link>,
    source: Source,
    names: KeyNames,
    deadline: Duration,
    on_change: Box<dyn Fn(bool) + Send + Sync>,
    /// Hears of a mistake that the first attempt finds, while `build` waits.
    builder: Option<SyncSender<RedisError>>,
    pub connection: Option<Connection>,
    pub spans_slots: bool,
    /// With no connection, the attempt to make one. With one, the watch for a new primary.
    task: BoxFuture<'static, Turn>,
    connected_at: Instant,
    /// How many connections in a row failed soon after they were made.
    short_lives: u32,
    /// Where the last failure was, so that the probe goes to the same node.
    suspect: Partition,
    logged: Option<RedisError>,
}

pub(super) enum Turn {
    Attempted(Result<(Connection, bool), Failure>),
    Superseded,
}

impl Supervisor {
    /// `first` is what came of the attempt that `connect` made.
    pub fn new(
        (link, source, names): (Arc<Link>, Source, KeyNames),
        deadline: Duration,
        first: Result<Connection, Arc<Failure>>,
        on_change: Box<dyn Fn(bool) + Send + Sync>,
        builder: SyncSender<RedisError>,
    ) -> Self {
        on_change(first.is_ok());
        let mut supervisor = Self {
            link,
            source,
            names,
            deadline,
            on_change,
            builder: first.is_ok().then_some(builder),
            connection: None,
            spans_slots: false,
            task: pending().boxed(),
            connected_at: Instant::now(),
            short_lives: 0,
            suspect: ANY_SLOT,
            logged: None,
        };
        first.as_ref().inspect_err(|failure| supervisor.log_outage(failure)).ok();
        supervisor.attempt(first.ok(), Duration::ZERO);
        supervisor
    }

    pub fn is_available(&self) -> bool {
        self.link.is_available.load(Relaxed)
    }

    /// It can be dropped and called again.
    pub async fn turn(&mut self) -> Turn {
        (&mut self.task).await
    }

    /// Acts on a turn. The connection is then another one, or none.
    pub fn follow(&mut self, turn: Turn) {
        let builder = self.builder.take();
        match turn {
            Turn::Superseded => self.attempt(None, Duration::ZERO),
            Turn::Attempted(Ok((connection, spans_slots))) => {
                self.task = connection.clone().superseded().map(|()| Turn::Superseded).boxed();
                (self.connection, self.spans_slots) = (Some(connection), spans_slots);
                (self.connected_at, self.logged) = (Instant::now(), None);
                self.link.is_atomic_across_keys.store(spans_slots, Relaxed);
                if !self.link.is_available.swap(true, Relaxed) {
                    (self.on_change)(true);
                    tracing::info!(target: "ratelimit", prefix = self.names.prefix, "Redis is available: limits are shared");
                }
            }
            Turn::Attempted(Err(failure)) => {
                let mistake = failure.mistake().filter(|mistake| self.logged.as_ref() != Some(mistake));
                if builder.zip(mistake.clone()).is_some_and(|(builder, it)| builder.send(it).is_ok()) {
                    self.link.is_available.store(false, Relaxed);
                    self.task = pending().boxed();
                    return;
                }
                self.declare_outage(&failure);
                if let Some(mistake) = mistake {
                    warning::error(format_args!(
                        "Redis answers, and cannot be used for {:?}: {mistake}",
                        self.names.prefix
                    ));
                    self.logged = Some(mistake);
                }
                self.attempt(None, RECONNECT_PAUSE);
            }
        }
    }

    /// Drops the connection. It is no outage yet if another can be had at once.
    pub fn reconnect(&mut self, failure: &Failure, suspect: Option<Partition>) {
        self.suspect = suspect.unwrap_or(self.suspect);
        let is_short = self.connected_at.elapsed() < RECONNECT_PAUSE;
        self.short_lives = if is_short { self.short_lives.saturating_add(1) } else { 0 };
        let is_flapping = self.short_lives > 2;
        if is_flapping {
            self.declare_outage(failure);
        }
        self.attempt(None, if is_flapping { RECONNECT_PAUSE } else { Duration::ZERO });
    }

    /// Has requests stop waiting for Redis.
    pub fn declare_outage(&mut self, failure: &Failure) {
        if self.link.is_available.swap(false, Relaxed) {
            (self.on_change)(false);
            self.log_outage(failure);
        }
    }

    fn log_outage(&self, failure: &Failure) {
        let prefix = &self.names.prefix;
        warning::warn(format_args!(
            "Redis is unavailable: the limits of {prefix:?} are not shared until it is back: {failure}"
        ));
    }

    fn attempt(&mut self, made: Option<Connection>, pause: Duration) {
        let (source, names, slot) = (self.source.clone(), self.names.clone(), self.suspect);
        // A server that is still this slow would only cause the next outage.
        let patience = if self.is_available() { Duration::MAX } else { DEADLINES_TO_OUTAGE * self.deadline };
        let attempt = async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            let mut connection = match made {
                Some(connection) => connection,
                None => connect(source).await?,
            };
            let spans_slots = connection.probe(&names, slot, patience).await?;
            Ok((connection, spans_slots))
        };
        (self.connection, self.task) = (None, attempt.map(Turn::Attempted).boxed());
    }
}
