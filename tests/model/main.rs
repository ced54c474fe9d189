//! Random apps and traffic against a naive model of what the limits promise.
//!
//! `SEEDS=100000` runs the longer form, and `SEED=n` shows one app's requests. The model sees only when each request
//! reached and passed each checkpoint, and what it was told.

mod app;
mod lone_client;
mod oracle;
mod server;
#[path = "../support/mod.rs"]
mod support;
mod traffic;

use std::{collections::BTreeMap, env, time::Duration};

use fastrand::Rng;

use crate::{app::App, server::Server};

/// A promise, and how it was broken.
pub struct Fault(&'static str, String);

/// How often each situation arose, to show that the runs are not idle.
pub type Tally = BTreeMap<&'static str, usize>;

async fn run(seed: u64, tally: &mut Tally) -> Result<(), Fault> {
    let random = &mut Rng::with_seed(seed);
    let mut server = Server::start(App::draw(random));
    let outcome = async {
        traffic::crowd(&mut server, random).await;
        let alone = lone_client::follows_what_it_is_told(&server, random, tally).await;
        if env::var("SEED").is_ok() {
            server.visits().iter().for_each(|visit| println!("{visit:?}"));
        }
        oracle::check(&server.app, &server.visits(), tally)?;
        alone?;
        tokio::time::sleep(Duration::from_secs(4000)).await;
        match server.left_over() {
            [0, 0, 0] => Ok(()),
            left => Err(Fault("nothing is left at the end", format!("permits, waiters and keys: {left:?}"))),
        }
    };
    outcome.await.map_err(|Fault(promise, how)| Fault(promise, format!("seed {seed}: {how}\n{}", server.app)))
}

#[test]
fn the_promises_hold_where_features_meet() {
    let number = |name| env::var(name).ok().map(|number| number.parse().unwrap());
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(600), |seed| seed..seed + 1);
    let (mut tally, mut faults) = (Tally::new(), BTreeMap::<_, Vec<_>>::new());
    for seed in seeds.clone() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        if let Err(Fault(promise, how)) = runtime.unwrap().block_on(run(seed, &mut tally)) {
            faults.entry(promise).or_default().push(how);
        }
    }
    for (promise, how) in &faults {
        println!("Broken in {} runs: {promise}\n{}", how.len(), how[0]);
    }
    assert!(faults.is_empty());
    println!("{tally:#?}");
    assert!(seeds.count() < 600 || tally.len() == 9 && tally.values().all(|count| *count >= 20));
}
