//! Collects what each test's thread logs.

use std::{cell::RefCell, io, sync::Once};

use tracing_subscriber::fmt::format::FmtSpan;

thread_local! {
    static LOGGED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct ThisThread;

impl io::Write for ThisThread {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOGGED.with_borrow_mut(|logged| logged.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Logs(());

/// One subscriber serves every test: `tracing` caches interest per call site, across threads.
pub fn capture() -> Logs {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let format = tracing_subscriber::fmt().with_ansi(false).with_span_events(FmtSpan::NEW);
        format.with_writer(|| ThisThread).init();
    });
    LOGGED.take();
    Logs(())
}

impl Logs {
    #[expect(clippy::unused_self, reason = "it proves that logs are being captured")]
    pub fn containing(&self, text: &str) -> Vec<String> {
        let logged = LOGGED.with_borrow(|logged| String::from_utf8_lossy(logged).into_owned());
        logged.lines().filter(|line| line.contains(text)).map(String::from).collect()
    }

    #[track_caller]
    pub fn only(&self, text: &str) -> String {
        let mut lines = self.containing(text);
        assert_eq!(lines.len(), 1, "lines with {text:?}, among {:#?}", self.containing(""));
        lines.remove(0)
    }
}
