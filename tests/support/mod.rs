//! Calls an app in process, as clients at any address.
#![allow(dead_code, reason = "each test binary uses its own part")]

pub mod logs;

use std::{net::SocketAddr, pin::Pin, time::Duration};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::{ConnectInfo, Request},
    http::{HeaderMap, HeaderName, HeaderValue, request::Parts},
    response::Response,
};
use ratelimit_runtime::{Config, Limit, Policy};
use serde_json::Value;
use tower::ServiceExt;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const DAY: Duration = Duration::from_secs(86_400);
/// The time-based ones, as a config names them.
pub const ALGORITHMS: [&str; 3] = ["fixed_window", "sliding_window", "token_bucket"];

/// A builder on the test clock that checks only the handlers of the calling module.
#[macro_export]
macro_rules! builder {
    () => {
        $crate::builder!(module_path!())
    };
    ($module:expr) => {
        ratelimit_runtime::RateLimiter::builder().clock(ratelimit_runtime::Clock::tokio()).check_only($module)
    };
}

pub fn per_minute(count: u64) -> Policy {
    Limit::fixed_window(count, MINUTE).per_ip()
}

pub fn timed(count: u64, window: Duration) -> [Limit; 3] {
    [
        Limit::fixed_window(count, window),
        Limit::sliding_window(count, window),
        Limit::token_bucket(count, window),
    ]
}

/// A global policy with a limit by address for each of `numbers`, such as `5/1m`.
pub fn limits(algorithm: &str, numbers: &[&str]) -> Config {
    let limit = |numbers: &&str| {
        let (count, window) = numbers.split_once('/').unwrap();
        format!("[[global]]\nalgorithm = '{algorithm}'\nlimit = {count}\nwindow = '{window}'\nper = 'ip'\n")
    };
    Config::from_toml(&numbers.iter().map(limit).collect::<String>()).unwrap()
}

pub async fn pass_seconds(seconds: u64) {
    tokio::time::advance(Duration::from_secs(seconds)).await;
}

pub async fn ok() -> &'static str {
    "ok"
}

pub trait Client {
    fn call(&self, method: &str, path: &str) -> Call;

    fn get(&self, path: &str) -> Call {
        self.call("GET", path)
    }

    fn post(&self, path: &str) -> Call {
        self.call("POST", path)
    }
}

impl Client for Router {
    fn call(&self, method: &str, path: &str) -> Call {
        let (head, ()) = Request::builder().method(method).uri(path).body(()).unwrap().into_parts();
        Call { app: self.clone(), head, body: String::new() }.from("203.0.113.1")
    }
}

/// A request that is sent when awaited.
#[derive(Clone)]
pub struct Call {
    app: Router,
    head: Parts,
    body: String,
}

impl Call {
    pub fn from(self, peer: &str) -> Self {
        let peer = peer.parse().unwrap_or_else(|_| SocketAddr::new(peer.parse().unwrap(), 40_000));
        self.with(ConnectInfo(peer))
    }

    pub fn without_peer(mut self) -> Self {
        self.head.extensions.remove::<ConnectInfo<SocketAddr>>();
        self
    }

    pub fn with<T: Clone + Send + Sync + 'static>(mut self, extension: T) -> Self {
        self.head.extensions.insert(extension);
        self
    }

    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).unwrap();
        self.head.headers.append(name.parse::<HeaderName>().unwrap(), value);
        self
    }

    pub fn json(mut self, body: &str) -> Self {
        self.body = body.into();
        self.header("content-type", "application/json")
    }

    /// The response, with its body unread.
    pub async fn start(self) -> Response {
        self.app.oneshot(Request::from_parts(self.head, Body::from(self.body))).await.unwrap()
    }

    pub async fn status(self) -> u16 {
        self.await.status
    }

    /// The statuses of this many requests, one after another.
    pub async fn times(self, count: usize) -> Vec<u16> {
        let mut statuses = Vec::new();
        for _ in 0..count {
            statuses.push(self.clone().status().await);
        }
        statuses
    }

    /// How many of this many requests, one after another, get a 200.
    pub async fn passes_of(self, count: usize) -> usize {
        passes(&self.times(count).await)
    }

    /// The statuses of this many requests at once.
    pub async fn at_once(self, count: usize) -> Vec<u16> {
        let calls = (0..count).map(|_| tokio::spawn(self.clone().status()));
        futures_util::future::try_join_all(calls).await.unwrap()
    }
}

pub fn passes(statuses: &[u16]) -> usize {
    statuses.iter().filter(|status| **status == 200).count()
}

impl IntoFuture for Call {
    type Output = Answer;
    type IntoFuture = Pin<Box<dyn Future<Output = Answer> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            let (head, body) = self.start().await.into_parts();
            let body = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
            Answer { status: head.status.as_u16(), headers: head.headers, body }
        })
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// The `Retry-After` of what must be a 429.
    #[track_caller]
    pub fn retry_after(&self) -> Option<u64> {
        assert_eq!(self.status, 429, "{self:?}");
        self.header("retry-after").map(|seconds| seconds.parse().unwrap())
    }
}

/// An app with the admin router at `/admin`.
pub trait Admin: Client {
    /// Of the first policy.
    async fn overview(&self) -> Value {
        serde_json::from_str::<Value>(&self.get("/admin/api/overview").await.body).unwrap()["policies"][0]
            .take()
    }

    async fn order(&self, action: &str, order: &Value) -> (u16, Value) {
        let answer = self.post(&format!("/admin/api/{action}")).json(&order.to_string()).await;
        (answer.status, serde_json::from_str(&answer.body).unwrap_or_default())
    }
}

impl Admin for Router {}
