//! Runs the script on a real server and the Rust arithmetic side by side, on a made-up clock.

use std::{
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;

use super::{
    keys::KeyNames,
    wire::{self, Envelope, Request, SCRIPT},
};
use crate::{
    algorithm::{Algorithm, Meter, Micros, Receipt, Rule, Usage, Variant},
    store::remote::{Action, Entry, Exchange, Item, Job, Lineup, Link, Reading, Record, Shared, Tally, View},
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
    let count = *random.choice(&[1, 3, 10, 7919, 999_999_937, 999_999_999_989, Rule::MAX_COUNT]).unwrap();
    let window = *random.choice(&[1000, 999_983, 60_000_000, YEAR - 1, YEAR]).unwrap();
    match random.u8(..5) {
        #[cfg(feature = "calendar")]
        4 => {
            use crate::algorithm::{Calendar, Period, zone::Zone};
            let period = *random.choice(&[Period::Hour, Period::Day, Period::Month]).unwrap();
            let zone =
                Zone::named(random.choice(["UTC", "Asia/Kolkata", "America/New_York"]).unwrap()).unwrap();
            Calendar::new(period, zone, None).rule(count)
        }
        0 if count == 1 => Rule::closed(),
        0 => Rule::fixed_window(count, window),
        1 => Rule::sliding_window(count, window, *random.choice(&[1, 6, 7, 1000]).unwrap()),
        _ => Rule::token_bucket(random.u64(1..=(count * 3).min(Rule::MAX_COUNT)), count, window),
    }
}

fn random_lineup(random: &mut Rng) -> Arc<Lineup> {
    let mut rules = Vec::<Rule>::new();
    for _ in 0..random.usize(1..4) {
        let variant = Variant::new(
            random.choice([None, None, Some("a")]).unwrap(),
            random.u8(..8) == 0,
            random.u8(..8) == 0,
            false,
        );
        let rule = Rule { variant, ..random_rule(random) };
        if rules.iter().all(|other| other.counter() != rule.counter()) {
            rules.push(rule);
        }
    }
    Arc::new(Lineup { name: "t".into(), ranks: (0..).take(rules.len()).collect(), rules: rules.into() })
}

/// One key as Rust reckons it.
struct Model {
    view: Arc<View>,
    /// The first is the one in use.
    lineups: [Arc<Lineup>; 2],
    record: Record,
    grants: Vec<(Item, Receipt)>,
}

impl Model {
    fn entry(&mut self, random: &mut Rng) -> Entry {
        match random.u8(..20) {
            0 => self.lineups = [random_lineup(random), self.lineups[0].clone()],
            1 => self.lineups.reverse(),
            _ => {}
        }
        let limit =
            Shared { index: random.usize(..self.lineups[0].rules.len()), lineup: self.lineups[0].clone() };
        let capacity = limit.rule().capacity;
        let most = *random.choice(&[1, capacity / 8 + 1, capacity + 1]).unwrap();
        Entry { view: self.view.clone(), item: Item { limit, permits: random.u64(1..=most), lease: None } }
    }

    fn usage(&mut self, Item { limit, .. }: &Item, now: Micros) -> &mut Usage {
        self.record.usage(&limit.lineup.rules, limit.index, now)
    }
}

/// Makes up a job on the first key or both, applies it to them, and says whether it spent.
fn operate(models: &mut [Model], random: &mut Rng, now: Micros) -> (Job, bool) {
    let mut job = Job::unattended(Action::Read, models[0].entry(random));
    job.caller = Some(tokio::sync::oneshot::channel().0);
    let (model, item) = (&mut models[0], &mut job.entries[0].item);
    job.action = match random.u8(..24) {
        0 => {
            model.usage(item, now);
            Action::Read
        }
        1 => Action::Reset,
        2..6 => Action::Charge(now + 1 - random.u64(..=item.limit.rule().window * 5 / 4)),
        6..12 if !model.grants.is_empty() => {
            let receipt;
            (*item, receipt) = model.grants.swap_remove(random.usize(..model.grants.len()));
            // The script cannot begin a period of a calendar that the job does not name.
            let is_foreign =
                |it: &Tally| it.rule.algorithm == Algorithm::Calendar && it.rule != *item.limit.rule();
            let more = if model.record.tallies.iter().any(is_foreign) { 0 } else { Rule::MAX_COUNT };
            let most = *random.choice(&[0, item.permits, more]).unwrap();
            Action::Settle(receipt, random.u64(..=most), now - random.u64(..=item.limit.rule().window / 2))
        }
        _ => Action::Spend,
    };
    job.action.apply(item, &mut model.record, now);
    let mut fits = job.action == Action::Spend;
    if fits {
        job.entries.extend(random.bool().then(|| models[1].entry(random)));
        for (model, Entry { item, .. }) in models.iter_mut().zip(&job.entries) {
            fits &= model.usage(item, now).fits(item.limit.rule(), now, item.permits);
        }
    }
    for (model, Entry { item, .. }) in models.iter_mut().zip(&job.entries).filter(|_| fits) {
        let (usage, rule) = (model.usage(item, now), item.limit.rule());
        usage.spend(rule, now, item.permits);
        let receipt = usage.receipt(rule, now);
        model.grants.push((item.clone(), receipt));
    }
    (job, fits)
}

/// All that can be observed of a record: what is in use, and to the microsecond when it comes back.
fn observe(record: &mut Record, now: Micros) -> Vec<String> {
    record.share_used(now);
    let observe = |Tally { rule, usage, handover, .. }: &Tally| {
        let waits =
            [1, rule.capacity.div_ceil(2), rule.capacity].map(|permits| usage.wait(rule, now, permits));
        let handover = handover.filter(|handover| handover.is_remembered(rule.counter(), now));
        format!("{rule:?}: {} {waits:?} {handover:?}", usage.used(rule, now))
    };
    let (in_use, retired) = record.tallies.split_at(record.in_use);
    let mut retired: Vec<_> =
        retired.iter().filter(|tally| tally.is_worth_keeping(now)).map(observe).collect();
    retired.sort();
    in_use.iter().map(observe).chain(retired).collect()
}

#[test]
fn the_script_and_the_rust_arithmetic_agree() {
    let (_server, mut redis) = Server::start();
    let script: String =
        redis::cmd("SCRIPT").arg("LOAD").arg(format!("{MADE_UP_CLOCK}{SCRIPT}")).query(&mut redis).unwrap();
    for seed in 0..std::env::var("SEEDS").map_or(200, |seeds| seeds.parse().unwrap()) {
        let (mut random, link) =
            (Rng::with_seed(seed), Link::new(true, Exchange::new(Arc::default(), Duration::ZERO)).0);
        let names = KeyNames { prefix: seed.to_string(), holder: 0 };
        let mut now: Micros = 1_800_000_000_000_000 + random.u64(..YEAR);
        let mut models = [0, 1].map(|key| {
            let lineups = [(); 2].map(|()| random_lineup(&mut random));
            let view = link.view(&Shared { lineup: lineups[0].clone(), index: 0 }, key.into(), 0);
            Model { view, lineups, record: Record::default(), grants: Vec::new() }
        });
        for step in 0..60 {
            let window = models[0].lineups[0].rules[0].recovery().unwrap().min(YEAR);
            let longest_pause = *random.choice(&[0, 2, window / 100, window / 5, window]).unwrap();
            now += random.u64(0..=longest_pause);
            for model in models.iter_mut().filter(|it| it.record.clone().share_used(now) == 0) {
                model.record = Record::default();
                redis::cmd("DEL").arg(names.record(&model.view.name)).exec(&mut redis).unwrap();
            }
            let (jobs, spent): (Vec<_>, Vec<_>) =
                (0..random.usize(1..4)).map(|_| operate(&mut models, &mut random, now)).unzip();

            redis::cmd("SET").arg("now").arg(now).exec(&mut redis).unwrap();
            let request = Request::new(
                &jobs,
                Envelope {
                    names: &names,
                    lease_lifetime: 0,
                    now: now + random.u64(..9_000_000),
                    mark: None,
                    receipt: None,
                    is_resent: false,
                },
            );
            let reply = wire::decode(
                &jobs,
                names.holder,
                &request.command("EVALSHA", &script).query(&mut redis).unwrap(),
            )
            .unwrap();
            let actions: Vec<_> = jobs.iter().map(|job| (job.action, &job.entries[0].item)).collect();
            let case = format!("seed {seed}, step {step}, at {now}: {actions:?}");
            for (((key, _), reading), model) in request.keys().zip(reply.readings).zip(&mut models) {
                let Some(Reading::Record(mut record)) = reading else { panic!("{case}") };
                if record.tallies.is_empty() {
                    assert_eq!(model.record.share_used(now), 0, "{case}");
                    continue;
                }
                assert_eq!(observe(&mut record, now), observe(&mut model.record, now), "{case}");
                let idle_in = record
                    .tallies
                    .iter()
                    .filter_map(|it| it.usage.wait(&it.rule, now, it.rule.capacity))
                    .max()
                    .unwrap();
                if spent.last() == Some(&true)
                    && jobs[jobs.len() - 1].entries.iter().any(|it| Arc::ptr_eq(&it.view, &model.view))
                {
                    let ttl: u64 = redis::cmd("GET").arg(format!("{key}:ttl")).query(&mut redis).unwrap();
                    assert!(
                        (idle_in..=idle_in + 3000).contains(&(ttl * 1000)),
                        "{case}: {ttl} ms for {idle_in} µs"
                    );
                }
            }
            assert_eq!(
                reply.outcomes.iter().flatten().map(|it| it.is_spent).collect::<Vec<_>>(),
                spent,
                "{case}"
            );
        }
    }
}
