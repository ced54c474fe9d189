//! Collects what each test's thread logs.

use std::{
    io,
    sync::{Arc, Mutex, Once},
};

use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::FmtSpan;

thread_local! {
    static LOGGED: Buffer = Buffer::default();
}

#[derive(Clone, Default)]
struct Buffer(Arc<Mutex<Vec<u8>>>);

impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Logs(Buffer, Option<DefaultGuard>);

/// One subscriber serves every test: `tracing` caches interest per call site, across threads.
pub fn capture() -> Logs {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let format = tracing_subscriber::fmt().with_ansi(false).with_span_events(FmtSpan::NEW);
        format.with_writer(|| LOGGED.with(Buffer::clone)).init();
    });
    let buffer = LOGGED.with(Buffer::clone);
    buffer.0.lock().unwrap().clear();
    Logs(buffer, None)
}

/// Also what is logged on another thread by a store that is started from now on.
pub fn capture_with_background() -> Logs {
    let buffer = capture().0;
    let written = buffer.clone();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(move || written.clone()).finish();
    Logs(buffer, Some(tracing::subscriber::set_default(subscriber)))
}

impl Logs {
    pub fn containing(&self, text: &str) -> Vec<String> {
        let logged = String::from_utf8_lossy(&self.0.0.lock().unwrap()).into_owned();
        logged.lines().filter(|line| line.contains(text)).map(String::from).collect()
    }

    #[track_caller]
    pub fn only(&self, text: &str) -> String {
        let mut lines = self.containing(text);
        assert_eq!(lines.len(), 1, "lines with {text:?}, among {:#?}", self.containing(""));
        lines.remove(0)
    }
}
