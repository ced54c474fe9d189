//! A process with a file store that is killed, or runs out of room. It is this test program again.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use ratelimit_runtime::{FileError, FileStore, Key, Limit, PolicyHandle, RateLimiter};

use crate::support::DAY;

const FILE: &str = "RATELIMIT_TEST_FILE";

fn open(path: &Path) -> Result<PolicyHandle, FileError> {
    let builder = RateLimiter::builder().check_only(module_path!()).store(FileStore::open(path)?);
    Ok(builder
        .policy("p", Limit::fixed_window(1 << 30, DAY).per(Key::manual()))
        .build()
        .unwrap()
        .handle("p")
        .unwrap())
}

fn used(path: &Path) -> u64 {
    open(path).unwrap().usage("ada").now_or_never().unwrap().unwrap()[0].used
}

/// In the child, spends for a minute at most, and prints each count. `others` more keys spend each time.
fn spend_if_child(others: u64) {
    let Some(path) = env::var_os(FILE) else { return };
    let handle = open(Path::new(&path)).unwrap();
    for count in 1..6000 {
        for key in (0..others).map(|other| format!("{count}-{other}")).chain(["ada".into()]) {
            drop(handle.acquire(&key).now_or_never().unwrap().unwrap());
        }
        eprintln!("{count}");
        sleep(Duration::from_millis(10));
    }
    std::process::exit(1);
}

struct Spender(Child);

impl Spender {
    /// Runs `test` in a shell, after `setup`.
    fn start(test: &str, path: &Path, setup: &str) -> (Self, impl Iterator<Item = String> + use<>) {
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("{setup} exec \"$0\" --nocapture --exact crashes::{test}"));
        shell.arg(env::current_exe().unwrap()).env(FILE, path).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = shell.spawn().unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        (Self(child), lines)
    }
}

impl Drop for Spender {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_killed_process_keeps_what_it_saved_and_a_second_one_is_refused() {
    spend_if_child(0);
    let folder = tempfile::tempdir().unwrap();
    let (path, mut before) = (folder.path().join("usage.db"), 0);
    for _ in 0..2 {
        let (child, mut lines) =
            Spender::start("a_killed_process_keeps_what_it_saved_and_a_second_one_is_refused", &path, "");
        let early: u64 = lines.nth(20).unwrap().parse().unwrap();
        assert!(matches!(open(&path), Err(FileError::InUse { .. })));
        // Far longer than it needs, since the test machine is busy.
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(3) {
            lines.next().unwrap();
        }
        let late = lines.next().unwrap();
        drop(child);
        let last: u64 = lines.last().unwrap_or(late).parse().unwrap();
        let after = used(&path);
        assert!(
            (before + early..=before + last + 1).contains(&after),
            "{after}, from {before} and {last} more"
        );
        before = after;
    }
}

#[test]
fn a_full_disk_is_an_error_that_stops_no_limit_and_harms_no_earlier_usage() {
    spend_if_child(1000);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("usage.db");
    drop(open(&path).unwrap().acquire_with_cost("ada", 1_000_000).now_or_never());
    let start = |blocks: u64| {
        let test = "a_full_disk_is_an_error_that_stops_no_limit_and_harms_no_earlier_usage";
        Spender::start(test, &path, &format!("trap '' XFSZ; ulimit -f {blocks};"))
    };
    let (child, mut lines) = start(fs::metadata(&path).unwrap().len() / 512);
    let error = lines.find(|line| line.contains("usage.db")).unwrap();
    assert!(
        error.contains("cannot be read or written") && error.contains("Limits go on in memory"),
        "{error}"
    );
    assert!(lines.nth(5).unwrap().parse::<u64>().is_ok());
    drop(child);
    assert!(used(&path) >= 1_000_000);

    fs::remove_file(&path).unwrap();
    let (_child, mut lines) = start(1);
    assert!(lines.any(|line| line.contains("cannot be read or written")));
}
