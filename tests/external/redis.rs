//! Redis servers, and replicas of an app that share one.

use std::{
    env, fs,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, body::Body, extract::Path, http::StatusCode, routing::get};
use ratelimit_runtime::{Builder, Event, Observer, Policy, RateLimiter, RedisStore, disable_rate_limiting};
use tempfile::TempDir;

use crate::{
    process::{Process, eventually, free_port, output},
    support::ok,
};

pub struct Redis {
    pub process: Process,
    pub port: u16,
    command: Command,
    _folder: TempDir,
}

impl Redis {
    /// `settings` are lines of its config file, or `--sentinel`.
    pub fn start(settings: &[&str]) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let (flags, lines): (Vec<&str>, Vec<&str>) = settings.iter().partition(|line| line.starts_with("--"));
        let no_snapshots = if flags.is_empty() { "save ''" } else { "" };
        fs::write(
            folder.path().join("redis.conf"),
            format!("port {port}\nbind 127.0.0.1\n{no_snapshots}\n{}\n", lines.join("\n")),
        )
        .unwrap();
        let mut command = Command::new(env::var("REDIS_SERVER").as_deref().unwrap_or("redis-server"));
        command.current_dir(folder.path()).arg("./redis.conf").args(flags).stdout(Stdio::null());
        Self { process: Process::serving(&mut command, port), port, command, _folder: folder }
    }

    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Process::serving(&mut self.command, self.port);
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn run(&self, command: &str) -> String {
        let mut client = Command::new("redis-cli");
        output(client.args(["-p", &self.port.to_string()]).args(command.split(' '))).trim().into()
    }

    /// Other than the receipts of calls.
    pub fn keys(&self) -> Vec<String> {
        let is_usage = |key: &&str| !key.contains(":v2:call:");
        let mut keys: Vec<_> = self.run("KEYS *").lines().filter(is_usage).map(String::from).collect();
        keys.sort();
        keys
    }

    pub fn script_calls(&self) -> u64 {
        self.statistic("evalsha", "calls")
    }

    pub fn statistic(&self, command: &str, name: &str) -> u64 {
        let stats = self.run("INFO commandstats");
        let fields = stats
            .lines()
            .find_map(|line| line.strip_prefix(&format!("cmdstat_{command}:")))
            .unwrap_or_default();
        fields.split(',').find_map(|field| field.strip_prefix(&format!("{name}="))?.parse().ok()).unwrap_or(0)
    }
}

/// A store that a busy test machine cannot push into an outage.
pub async fn patient(url: &str) -> RedisStore {
    RedisStore::connect(url).await.unwrap().deadline(Duration::from_secs(10))
}

pub fn builder(store: RedisStore) -> Builder {
    RateLimiter::builder().check_only(module_path!()).store(store)
}

#[disable_rate_limiting]
async fn health() {}

#[derive(Clone, Default)]
pub struct Seen {
    states: Arc<Mutex<Vec<bool>>>,
    failures: Arc<Mutex<usize>>,
}

impl Seen {
    /// Whether the store was available: at first, and after each change.
    pub fn states(&self) -> Vec<bool> {
        self.states.lock().unwrap().clone()
    }

    pub fn store_failures(&self) -> usize {
        *self.failures.lock().unwrap()
    }
}

impl Observer for Seen {
    fn observe(&self, event: &Event<'_>) {
        match event {
            Event::StoreState { available, .. } => self.states.lock().unwrap().push(*available),
            Event::StoreFailed { .. } => *self.failures.lock().unwrap() += 1,
            _ => {}
        }
    }
}

/// An app under one global policy.
pub struct Replica {
    pub app: Router,
    pub seen: Seen,
}

impl Replica {
    pub fn new(store: RedisStore, policy: Policy) -> Self {
        Self::build(builder(store), policy)
    }

    pub fn build(builder: Builder, policy: Policy) -> Self {
        Self::of(builder.global(policy))
    }

    pub fn of(builder: Builder) -> Self {
        let seen = Seen::default();
        let limiter = builder.observer(seen.clone()).build().unwrap();
        let endless = async || Body::from_stream(futures_util::stream::pending::<std::io::Result<String>>());
        let slow = async |Path((status, millis)): Path<(u16, u64)>| {
            tokio::time::sleep(Duration::from_millis(millis)).await;
            StatusCode::from_u16(status).unwrap()
        };
        let app = Router::new()
            .route("/", get(ok))
            .route("/{status}/{millis}", get(slow))
            .route("/stream", get(endless))
            .route("/health", get(health));
        Self { app: app.layer(limiter.layer()), seen }
    }

    pub async fn until_available(&self, available: bool) {
        eventually(&format!("availability is {available}"), async || {
            self.seen.states().last() == Some(&available)
        })
        .await;
    }
}

/// Checks that two replicas admit a new client's limit of two only once between them.
pub async fn assert_shared([one, other]: &[Replica; 2], client: &str) {
    use crate::support::Client;

    assert_eq!(one.app.get("/").from(client).status().await, 200);
    assert_eq!(other.app.get("/").from(client).times(2).await, [200, 429]);
}
