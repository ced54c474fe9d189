//! Redis servers on loopback, and a relay that puts one a round trip away.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::mpsc::channel,
    thread,
    time::{Duration, Instant},
};

pub struct Server {
    process: Child,
    pub port: u16,
    _folder: tempfile::TempDir,
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn wait_until(mut is_so: impl FnMut() -> bool) {
    assert!((0..1000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        is_so()
    }));
}

pub fn url(port: u16) -> String {
    format!("redis://127.0.0.1:{port}")
}

impl Server {
    pub fn start(settings: &[&str]) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let mut command = Command::new(std::env::var("REDIS_SERVER").as_deref().unwrap_or("redis-server"));
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]).args(settings);
        let process = command.current_dir(folder.path()).stdout(Stdio::null()).spawn().unwrap();
        wait_until(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { process, port, _folder: folder }
    }

    pub fn cluster() -> [Self; 3] {
        let nodes = [(); 3]
            .map(|()| Self::start(&["--cluster-enabled", "yes", "--cluster-port", &free_port().to_string()]));
        let mut create = Command::new("redis-cli");
        create
            .args(["--cluster", "create"])
            .args(nodes.iter().map(|node| format!("127.0.0.1:{}", node.port)));
        assert!(create.arg("--cluster-yes").output().unwrap().status.success());
        wait_until(|| nodes.iter().all(|node| node.run(&["CLUSTER", "INFO"]).contains("cluster_state:ok")));
        nodes
    }

    pub fn run(&self, command: &[&str]) -> String {
        let output = Command::new("redis-cli").args(["-p", &self.port.to_string()]).args(command).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    /// The processor time that it has used.
    pub fn busy(&self) -> Duration {
        let seconds = |line: &str| {
            line.strip_prefix("used_cpu_sys:").or(line.strip_prefix("used_cpu_user:"))?.parse::<f64>().ok()
        };
        Duration::from_secs_f64(self.run(&["INFO", "cpu"]).lines().filter_map(seconds).sum())
    }

    /// A port on which its replies come a millisecond late.
    pub fn far_away(&self) -> u16 {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.port);
        let relay = listener.local_addr().unwrap().port();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { return };
                forward(client.try_clone().unwrap(), server.try_clone().unwrap(), Duration::ZERO);
                forward(server, client, Duration::from_micros(900));
            }
        });
        relay
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// With threads, since tokio's timers count in whole milliseconds.
fn forward(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    to.set_nodelay(true).unwrap();
    let (pieces, held) = channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = pieces.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, piece) in held {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.write_all(&piece);
        }
        to.shutdown(Shutdown::Both)
    });
}
