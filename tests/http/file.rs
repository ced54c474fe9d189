//! Usage in a file, through restarts and damage.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use axum::{Router, routing::get};
use ratelimit_runtime::{
    Builder, Clock, Config, FileError, FileStore, Key, Limit, Period, Policy, RateLimiter,
};
use tempfile::TempDir;

use crate::{
    builder,
    support::{Client, DAY, HOUR, limits, logs, ok, timed},
};

struct Disk(TempDir);

impl Disk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("usage.db")
    }

    /// A process that starts this long after the 10th of January 2027.
    fn start(&self, after: Duration) -> Builder {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_799_539_200) + after;
        builder!().clock(Clock::tokio_at(now)).store(FileStore::open(self.path()).unwrap())
    }
}

fn serve(builder: Builder) -> Router {
    Router::new().route("/", get(ok)).layer(builder.build().unwrap().layer())
}

/// Each allows nine requests.
fn every_kind() -> Vec<Policy> {
    let limits =
        timed(9, 9 * DAY).into_iter().chain([Limit::calendar(9, Period::Month).time_zone("Asia/Tokyo")]);
    let kinds = |limit: Limit| {
        [
            limit.per_ip(),
            limit.per(Key::header("key")),
            Policy::plan(move |_| limit.per(Key::value("user", 7))),
        ]
    };
    limits.flat_map(kinds).collect()
}

#[tokio::test(start_paused = true)]
async fn usage_outlasts_restarts_and_drains_meanwhile() {
    for policy in every_kind() {
        let disk = Disk::new();
        let passes = async |after, tries| {
            serve(disk.start(after).global(policy.clone())).get("/").header("key", "k").passes_of(tries).await
        };
        assert_eq!([passes(HOUR, 4).await, passes(5 * HOUR, 3).await], [4, 3], "{policy:?}");
        // The clock has been set back.
        assert_eq!([passes(Duration::ZERO, 9).await, passes(22 * DAY, 10).await], [2, 9], "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_with_other_limits_is_like_a_reload() {
    let disk = Disk::new();
    for (algorithm, numbers, passes) in [
        ("fixed_window", &["5/1d"][..], 5),
        ("sliding_window", &["50/1s", "7/1d"], 2),
        ("token_bucket", &["8/2d"], 1),
        ("fixed_window", &[], 20),
        ("token_bucket", &["9/2d"], 1),
    ] {
        let app = serve(disk.start(Duration::ZERO).config(limits(algorithm, numbers)));
        assert_eq!(app.get("/").passes_of(20).await, passes, "{algorithm} {numbers:?}");
    }
}

/// What `kill -9` would leave now, once that shows `expected` as used.
fn eventually_saved(path: &Path, policy: &Policy, expected: u64) {
    let copy = path.with_extension("copy");
    let used = || {
        fs::copy(path, &copy).unwrap();
        let limiter = RateLimiter::builder().check_only(module_path!()).store(FileStore::open(&copy).ok()?);
        let handle = limiter.policy("p", policy.clone()).build().unwrap().handle("p").unwrap();
        Some(futures_util::FutureExt::now_or_never(handle.usage("ada"))?.unwrap()[0].used)
    };
    let is_saved = (0..200).any(|_| {
        std::thread::sleep(Duration::from_millis(50));
        used() == Some(expected)
    });
    assert!(is_saved, "{:?} is not {expected}", used());
}

#[tokio::test]
async fn each_change_is_saved_while_the_process_runs() {
    let (disk, policy) = (Disk::new(), Limit::fixed_window(100, DAY).per(Key::manual()));
    let limiter =
        RateLimiter::builder().check_only(module_path!()).store(FileStore::open(disk.path()).unwrap());
    let limiter = limiter.policy("p", policy.clone()).build().unwrap();
    let handle = limiter.handle("p").unwrap();
    let reservation = handle.acquire_with_cost("ada", 40).await.unwrap();
    eventually_saved(&disk.path(), &policy, 40);
    reservation.settle(7);
    eventually_saved(&disk.path(), &policy, 7);
    limiter.reload(Config::from_toml("policies.p.window = '2d'").unwrap()).unwrap();
    drop(handle.acquire("ada").await.unwrap());
    eventually_saved(&disk.path(), &policy, 8);
    handle.reset("ada").await.unwrap();
    eventually_saved(&disk.path(), &policy, 0);
}

#[tokio::test(start_paused = true)]
async fn local_limits_are_not_kept_and_a_failed_build_loses_nothing() {
    let (disk, once) = (Disk::new(), Limit::fixed_window(1, DAY).per_ip());
    for (policy, passes) in
        [(once.clone().local(), 1), (once.clone().local(), 1), (once.clone(), 1), (once, 0)]
    {
        assert!(disk.start(HOUR).ipv6_prefix(1).build().is_err());
        assert_eq!(serve(disk.start(HOUR).global(policy)).get("/").passes_of(3).await, passes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_cannot_be_used_is_an_error_and_never_a_fresh_start() {
    let (disk, policy) = (Disk::new(), Limit::fixed_window(1, DAY).per_ip());
    let app = serve(disk.start(HOUR).global(policy.clone()));
    let clients: Vec<_> = (0..2000).map(|client| format!("10.0.{}.{}", client / 256, client % 256)).collect();
    for client in &clients {
        assert_eq!(app.get("/").from(client).status().await, 200);
    }
    assert!(matches!(FileStore::open(disk.path()), Err(FileError::InUse { .. })));
    drop(app);
    assert!(matches!(FileStore::open(disk.path().join("below")), Err(FileError::Io { .. })));

    let (sound, mut random) = (fs::read(disk.path()).unwrap(), fastrand::Rng::with_seed(7));
    let mut damaged = vec![
        b"hello".to_vec(),
        sound[..sound.len() / 2].to_vec(),
        sound[..100].to_vec(),
        vec![0; sound.len()],
    ];
    let in_use: Vec<_> =
        (0..sound.len()).filter(|place| sound[*place] != 0 && sound[*place] != 255).collect();
    for _ in 0..30 {
        damaged.push(sound.clone());
        damaged.last_mut().unwrap()[*random.choice(&in_use).unwrap()] ^= 1 << random.u8(..8);
    }
    let mut errors = 0;
    for (case, bytes) in damaged.into_iter().enumerate() {
        fs::write(disk.path(), bytes).unwrap();
        if let Err(error) = FileStore::open(disk.path()).map(drop) {
            errors += usize::from(matches!(error, FileError::Damaged { .. }));
            continue;
        }
        // The damage was to a part that is not in use.
        let app = serve(disk.start(HOUR).global(policy.clone()));
        for client in &clients {
            assert_eq!(app.get("/").from(client).status().await, 429, "case {case}");
        }
    }
    assert!(errors >= 20, "{errors}");

    let logs = logs::capture();
    fs::write(disk.path(), "").unwrap();
    drop(FileStore::open(disk.path()).unwrap());
    logs.only("is empty");
}

#[tokio::test(start_paused = true)]
async fn one_start_with_a_wrong_date_wipes_no_budget() {
    let (disk, policy) = (Disk::new(), Limit::calendar(1, Period::Month).per_ip());
    for (after, passes) in [(25 * DAY, 1), (DAY, 0), (26 * DAY, 0)] {
        assert_eq!(serve(disk.start(after).global(policy.clone())).get("/").passes_of(2).await, passes);
    }
}

#[tokio::test(start_paused = true)]
async fn bans_and_overrides_outlast_a_restart() {
    let (disk, policy) = (Disk::new(), || Limit::fixed_window(1, HOUR).per(Key::header("key")).ban([DAY]));
    {
        let limiter = disk.start(Duration::ZERO).global(policy()).build().unwrap();
        let handle = limiter.handle("global").unwrap();
        handle.set_override("partner", ratelimit_runtime::Override::limit(3)).await.unwrap();
        assert!(handle.acquire("thief").await.is_ok() && handle.acquire("thief").await.is_err());
    }
    assert!(!fs::read(disk.path()).unwrap().windows(5).any(|bytes| bytes == b"thief"));
    let app = serve(disk.start(2 * HOUR).global(policy()));
    assert_eq!(app.get("/").header("key", "thief").await.retry_after(), Some(22 * 3600));
    assert_eq!(app.get("/").header("key", "partner").passes_of(5).await, 3);
}
