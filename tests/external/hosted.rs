//! Stand-ins for what hosts sell: ACLs, certificates, rotating credentials and a proxy before a cluster.

use std::{
    collections::HashMap,
    fs,
    process::Command,
    sync::{Arc, Mutex},
};

use ratelimit_runtime::{
    Key, Limit, RedisError, RedisStore,
    redis::{
        Client, ClientTlsConfig, TlsCertificates,
        cluster::{ClusterClientBuilder, NodeAddress},
    },
};
use tempfile::TempDir;

use crate::{
    deployments::node,
    process::{free_port, output, wait_until},
    redis::{Redis, Replica, assert_shared, builder, patient},
    support::{MINUTE, SECOND, per_minute},
};

/// Checks that two replicas share limits of every sort through `store`, on several keys.
async fn assert_works(store: RedisStore) {
    let policy = || {
        let failures = Limit::sliding_window(9, MINUTE).per(Key::route()).count_if(|it| it.status() == 401);
        per_minute(2).and(Limit::concurrency(99).for_everyone()).and(failures)
    };
    let replicas = [0; 2].map(|_| Replica::new(store.clone().deadline(10 * SECOND), policy()));
    let clients: Vec<_> = (0..5).map(|client| format!("192.0.2.{client}")).collect();
    futures_util::future::join_all(clients.iter().map(|client| assert_shared(&replicas, client))).await;
    assert_eq!(
        replicas.map(|it| (it.seen.states(), it.seen.store_failures())),
        [(vec![true], 0), (vec![true], 0)]
    );
}

/// What `connect` or `build` says.
fn startup_error(store: Result<RedisStore, RedisError>) -> String {
    store.map_or_else(
        |error| error.to_string(),
        |store| builder(store.prefix("app")).build().unwrap_err().to_string(),
    )
}

/// The rules of the `ACL SETUSER` line in the manual.
fn manuals_acl() -> &'static str {
    let line = include_str!("../../docs/redis.md").lines().find(|line| line.starts_with("ACL SETUSER"));
    line.unwrap().split_once("~ratelimit:* ").unwrap().1
}

fn lone_cluster(settings: &str) -> Redis {
    let node = node(settings);
    node.run("CLUSTER ADDSLOTSRANGE 0 16383");
    wait_until("the cluster is up", || node.run("CLUSTER INFO").contains("cluster_state:ok"));
    node
}

fn url_as_user(redis: &Redis, password: &str) -> String {
    redis.url().replace("//", &format!("//app:{password}@"))
}

#[tokio::test]
async fn the_manuals_acl_is_enough_and_a_missing_permission_stops_the_start() {
    let (single, cluster) = (Redis::start(&[]), lone_cluster(""));
    let allow = |redis: &Redis, rules: &str| {
        redis.run(&format!("ACL SETUSER app reset on >secret ~app:* {} {rules}", manuals_acl()))
    };
    let url = url_as_user(&single, "secret") + "/2";
    for redis in [&single, &cluster] {
        assert_eq!(allow(redis, "on"), "OK");
    }
    assert_works(patient(&url).await.prefix("app")).await;
    assert_works(RedisStore::connect_cluster([url_as_user(&cluster, "secret")]).await.unwrap().prefix("app"))
        .await;
    assert!(!single.run("ACL LOG").contains("reason\nkey"), "it stays under its prefix");

    for command in [
        "select",
        "eval",
        "evalsha",
        "time",
        "mget",
        "set",
        "del",
        "zadd",
        "zcount",
        "zrem",
        "zremrangebyscore",
        "pttl",
        "pexpire",
    ] {
        allow(&single, &format!("-{command}"));
        let error = startup_error(RedisStore::connect(&url).await);
        assert!(error.contains("denies") && error.to_lowercase().contains(command), "{command}: {error}");
    }
    allow(&single, "resetkeys ~app:v1:*");
    assert!(startup_error(RedisStore::connect(&url).await).contains("key"));
    allow(&cluster, "-cluster|slots");
    assert!(
        startup_error(RedisStore::connect_cluster([url_as_user(&cluster, "secret")]).await)
            .contains("cluster|slots")
    );
    assert_eq!(
        RedisStore::connect_cluster([url_as_user(&cluster, "wrong")]).await.unwrap_err(),
        RedisError::Unauthorized
    );
}

#[tokio::test]
async fn one_endpoint_that_refuses_several_slots_and_has_no_cluster_command_works() {
    let endpoint = lone_cluster("");
    endpoint.run("ACL SETUSER app on >secret ~* +@all -cluster");
    assert_works(patient(&url_as_user(&endpoint, "secret")).await).await;
}

#[tokio::test]
async fn a_password_that_rotates_is_fetched_for_each_connection() {
    let (redis, token) = (Redis::start(&[]), Arc::new(Mutex::new(String::new())));
    let rotate = |new: &str| {
        redis.run(&format!("ACL SETUSER app reset on >{new} ~* +@all"));
        *token.lock().unwrap() = url_as_user(&redis, new);
        redis.run("CLIENT KILL USER app");
    };
    rotate("first");
    let latest = token.clone();
    let store =
        RedisStore::connect_with(move || std::future::ready(Client::open(latest.lock().unwrap().as_str())))
            .await;
    let replicas = [0; 2].map(|_| Replica::new(store.clone().unwrap().deadline(10 * SECOND), per_minute(2)));
    for client in ["203.0.113.1", "203.0.113.2"] {
        rotate(client);
        assert_shared(&replicas, client).await;
    }
    assert_eq!(replicas.map(|replica| replica.seen.states()), [[true]; 2]);

    let failing = RedisStore::connect_with(|| async { Err::<Client, _>("the vault is sealed") }).await;
    assert!(startup_error(failing).contains("the vault is sealed"));
}

/// A certificate for the name `localhost` alone, which serves as its own authority and for clients too.
struct Identity(TempDir);

impl Identity {
    fn new() -> Self {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let folder = tempfile::tempdir().unwrap();
        let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE -out certificate -keyout key";
        output(Command::new("openssl").args(request.split(' ')).current_dir(folder.path()));
        Self(folder)
    }

    fn settings(&self, port: u16) -> String {
        let folder = self.0.path().display();
        format!(
            "tls-port {port}\ntls-cert-file {folder}/certificate\ntls-ca-cert-file {folder}/certificate\ntls-key-file {folder}/key\n"
        )
    }

    fn certificates(&self, has_own: bool) -> TlsCertificates {
        let [certificate, key] =
            ["certificate", "key"].map(|name| fs::read(self.0.path().join(name)).unwrap());
        let client_tls =
            has_own.then(|| ClientTlsConfig { client_cert: certificate.clone(), client_key: key });
        TlsCertificates { client_tls, root_cert: Some(certificate) }
    }
}

#[tokio::test]
async fn a_client_certificate_is_sent_and_a_wrong_one_on_either_side_stops_the_start() {
    let (identity, port) = (Identity::new(), free_port());
    let _redis = Redis::start(&[&identity.settings(port)]);
    let connect = async |host: &str, certificates: TlsCertificates| {
        let url = format!("rediss://{host}:{port}");
        RedisStore::connect_with(move || {
            std::future::ready(Client::build_with_tls(url.as_str(), certificates.clone()))
        })
        .await
    };
    assert_works(connect("localhost", identity.certificates(true)).await.unwrap()).await;
    for (host, certificates) in [
        ("localhost", identity.certificates(false)),
        ("localhost", Identity::new().certificates(true)),
        ("127.0.0.1", identity.certificates(true)),
    ] {
        let error = startup_error(connect(host, certificates).await);
        assert!(error.contains("over a certificate"), "{error}");
    }
}

#[tokio::test]
async fn a_tls_cluster_that_announces_addresses_works_once_they_are_mapped_to_its_name() {
    let (identity, port) = (Identity::new(), free_port());
    let _node = lone_cluster(&(identity.settings(port) + "tls-cluster yes\ncluster-announce-ip 127.0.0.1"));
    let connect = async |names: HashMap<NodeAddress, NodeAddress>| {
        let certificates = identity.certificates(true);
        RedisStore::connect_with(move || {
            let cluster = ClusterClientBuilder::new([format!("rediss://localhost:{port}")]);
            std::future::ready(Ok::<_, RedisError>(
                cluster.certs(certificates.clone()).node_address_map(names.clone()),
            ))
        })
        .await
    };
    assert_eq!(connect(HashMap::new()).await.unwrap_err(), RedisError::UnreachableNodes);
    let names = [(NodeAddress::new("127.0.0.1", port), NodeAddress::new("localhost", port))];
    assert_works(connect(names.into()).await.unwrap()).await;
}
