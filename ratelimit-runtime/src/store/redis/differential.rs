//! Runs the script on a real server and the Rust arithmetic side by side, on a made-up clock.

use std::{
    process::{Child, Command, Stdio},
    time::Duration,
};

use fastrand::Rng;

use super::{
    connection::call,
    job::{Action, Job, JobEntry},
    wire::{self, LeaseTerms, SCRIPT},
};
use crate::{
    algorithm::{Meter, Micros, Receipt, Rule, Usage},
    store::remote::Operation,
};

const YEAR: Micros = 366 * 86_400 * 1_000_000;

/// Takes the time from a key, and keeps each expiry in another rather than applying it.
const MADE_UP_CLOCK: &str = "
local server = redis.call
local redis = { call = function(command, ...)
  if command == 'TIME' then return { 0, server('GET', 'now') } end
  if command ~= 'SET' then return server(command, ...) end
  local key, value, _, ttl = ...
  server('MSET', key, value, key .. ':ttl', ttl)
end }
";

struct Server(Child, tempfile::TempDir);

impl Server {
    fn start() -> (Self, redis::Connection) {
        let folder = tempfile::tempdir().unwrap();
        let program = std::env::var("REDIS_SERVER").unwrap_or("redis-server".into());
        let mut command = Command::new(program);
        command.args(["--port", "0", "--save", "", "--unixsocket", "socket"]).current_dir(folder.path());
        let server =
            Self(command.stdout(Stdio::null()).spawn().expect("this test needs `redis-server`"), folder);
        let client = redis::Client::open(format!("unix://{}/socket", server.1.path().display())).unwrap();
        let connection = (0..500).find_map(|_| {
            client.get_connection().map_err(|_| std::thread::sleep(Duration::from_millis(20))).ok()
        });
        (server, connection.expect("the server to start"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn random_rule(random: &mut Rng) -> Rule {
    let count = *random.choice(&[1, 3, 10, 7919, 999_999_937, 1_000_000_000]).unwrap();
    let window = *random.choice(&[1000, 999_983, 60_000_000, YEAR - 1, YEAR]).unwrap();
    match random.u8(..4) {
        0 => Rule::fixed_window(count, window),
        1 => Rule::sliding_window(count, window, *random.choice(&[1, 6, 7, 1000]).unwrap()),
        _ => Rule::token_bucket(random.u64(1..=(count * 3).min(1_000_000_000)), count, window),
    }
}

/// One key as Rust reckons it.
struct Model {
    key: String,
    rule: Rule,
    usage: Usage,
    grants: Vec<(Receipt, u64)>,
}

impl Model {
    fn entry(&mut self, random: &mut Rng, now: Micros) -> JobEntry {
        self.usage.expire(&self.rule, now);
        if random.u8(..12) == 0 {
            let rule = random_rule(random);
            self.usage.adapt(&self.rule, &rule, now);
            self.rule = rule;
        }
        let most = *random.choice(&[1, self.rule.capacity.div_ceil(8), self.rule.capacity + 1]).unwrap();
        JobEntry { key: self.key.clone(), rule: self.rule, permits: random.u64(1..=most), lease: 0 }
    }
}

/// Makes up an operation on the first key or both, applies it to them, and says whether it spent.
fn operate(models: &mut [Model], random: &mut Rng, now: Micros) -> (Job, bool) {
    let former = models[0].rule;
    let mut job = Job::unattended(Action::Asked(Operation::Read), models[0].entry(random, now));
    let Model { rule, usage, grants, .. } = &mut models[0];
    match random.u8(..20) {
        0 => {}
        1 => {
            job.action = Action::Asked(Operation::Reset);
            *usage = Usage::fresh(rule, now);
        }
        // Settling never changes the rule.
        2..8 if !grants.is_empty() && *rule == former && usage.used(rule, now) > 0 => {
            let (receipt, permits) = grants.swap_remove(random.usize(..grants.len()));
            let most = *random.choice(&[0, permits, Rule::MAX_COUNT]).unwrap();
            let used = random.u64(..=most);
            job.action = Action::Asked(Operation::Settle(receipt, used));
            job.entries[0].permits = permits;
            usage.settle(rule, now, receipt, permits, used);
        }
        _ => {
            job.action = Action::Asked(Operation::Spend);
            job.entries.extend(random.bool().then(|| models[1].entry(random, now)));
            let fits = models
                .iter()
                .zip(&job.entries)
                .all(|(model, entry)| model.usage.fits(&model.rule, now, entry.permits));
            for (Model { rule, usage, grants, .. }, entry) in
                models.iter_mut().zip(&job.entries).filter(|_| fits)
            {
                usage.spend(rule, now, entry.permits);
                grants.push((usage.receipt(rule, now), entry.permits));
            }
            return (job, fits);
        }
    }
    (job, false)
}

/// All that can be observed of a usage: what is in use, and to the microsecond when it comes back.
fn observe(usage: &Usage, rule: &Rule, now: Micros) -> (u64, [Option<Micros>; 3]) {
    (
        usage.used(rule, now),
        [1, rule.capacity.div_ceil(2), rule.capacity].map(|permits| usage.wait(rule, now, permits)),
    )
}

#[test]
fn the_script_and_the_rust_arithmetic_agree() {
    let (_server, mut redis) = Server::start();
    let script: String =
        redis::cmd("SCRIPT").arg("LOAD").arg(format!("{MADE_UP_CLOCK}{SCRIPT}")).query(&mut redis).unwrap();
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        let mut now: Micros = 1_800_000_000_000_000 + random.u64(..YEAR);
        let mut models = ["a", "b"].map(|key| {
            let rule = random_rule(&mut random);
            Model { key: format!("{seed}{key}"), rule, usage: Usage::fresh(&rule, now), grants: Vec::new() }
        });
        for step in 0..60 {
            let window = models[0].rule.recovery().unwrap().min(YEAR);
            let longest_pause = *random.choice(&[0, 2, window / 100, window / 5, window]).unwrap();
            now += random.u64(0..=longest_pause);
            let (mut jobs, mut expected) = (Vec::new(), Vec::new());
            for _ in 0..random.usize(1..4) {
                let (job, spent) = operate(&mut models, &mut random, now);
                let usages = models
                    .iter()
                    .take(job.entries.len())
                    .map(|model| observe(&model.usage, &model.rule, now));
                expected.push((spent, usages.collect::<Vec<_>>()));
                jobs.push(job);
            }
            redis::cmd("SET").arg("now").arg(now).exec(&mut redis).unwrap();
            let bytes: Vec<u8> = call("EVALSHA", &script, &jobs, LeaseTerms { holder: 0, lifetime: 0 })
                .query(&mut redis)
                .unwrap();
            let replies = jobs.iter().zip(wire::decode(&jobs, &bytes).unwrap()).map(|(job, reply)| {
                let usages = job
                    .entries
                    .iter()
                    .zip(&reply.reports)
                    .map(|(entry, report)| observe(&report.usage, &entry.rule, now));
                (reply.spent, usages.collect::<Vec<_>>())
            });
            assert_eq!(
                replies.collect::<Vec<_>>(),
                expected,
                "seed {seed}, step {step}: {:?}",
                models.each_ref().map(|model| model.rule)
            );

            if let Some((true, usages)) = expected.last() {
                let ttl: u64 = redis::cmd("GET").arg(format!("{seed}a:ttl")).query(&mut redis).unwrap();
                let idle_in = usages[0].1[2].unwrap();
                assert!(
                    (idle_in..=idle_in + 3000).contains(&(ttl * 1000)),
                    "seed {seed}, step {step}: {ttl} ms for {idle_in} µs"
                );
            }
        }
    }
}
