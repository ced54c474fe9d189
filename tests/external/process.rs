//! Programs that a test starts, and that end with it.

use std::{
    ffi::OsStr,
    net::{TcpListener, TcpStream},
    process::{Child, Command},
    sync::atomic::{AtomicU16, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

const PATIENCE: Duration = Duration::from_secs(30);

pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| missing(command.get_program(), &error)))
    }

    pub fn serving(command: &mut Command, port: u16) -> Self {
        let mut process = Self::spawn(command);
        wait_until(&format!("{command:?} listens"), || {
            assert!(process.0.try_wait().unwrap().is_none(), "{command:?} has ended");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        process
    }

    pub fn signal(&self, name: &str) {
        output(Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.0.id())));
    }

    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn missing(program: &OsStr, error: &std::io::Error) -> ! {
    panic!("this test needs `{}`, which `.ci/run` installs: {error}", program.display())
}

/// Runs a command that must succeed, and returns what it printed.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| missing(command.get_program(), &error));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}\n{stderr}");
    stdout.into()
}

/// A port below those that the system hands out, so that it stays free while a server restarts.
pub fn free_port() -> u16 {
    static ISSUED: AtomicU16 = AtomicU16::new(0);
    let first = 12_000 + u16::try_from(std::process::id() % 32).unwrap() * 500;
    let mut ports = std::iter::repeat_with(|| first + ISSUED.fetch_add(1, Relaxed));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// [`wait_until`], while the runtime goes on.
pub async fn eventually(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !is_so().await {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
