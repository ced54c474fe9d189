//! The production example, as the processes that a team would run.

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    process::{Command, Stdio},
    sync::LazyLock,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpSocket,
};

use crate::{
    process::{Process, eventually, free_port, output},
    redis::Redis,
    support::passes,
};

const LIMITS: &str = include_str!("../../examples/production/limits.toml");

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let build =
        ["build", "--workspace", "--all-features", "--example", "production", "--message-format", "json"];
    let messages = output(Command::new(env!("CARGO")).args(build));
    let mut messages = messages.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    messages.find_map(|message| message["executable"].as_str().map(PathBuf::from)).unwrap()
});

struct Service {
    process: Process,
    port: u16,
    folder: TempDir,
}

impl Service {
    fn start(limits: &str, environment: &[(&str, &str)]) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        fs::write(folder.path().join("limits.toml"), limits).unwrap();
        let mut command = Command::new(&*PROGRAM);
        command
            .current_dir(folder.path())
            .env("LIMITS", "limits.toml")
            .env("ADDRESS", format!("127.0.0.1:{port}"));
        command.env_remove("REDIS_URL").envs(environment.iter().copied());
        command.stdout(Stdio::null()).stderr(fs::File::create(folder.path().join("log")).unwrap());
        Self { process: Process::serving(&mut command, port), port, folder }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

/// Sends a request from 127.0.0.`client`, and returns the status and the whole response.
async fn send(client: u8, port: u16, request: &str, header: &str) -> (u16, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(SocketAddr::from(([127, 0, 0, client], 0))).unwrap();
    let mut socket = socket.connect(SocketAddr::from(([127, 0, 0, 1], port))).await.unwrap();
    let request = format!("{request} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{header}\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    (response[9..12].parse().unwrap(), response)
}

async fn status(port: u16, request: &str) -> u16 {
    send(2, port, request, "x-api-key: basic-key").await.0
}

#[tokio::test]
async fn behind_nginx_a_forged_header_gains_nothing_and_both_limiters_work() {
    let service = Service::start(LIMITS, &[]);
    assert_eq!(status(service.port, "GET /health").await, 200);
    let (folder, port, upstream) = (service.folder.path(), free_port(), service.port);
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
         http {{
           access_log off; {temporary}
           limit_req_zone $binary_remote_addr zone=clients:1m rate=1r/m;
           server {{
             listen 127.0.0.1:{port};
             limit_req zone=clients burst=7 nodelay;
             location / {{
               proxy_pass http://127.0.0.1:{upstream};
               proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
             }}
           }}
         }}"
    );
    fs::write(folder.join("nginx.conf"), config).unwrap();
    let _nginx = Process::serving(
        Command::new("nginx").arg("-p").arg(folder).args(["-e", "nginx.log", "-c", "nginx.conf"]),
        port,
    );

    let mut statuses = Vec::new();
    for forged in 0..9 {
        let (status, response) =
            send(2, port, "POST /login", &format!("x-forwarded-for: 192.0.2.{forged}")).await;
        assert_eq!(response.contains("welcome, 127.0.0.2"), status == 200, "{response}");
        assert_eq!(response.contains("retry-after: "), status == 429, "{response}");
        statuses.push(status);
    }
    assert_eq!(statuses, [200, 200, 200, 200, 200, 429, 429, 429, 503], "ours, and then nginx's own");
    assert_eq!(send(3, port, "POST /login", "x-forwarded-for: 127.0.0.2").await.0, 200);
    let (_, metrics) = send(3, port, "GET /metrics", "accept: */*").await;
    assert!(metrics.contains(r#"ratelimit_requests_total{policy="login",result="refused"} 3"#), "{metrics}");
}

#[tokio::test]
async fn curl_succeeds_on_its_first_retry() {
    let service = Service::start(&LIMITS.replace("limit = 5", "limit = 1").replace("15m", "2500ms"), &[]);
    let url = format!("http://127.0.0.1:{}/login", service.port);
    let log_in = || {
        output(Command::new("curl").args([
            "--noproxy",
            "*",
            "-sS",
            "--fail",
            "--retry",
            "1",
            "-X",
            "POST",
            &url,
        ]))
    };
    assert_eq!([log_in(), log_in()], ["welcome, 127.0.0.1\n"; 2]);
    assert_eq!(service.log().matches("request refused").count(), 1);
}

#[tokio::test]
async fn sighup_reloads_a_sound_config_and_keeps_the_old_one_otherwise() {
    let service = Service::start(&LIMITS.replace("limit = 5", "limit = 1"), &[]);
    assert_eq!(status(service.port, "POST /login").await, 200);
    for (limit, logged, expected) in [
        ("limit = 'two'", "limits left as they were", [429, 429]),
        ("limit = 2", "limits reloaded", [200, 429]),
    ] {
        fs::write(service.folder.path().join("limits.toml"), LIMITS.replace("limit = 5", limit)).unwrap();
        service.process.signal("HUP");
        eventually(logged, async || service.log().contains(logged)).await;
        assert_eq!(
            [status(service.port, "POST /login").await, status(service.port, "POST /login").await],
            expected
        );
    }
}

#[test]
fn the_alerts_fire_when_they_should() {
    let report = output(Command::new("promtool").args(["test", "rules", "tests/external/alerts_test.yml"]));
    assert!(report.contains("SUCCESS"), "{report}");
}

#[tokio::test]
async fn three_replicas_admit_the_limit_once_and_serve_on_when_redis_dies() {
    let mut redis = Redis::start(&[]);
    let services = [0; 3].map(|_| Service::start(LIMITS, &[("REDIS_URL", &redis.url())]));
    let ports = services.each_ref().map(|service| service.port);
    let burst = ports.iter().cycle().take(1000).map(|port| status(*port, "GET /products"));
    let statuses = join_all(burst).await;
    assert_eq!(passes(&statuses), 100, "{}", services.each_ref().map(Service::log).concat());
    assert!(statuses.iter().all(|status| [200, 429].contains(status)));

    let load = (2..32).map(async |client| {
        for port in ports.iter().cycle().take(60) {
            let start = Instant::now();
            let (status, response) = send(client, *port, "GET /products", "x-api-key: pro-key").await;
            assert!(
                status < 500 && start.elapsed() < Duration::from_secs(1),
                "{:?}: {response}",
                start.elapsed()
            );
        }
    });
    let calls = redis.script_calls();
    let kill = async {
        eventually("the load is on", async || redis.script_calls() > calls + 10).await;
        redis.process.kill();
    };
    tokio::join!(join_all(load), kill);
    for service in &services {
        assert_eq!(service.log().matches("Redis is unavailable").count(), 1);
        let (_, metrics) = send(2, service.port, "GET /metrics", "accept: */*").await;
        assert!(
            metrics.contains("ratelimit_store_available 0")
                && metrics.contains("ratelimit_store_failures_total"),
            "{metrics}"
        );
    }
}

#[tokio::test]
async fn replicas_share_over_tls_with_a_server_that_they_trust() {
    let folder = tempfile::tempdir().unwrap();
    let [certificate, key] =
        ["certificate.pem", "key.pem"].map(|name| folder.path().join(name).display().to_string());
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    output(Command::new("openssl").args(request.split(' ')).args(["-out", &certificate, "-keyout", &key]));
    let port = free_port();
    let redis = Redis::start(&[&format!(
        "tls-port {port}\ntls-cert-file {certificate}\ntls-key-file {key}\ntls-auth-clients no"
    )]);
    let (url, limits) = (format!("rediss://127.0.0.1:{port}"), LIMITS.replace("limit = 5", "limit = 1"));

    let trusting =
        [0; 2].map(|_| Service::start(&limits, &[("REDIS_URL", &url), ("SSL_CERT_FILE", &certificate)]));
    assert_eq!(
        [status(trusting[0].port, "POST /login").await, status(trusting[1].port, "POST /login").await],
        [200, 429]
    );
    assert_eq!(redis.keys().len(), 1);
}
