//! Passwords, databases, Cluster and Sentinel.

use std::process::Command;

use ratelimit_runtime::{Key, Limit, RedisError, RedisStore};

use crate::{
    process::{eventually, free_port, output, wait_until},
    redis::{Redis, Replica, assert_shared, patient},
    support::{Client, MINUTE, SECOND, per_minute},
};

const PASSWORD: &str = "hunter2";

#[tokio::test]
async fn a_mistake_in_the_url_stops_the_start_and_never_shows_the_password() {
    let redis = Redis::start(&["requirepass p@ss"]);
    let at = format!("127.0.0.1:{}", redis.port);
    let cases = [
        (format!("redis://:{PASSWORD}@{at}"), RedisError::Unauthorized),
        (format!("redis://nobody:{PASSWORD}@{at}"), RedisError::Unauthorized),
        (format!("redis://{at}"), RedisError::Unauthorized),
        (format!("redis://{at}/1"), RedisError::Unauthorized),
        (format!("redis://:p%40ss@{at}/99"), RedisError::Refused("DB index is out of range".into())),
        (format!("http://:{PASSWORD}@{at}"), RedisError::BadUrl),
        (format!("redis://:{PASSWORD}@{at}/{PASSWORD}"), RedisError::BadUrl),
        (format!("rediss://:{PASSWORD}@{at}"), RedisError::NoCryptoProvider),
        (PASSWORD.into(), RedisError::BadUrl),
    ];
    for (url, expected) in cases {
        let error = RedisStore::connect(&url).await.unwrap_err();
        assert_eq!(error, expected, "{url}");
        assert!(!format!("{error} {error:?}").contains(PASSWORD));
    }

    let store = patient(&format!("redis://:p%40ss@{at}/3")).await;
    assert!(!format!("{store:?}").contains("ss@"));
    assert_shared(&[0; 2].map(|_| Replica::new(store.clone(), per_minute(2))), "203.0.113.1").await;
    assert!(redis.run("--no-auth-warning -a p@ss -n 3 KEYS *").contains(":global:"));
}

pub fn node(settings: &str) -> Redis {
    Redis::start(&["cluster-enabled yes", &format!("cluster-port {}", free_port()), settings])
}

fn cluster(settings: &str) -> [Redis; 3] {
    let nodes = [0; 3].map(|_| node(settings));
    let addresses = nodes.each_ref().map(|node| format!("127.0.0.1:{}", node.port));
    output(Command::new("redis-cli").args(["--cluster", "create"]).args(addresses).arg("--cluster-yes"));
    wait_until("the cluster is up", || {
        nodes.iter().all(|node| node.run("CLUSTER INFO").contains("cluster_state:ok"))
    });
    nodes
}

async fn cluster_store(node: &Redis) -> RedisStore {
    RedisStore::connect_cluster([node.url()]).await.unwrap().deadline(10 * SECOND)
}

#[tokio::test]
async fn a_cluster_is_exact_across_slots() {
    let nodes = cluster("");
    assert_eq!(RedisStore::connect(nodes[0].url()).await.unwrap_err(), RedisError::IsCluster);
    let single = Redis::start(&[]);
    assert!(
        RedisStore::connect_cluster([single.url()])
            .await
            .unwrap_err()
            .to_string()
            .contains("cluster support disabled")
    );

    let per_key = |limit: Limit| limit.per(Key::header("key"));
    let policy = || {
        let own = per_key(Limit::sliding_window(2, MINUTE)).and(per_key(Limit::concurrency(9)));
        own.and(Limit::fixed_window(201, MINUTE).for_everyone()).and(per_minute(1000))
    };
    let replicas = [
        Replica::new(cluster_store(&nodes[0]).await, policy()),
        Replica::new(cluster_store(&nodes[1]).await, policy()),
    ];
    let keys = (0..98).map(|key| key.to_string()).chain(["{braces}".into(), "}".into()]);
    let clients = keys.map(async |key| {
        let first = replicas[0].app.get("/").header("key", &key).passes_of(1).await;
        first + replicas[1].app.get("/").header("key", &key).passes_of(3).await
    });
    assert_eq!(futures_util::future::join_all(clients).await, [2; 100]);
    assert!(nodes.iter().all(|node| node.keys().len() > 10));

    // The limit for everyone has one left. What it then refuses goes back to the key's own limit.
    assert_eq!(replicas[0].app.get("/").header("key", "last").passes_of(5).await, 1);
    nodes[0].run("-c DEL ratelimit:v2:global:t:{fffffffe000000000000000000000000}");
    tokio::time::sleep(SECOND / 5).await;
    assert_eq!(replicas[1].app.get("/").header("key", "last").passes_of(5).await, 1);
    assert_eq!(replicas.map(|replica| replica.seen.store_failures()), [0, 0]);
}

#[tokio::test]
async fn a_cluster_stays_exact_while_a_slot_moves_and_shares_again_after_losing_a_node() {
    let mut nodes = cluster("");
    let replica = Replica::new(cluster_store(&nodes[0]).await, per_minute(3));
    assert_eq!(replica.app.get("/").status().await, 200);
    let from = nodes.iter().find(|node| !node.keys().is_empty()).unwrap();
    let to = nodes.iter().find(|node| node.port != from.port).unwrap();
    let key = from.keys().remove(0);
    let (slot, from_id, to_id) =
        (from.run(&format!("CLUSTER KEYSLOT {key}")), from.run("CLUSTER MYID"), to.run("CLUSTER MYID"));
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
    assert_eq!(from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 1000", to.port)), "OK");
    assert_eq!(replica.app.get("/").status().await, 200);
    for node in [to, from] {
        node.run(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"));
    }
    assert_eq!(replica.app.get("/").times(2).await, [200, 429]);
    assert_eq!((replica.seen.store_failures(), replica.seen.states()), (0, vec![true]));

    nodes[2].process.kill();
    for client in 0..30 {
        assert_eq!(replica.app.get("/").from(&format!("192.0.2.{client}")).status().await, 200);
    }
    tokio::time::sleep(SECOND).await;
    nodes[2].restart();
    replica.until_available(true).await;
    assert_eq!(replica.seen.states(), [true, false, true]);
}

#[tokio::test]
async fn a_redirect_is_followed_to_a_node_with_no_slots_and_with_no_host() {
    for settings in ["", "cluster-preferred-endpoint-type unknown-endpoint"] {
        let (from, to) = (node(settings), node(settings));
        from.run("CLUSTER ADDSLOTSRANGE 0 16383");
        let bus = to.run("CONFIG GET cluster-port").replace("cluster-port\n", "");
        from.run(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", to.port));
        wait_until("they have met", || {
            [&from, &to].iter().all(|node| node.run("CLUSTER INFO").contains("cluster_state:ok"))
        });
        let replicas = [0; 2].map(async |_| Replica::new(cluster_store(&from).await, per_minute(2)));
        let replicas: [_; 2] = futures_util::future::join_all(replicas).await.try_into().ok().unwrap();

        let slot = from.run("CLUSTER KEYSLOT {ffffffffcb0071010000000000000000}");
        to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", from.run("CLUSTER MYID")));
        from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", to.run("CLUSTER MYID")));
        assert_shared(&replicas, "203.0.113.1").await;
        assert_eq!((from.keys().len(), to.keys().len()), (0, 1));
        assert_eq!(replicas.map(|replica| replica.seen.store_failures()), [0, 0]);
    }
}

#[tokio::test]
async fn usage_of_the_first_release_counts_for_a_client_that_is_first_met_while_its_slot_moves() {
    let nodes = cluster("");
    let replica = Replica::new(cluster_store(&nodes[0]).await, per_minute(9));
    let key = "ratelimit:v1:global:t0:{ffffffffcb0071010000000000000000}";
    let five_used =
        "local t=redis.call('TIME')[1]*1e6;redis.call('SET',KEYS[1],struct.pack('<BHdddd',0,2,6e7,1,t,5))";
    nodes[0].run(&format!("-c EVAL {} 1 {key}", five_used.replace(' ', "\t")));
    let from = nodes.iter().find(|node| !node.keys().is_empty()).unwrap();
    let to = nodes.iter().find(|node| node.port != from.port).unwrap();
    let (slot, to_id) = (from.run(&format!("CLUSTER KEYSLOT {key}")), to.run("CLUSTER MYID"));
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", from.run("CLUSTER MYID")));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
    assert_eq!(replica.app.get("/").status().await, 200);
    assert_eq!(from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 1000", to.port)), "OK");
    for node in [to, from] {
        node.run(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"));
    }
    assert_eq!(replica.app.get("/").passes_of(9).await, 3);
}

#[tokio::test]
async fn sharing_follows_a_sentinel_failover() {
    let secured = [
        format!("requirepass {PASSWORD}"),
        format!("masterauth {PASSWORD}"),
        "repl-diskless-sync-delay 0".into(),
    ];
    let secured = secured.each_ref().map(String::as_str);
    let mut primary = Redis::start(&secured);
    let standby = Redis::start(&[&secured[..], &[&format!("replicaof 127.0.0.1 {}", primary.port)]].concat());
    let standby_says = |command: &str| standby.run(&format!("--no-auth-warning -a {PASSWORD} {command}"));
    wait_until("the standby is in step", || {
        standby_says("INFO replication").contains("master_link_status:up")
    });
    let watch = format!(
        "sentinel monitor Main 127.0.0.1 {} 2\nsentinel auth-pass Main {PASSWORD}\n\
         sentinel down-after-milliseconds Main 500\nsentinel failover-timeout Main 2000",
        primary.port
    );
    let sentinels = [0; 3].map(|_| Redis::start(&["--sentinel", &watch]));
    let knows_all = |sentinel: &Redis| sentinel.run("INFO sentinel").contains("slaves=1,sentinels=3");
    wait_until("the sentinels have met", || sentinels.iter().all(knows_all));

    let connect =
        async |primary: &str| RedisStore::connect_sentinel(sentinels.iter().map(Redis::url), primary).await;
    assert_eq!(connect("redis://other").await.unwrap_err(), RedisError::UnknownService);
    assert_eq!(connect("redis://:wrong@Main").await.unwrap_err(), RedisError::Unauthorized);
    let store = connect(&format!("redis://:{PASSWORD}@Main/2")).await.unwrap().deadline(10 * SECOND);
    let replicas = [0; 2].map(|_| Replica::new(store.clone(), per_minute(2)));
    assert_shared(&replicas, "203.0.113.1").await;
    eventually("the usage is replicated", async || standby_says("-n 2 KEYS *").contains(":global:")).await;

    // Nothing fails here, so the old primary goes on taking writes for a while.
    assert_eq!(sentinels[0].run("SENTINEL FAILOVER Main"), "OK");
    let standby_port = standby.port.to_string();
    let has_switched =
        |sentinel: &Redis| sentinel.run("SENTINEL GET-MASTER-ADDR-BY-NAME Main").ends_with(&standby_port);
    wait_until("the sentinels have switched", || sentinels.iter().all(has_switched));
    tokio::time::sleep(SECOND / 2).await;
    assert_eq!(replicas[0].app.get("/").status().await, 429);
    assert_shared(&replicas, "203.0.113.2").await;
    assert!(standby_says("-n 2 KEYS *").contains("cb007102"));

    // Nor does it matter that the sentinels are gone, while the primary is not.
    primary.process.kill();
    drop(sentinels);
    tokio::time::sleep(SECOND / 2).await;
    assert_shared(&replicas, "203.0.113.3").await;
    assert_eq!(replicas.map(|replica| replica.seen.states()), [[true]; 2]);
}
