//! Three replicas reach Redis through relays that a seed drives, and an oracle checks the counts.
//!
//! `SEEDS=200` runs more seeds, and `SEED=n` one. A seed fixes what is done, and not the timing.

use std::{
    env,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::Path,
    http::{StatusCode, request::Parts},
    routing::get,
};
use fastrand::Rng;
use ratelimit_runtime::{Builder, Config, Limit, RateLimiter, RedisStore, Reservation};
use tokio::{task::JoinSet, time::sleep};

use crate::{
    process::{eventually, wait_until},
    redis::{Redis, Seen, builder, patient},
    relay::Relay,
    support::{Client, DAY},
};

const ALGORITHMS: [&str; 4] = ["fixed_window", "sliding_window", "token_bucket", "calendar"];
/// Above any limit, so that it is never the tightest.
const AT_ONCE: usize = 400;
/// At most this many of a client's requests are under way at one moment.
const IN_FLIGHT: usize = 20;
const DEADLINE: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Who {
    /// Was over the limit before the trouble started.
    Spent,
    Greedy,
    /// Stays within the limit.
    Modest,
    /// Sends many requests, none of which counts.
    Honest,
}

impl Who {
    const ALL: [Self; 4] = [Self::Spent, Self::Greedy, Self::Modest, Self::Honest];

    fn address(self) -> String {
        format!("192.0.2.{}", self as u8)
    }
}

/// The policy of one deploy. Only a 401 counts, and nothing drains while the test runs.
#[derive(Clone, Copy, Debug)]
struct Limits {
    /// Permits are taken ahead under the larger of the two.
    count: usize,
    algorithm: &'static str,
    days: u64,
    has_burst_limit: bool,
}

impl Limits {
    fn config(self) -> Config {
        let limit = |algorithm, numbers: String| {
            format!("[[policies.p]]\nalgorithm = '{algorithm}'\nper = 'ip'\n{numbers}\n")
        };
        let burst =
            self.has_burst_limit.then(|| limit("sliding_window", "limit = 9999\nwindow = '1s'".into()));
        let span = if self.algorithm == "calendar" {
            "period = 'year'".into()
        } else {
            format!("window = '{}d'", self.days)
        };
        let main = limit(
            self.algorithm,
            format!(
                "name = 'main'\nlimit = {}\n{span}\ncount_statuses = [401]\nmax_wait = '200ms'",
                self.count
            ),
        );
        let text = burst.unwrap_or_default() + &main + &limit("concurrency", format!("limit = {AT_ONCE}"));
        Config::from_toml(&text).unwrap()
    }

    /// Modest clients' requests are estimated at two, and all are settled at one.
    fn declare(self, store: RedisStore) -> Builder {
        let estimate = |request: &Parts| 1 + u64::from(request.headers.contains_key("modest"));
        let main = Limit::fixed_window(1, DAY).named("main").per_ip().cost(estimate);
        builder(store).policy("p", main).config(self.config())
    }

    /// What the greedy client has used, as every replica knows, before the trouble starts.
    fn head_start(self) -> usize {
        self.count * 4 / 5
    }

    /// Rules with the same one share a counter while they take turns.
    fn counter(self) -> (u64, bool) {
        (if self.algorithm == "calendar" { 0 } else { self.days }, self.algorithm == "token_bucket")
    }
}

struct Replica {
    relay: Relay,
    limiter: RateLimiter,
    app: Router,
    seen: Seen,
    limits: Mutex<Limits>,
}

#[derive(Debug)]
struct Visit {
    who: Who,
    replica: usize,
    began: Instant,
    counter: (u64, bool),
    status: u16,
}

impl Replica {
    async fn start(redis: &Redis, limits: Limits, luck: u64) -> Self {
        let (relay, seen) = (Relay::to(redis.port, luck), Seen::default());
        let store = RedisStore::connect(relay.url()).await.unwrap().deadline(DEADLINE);
        let limiter = limits.declare(store).observer(seen.clone()).build().unwrap();
        Self { relay, app: serve(&limiter), limiter, seen, limits: limits.into() }
    }
}

fn serve(limiter: &RateLimiter) -> Router {
    let answer = async |reservation: Reservation, Path((status, millis)): Path<(u16, u64)>| {
        sleep(Duration::from_millis(millis)).await;
        reservation.settle(1);
        StatusCode::from_u16(status).unwrap()
    };
    Router::new().route("/{status}/{millis}", get(answer)).route_layer(limiter.policy_layer("p").unwrap())
}

struct Run {
    replicas: Vec<Replica>,
    visits: Mutex<Vec<Visit>>,
}

impl Run {
    async fn visit(&self, who: Who, replica: usize, status: u16, millis: u64) -> u16 {
        let Replica { app, limits, .. } = &self.replicas[replica];
        let (began, counter) = (Instant::now(), limits.lock().unwrap().counter());
        let call = app.get(&format!("/{status}/{millis}")).from(&who.address());
        let status = if who == Who::Modest { call.header("modest", "") } else { call }.status().await;
        self.visits.lock().unwrap().push(Visit { who, replica, began, counter, status });
        status
    }

    fn count(&self, wanted: impl Fn(&Visit) -> bool) -> usize {
        self.visits.lock().unwrap().iter().filter(|visit| wanted(visit)).count()
    }

    async fn traffic(self: Arc<Self>, mut random: Rng) {
        let (mut requests, mut modest_failures) = (JoinSet::new(), 0);
        for step in 0..400 {
            let who = *random.choice(&[Who::ALL, [Who::Greedy; 4]].concat()).unwrap();
            let fails =
                who != Who::Honest && random.u8(..4) > 0 && (who != Who::Modest || modest_failures < 25);
            modest_failures += usize::from(fails && who == Who::Modest);
            let (run, replica, millis) =
                (self.clone(), random.usize(..3), *random.choice(&[0, 0, 5, 60]).unwrap());
            requests
                .spawn(async move { run.visit(who, replica, if fails { 401 } else { 200 }, millis).await });
            if step % 2 == 0 {
                sleep(Duration::from_millis(random.u64(..12))).await;
            }
        }
        requests.join_all().await;
    }
}

/// What a run's trouble is documented to cost.
#[derive(Debug, Default)]
struct Damage {
    /// Each time that Redis had lost what it was told before.
    losses: Vec<Instant>,
    changed_counter: bool,
    done: Vec<(u8, &'static str)>,
}

/// Changes the server for a standby. If that `lags`, it has missed the last moments.
fn fail_over(primary: &mut Redis, relays: &[&Relay], lags: bool) {
    primary.run("CONFIG SET repl-diskless-sync-delay 0");
    let standby = Redis::start(&[]);
    standby.run(&format!("REPLICAOF 127.0.0.1 {}", primary.port));
    let is_in_step = || {
        let mark = fastrand::u64(..).to_string();
        primary.run(&format!("SET mark {mark}"));
        wait_until("the standby is in step", || standby.run("GET mark") == mark);
    };
    is_in_step();
    if lags {
        standby.run("REPLICAOF NO ONE");
        std::thread::sleep(DEADLINE);
    }
    for relay in relays {
        relay.switch_to(standby.port);
    }
    if !lags {
        is_in_step();
        standby.run("REPLICAOF NO ONE");
    }
    *primary = standby;
}

fn make_trouble(run: &Run, redis: &mut Redis, random: &mut Rng) -> (Damage, Limits) {
    let (mut damage, mut limits) = (Damage::default(), *run.replicas[0].limits.lock().unwrap());
    let (relays, mut to_deploy): (Vec<_>, _) =
        (run.replicas.iter().map(|it| &it.relay).collect(), Vec::new());
    let deploy = |replica: &Replica, limits: Limits| {
        replica.limiter.reload(limits.config()).unwrap();
        *replica.limits.lock().unwrap() = limits;
    };
    for _ in 0..12 {
        std::thread::sleep(Duration::from_millis(random.u64(20..160)));
        let (relay, span) = (relays[random.usize(..3)], Duration::from_millis(random.u64(20..400)));
        let choice = random.u8(..40);
        match choice {
            0..4 => relay.delay_replies(5..=random.u64(10..60)),
            4..7 => relay.delay_next_reply(span),
            7..11 => relay.delay_next_request(span),
            11..16 => relay.lose_next_reply(),
            16..20 => relay.cut(),
            20..24 => relay.pause(span),
            24..26 => relay.behave(),
            26..28 => drop(redis.run(&format!("CLIENT PAUSE {}", span.as_millis()))),
            28 => drop(redis.run("SCRIPT FLUSH")),
            29 | 30 => fail_over(redis, &relays, false),
            31 => {
                if random.bool() {
                    redis.restart();
                } else {
                    fail_over(redis, &relays, true);
                }
                damage.losses.push(Instant::now());
            }
            _ if to_deploy.is_empty() => {
                let before = limits;
                limits.has_burst_limit ^= true;
                if !damage.changed_counter {
                    limits.algorithm = random.choice(ALGORITHMS).unwrap();
                    limits.days += u64::from(random.u8(..4) == 0);
                    damage.changed_counter = limits.counter() != before.counter();
                }
                to_deploy.extend(&run.replicas);
            }
            _ => {}
        }
        to_deploy.pop().inspect(|replica| deploy(replica, limits));
        damage.done.push((choice, limits.algorithm));
    }
    for replica in to_deploy {
        deploy(replica, limits);
    }
    relays.into_iter().for_each(Relay::behave);
    (damage, limits)
}

/// No replica admits more than it knew to be left, and Redis itself no more than the limit.
fn check_what_passed(run: &Run, (damage, limits): &(Damage, Limits), case: &str) {
    let fresh_starts = (1 + damage.losses.len()) * (1 + usize::from(damage.changed_counter));
    let passed = |who, replica: Option<usize>| {
        run.count(|it| it.who == who && it.status == 401 && replica.is_none_or(|one| one == it.replica))
    };
    let decided_alone: usize = run.replicas.iter().map(|replica| replica.seen.store_failures()).sum();
    for (who, known) in [(Who::Spent, limits.count), (Who::Greedy, limits.head_start())] {
        let left = if damage.losses.is_empty() { limits.count - known } else { limits.count };
        assert!(
            passed(who, None) <= known + 3 * left * fresh_starts,
            "{who:?} passed {}: {case}",
            passed(who, None)
        );
        assert!(passed(who, None) <= limits.count * fresh_starts + decided_alone, "{who:?}: {case}");
        assert!(
            (0..3).all(|replica| passed(who, Some(replica)) <= limits.count * fresh_starts),
            "{who:?}: {case}"
        );
    }
}

async fn check_the_aftermath(run: &Run, redis: &Redis, (damage, limits): &(Damage, Limits), case: &str) {
    let auditor = limits.declare(patient(&redis.url()).await).build().unwrap();
    let handle = auditor.handle("p").unwrap();
    let has_leases = || redis.keys().iter().any(|key| key.contains(":c0:") || key.contains(":pending:"));
    let (start, last_loss) = (Instant::now(), damage.losses.last());
    for who in Who::ALL {
        let failed = |visit: &Visit| visit.who == who && visit.status == 401;
        // A refund that meets a loss is lost too, or frees a permit that came after it.
        let in_doubt = run.count(|it| it.who == who && last_loss.is_some_and(|loss| it.began < *loss));
        let surely_kept =
            |it: &Visit| last_loss.is_none_or(|loss| it.began > *loss) && it.counter == limits.counter();
        let least = run
            .count(|it| failed(it) && surely_kept(it))
            .saturating_sub(in_doubt.min(IN_FLIGHT))
            .min(limits.count);
        let most = (run.count(failed) + in_doubt.min(IN_FLIGHT)).min(limits.count);
        loop {
            let address: std::net::IpAddr = who.address().parse().unwrap();
            let quota = handle.peek(address).await.unwrap().unwrap();
            let used = limits.count - usize::try_from(quota.remaining).unwrap();
            if (least..=most).contains(&used) {
                break;
            }
            assert!(
                start.elapsed() < Duration::from_secs(8),
                "Redis has {used} of {who:?}, not {least} to {most}: {case}"
            );
            sleep(DEADLINE).await;
        }
    }
    // A lease that a failover's standby never heard the end of runs out by itself.
    while has_leases() && damage.losses.is_empty() {
        assert!(start.elapsed() < Duration::from_secs(5), "leases are left: {:?}: {case}", redis.keys());
        sleep(DEADLINE).await;
    }
    for replica in 0..3 {
        for who in [Who::Honest, Who::Modest]
            .into_iter()
            .filter(|who| *who == Who::Honest || damage.losses.is_empty())
        {
            assert_eq!(run.visit(who, replica, 200, 0).await, 200, "{who:?} on {replica}: {case}");
        }
    }
}

async fn run(seed: u64) {
    let (mut random, mut redis) = (Rng::with_seed(seed), Redis::start(&[]));
    let limits = Limits {
        count: *random.choice(&[30, 400]).unwrap(),
        algorithm: random.choice(ALGORITHMS).unwrap(),
        days: 100,
        has_burst_limit: random.bool(),
    };
    let mut replicas = Vec::new();
    for _ in 0..3 {
        replicas.push(Replica::start(&redis, limits, random.u64(..)).await);
    }
    let run = Arc::new(Run { replicas, visits: Mutex::default() });
    for (who, count) in [(Who::Spent, limits.count), (Who::Greedy, limits.head_start())] {
        for _ in 0..count {
            assert_eq!(run.visit(who, 0, 401, 0).await, 401, "seed {seed}");
        }
        for Replica { limiter, .. } in &run.replicas {
            let (handle, address) =
                (limiter.handle("p").unwrap(), who.address().parse::<std::net::IpAddr>().unwrap());
            let is_known = async || {
                handle.peek(address).await.unwrap().unwrap().remaining == (limits.count - count) as u64
            };
            eventually("each replica knows of it", is_known).await;
        }
    }

    let traffic = tokio::spawn(run.clone().traffic(random.fork()));
    let troubled = run.clone();
    let (outcome, redis) =
        tokio::task::spawn_blocking(move || (make_trouble(&troubled, &mut redis, &mut random), redis))
            .await
            .unwrap();
    traffic.await.unwrap();
    let case = format!("seed {seed}, from {limits:?}, {:?}", outcome.0);
    check_what_passed(&run, &outcome, &case);
    for Replica { limiter, seen, .. } in &run.replicas {
        // An idle replica finds out what became of its connection when it next asks.
        let handle = limiter.handle("p").unwrap();
        eventually("it shares again", async || {
            handle.reset(std::net::IpAddr::from([192, 0, 2, 99])).await.is_ok()
                && seen.states().last() == Some(&true)
        })
        .await;
    }
    check_the_aftermath(&run, &redis, &outcome, &case).await;
}

#[test]
fn usage_is_neither_lost_nor_invented_whatever_happens_to_redis() {
    let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds = Mutex::new(number("SEED").map_or(0..number("SEEDS").unwrap_or(12), |seed| seed..seed + 1));
    let next = || seeds.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    tokio::runtime::Builder::new_current_thread()
                        .enable_all()
                        .build()
                        .unwrap()
                        .block_on(run(seed));
                }
            });
        }
    });
}
