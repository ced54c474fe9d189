use std::{fmt, net::IpAddr, sync::Arc};

use axum::{
    http::{Extensions, StatusCode, request::Parts},
    response::IntoResponse,
};

use super::{
    compiled::Setup,
    rate_limiter::RateLimiter,
    storage::{Store, attach},
};
use crate::{
    client::{BadCidr, Cidr, Proxy},
    error::{BuildError, Problem},
    observe::Observer,
    policy::{Config, GLOBAL, IntoPolicy, Spec},
    rejection::{QuotaHeaders, Rejection, responder},
    store::Clock,
};

/// Declares a [`RateLimiter`]'s policies and settings. Mistakes surface in [`build`](Self::build).
#[must_use]
pub struct Builder {
    spec: Spec,
    setup: Setup,
    config: Config,
    problems: Vec<Problem>,
    store: Option<Box<dyn Store>>,
}

impl RateLimiter {
    /// Starts declaring a limiter.
    pub fn builder() -> Builder {
        Builder {
            spec: Spec::default(),
            setup: Setup::default(),
            config: Config::default(),
            problems: Vec::new(),
            store: None,
        }
    }
}

impl Builder {
    /// The limit on every request that is not exempt, 404s included.
    pub fn global(mut self, policy: impl IntoPolicy) -> Self {
        if self.spec.global.replace(policy.into_policy()).is_some() {
            self.problems.push(Problem::Duplicate { name: GLOBAL.into() });
        }
        self
    }

    /// A policy for handlers and groups to name. All that name it share its counters.
    ///
    /// A name is 1 to 64 ASCII letters, digits or `-_.:/`, and is case-sensitive.
    pub fn policy(mut self, name: &str, policy: impl IntoPolicy) -> Self {
        if self.spec.policies.insert(name.into(), policy.into_policy()).is_some() {
            self.problems.push(Problem::Duplicate { name: name.into() });
        }
        self
    }

    /// Lays a config over what is declared in code, and over any earlier config.
    pub fn config(mut self, config: Config) -> Self {
        self.config = self.config.merge(config);
        self
    }

    /// Finds the client's address behind proxies. By default it is the peer's, whatever the
    /// headers say.
    pub fn proxy(mut self, proxy: Proxy) -> Self {
        match proxy.0 {
            Ok(forwarding) => self.spec.forwarding = Some(forwarding),
            Err(faults) => {
                self.problems.extend(faults.into_iter().map(|fault| Problem::setting("proxy", fault)));
            }
        }
        self
    }

    /// Adds addresses and CIDR ranges whose requests are never limited.
    pub fn allow(mut self, clients: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.spec.allow.extend(ranges("allow", clients, &mut self.problems));
        self
    }

    /// Adds addresses and CIDR ranges whose requests get a 403, on exempt routes too, unless they are [allowed](Self::allow).
    pub fn deny(mut self, clients: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.spec.deny.extend(ranges("deny", clients, &mut self.problems));
        self
    }

    /// Says where the peer's address is, on a server that inserts no `ConnectInfo<SocketAddr>`.
    ///
    /// For tonic's that is `|extensions| Some(extensions.get::<TcpConnectInfo>()?.remote_addr()?.ip())`.
    pub fn peer_address(
        mut self,
        find: impl Fn(&Extensions) -> Option<IpAddr> + Send + Sync + 'static,
    ) -> Self {
        self.spec.peer = Some(Arc::new(find));
        self
    }

    /// How many leading bits of an IPv6 address make one client, from 32 to 128. The default is 56.
    pub fn ipv6_prefix(mut self, bits: u8) -> Self {
        self.spec.ipv6_prefix = bits;
        self
    }

    /// The status of a refusal, from 400 to 599. The default is 429.
    pub fn status(mut self, status: StatusCode) -> Self {
        self.spec.status = status;
        self
    }

    /// Adds quota headers to every limited response. The default is none.
    pub fn quota_headers(mut self, format: QuotaHeaders) -> Self {
        self.spec.quota_headers = Some(format);
        self
    }

    /// Writes the response to a refused request.
    ///
    /// If it leaves the status at 200, the refusal's status is put there. `Retry-After` and
    /// `Cache-Control` are added unless it sets them.
    pub fn on_rejected<F>(mut self, respond: impl Fn(Rejection, Parts) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        self.setup.on_rejected = Some(responder(respond));
        self
    }

    /// Tells `observer` what the limiter does, after any that were added before.
    pub fn observer(mut self, observer: impl Observer) -> Self {
        self.setup.watch.add(observer);
        self
    }

    /// With `false`, lets everything through and logs a warning. Names are still checked.
    pub fn enabled(mut self, enabled: bool) -> Self {
        self.spec.enabled = enabled;
        self
    }

    /// The clock for limits in memory, such as [`Clock::tokio`] in a test.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.setup.watch.clock = clock;
        self
    }

    /// Keeps every policy that is not [local](crate::Policy::local) in a store: Redis, which replicas
    /// share, or a file. Without one, a restart forgets all usage.
    pub fn store(mut self, store: impl Store) -> Self {
        self.store = Some(Box::new(store));
        self
    }

    /// Checks only the handlers in this module and those inside it, usually `module_path!()`.
    ///
    /// For a second app or a test in the same binary. Each call adds a module. A handler left
    /// out is still limited, and answers 500 if this limiter lacks its policy.
    pub fn check_only(mut self, module: &str) -> Self {
        self.setup.scope.0.push(module.into());
        self
    }

    /// Checks the policies, and every annotated handler in the binary against them.
    ///
    /// # Errors
    /// With every problem that there is.
    pub fn build(mut self) -> Result<RateLimiter, BuildError> {
        let saved = attach(self.store, &mut self.setup, &mut self.problems);
        RateLimiter::new(self.spec, self.setup, self.config, &saved, self.problems)
    }
}

fn ranges(
    setting: &'static str,
    clients: impl IntoIterator<Item: AsRef<str>>,
    problems: &mut Vec<Problem>,
) -> Vec<Cidr> {
    let mut note = |error: BadCidr| problems.push(Problem::setting(setting, error.to_string()));
    clients.into_iter().filter_map(|client| client.as_ref().parse().map_err(&mut note).ok()).collect()
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("global", &self.spec.global)
            .field("policies", &self.spec.policies)
            .finish_non_exhaustive()
    }
}
