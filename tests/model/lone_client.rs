//! One client, alone on the server, that tests whatever it is told.

use fastrand::Rng;

use crate::{
    Fault, Tally,
    app::App,
    server::{Intent, Server, Visit, pause},
    traffic::draw_intent,
};

/// Rounding up to whole seconds, and all the middleware that a route can have.
const SLACK: u64 = 2000;

pub async fn follows_what_it_is_told(
    server: &Server,
    random: &mut Rng,
    tally: &mut Tally,
) -> Result<(), Fault> {
    for _ in 0..3 {
        let intent = Intent { is_forged: false, is_cacheable: false, ..draw_intent(server, random) };
        let mut last = server.send(intent).await;
        for _ in 0..10 {
            let wait = told_to_wait(&server.app, &last).map(|seconds| seconds * 1000);
            let is_early = wait.is_some_and(|wait| wait > SLACK) && random.bool();
            pause(wait.map_or(0, |wait| if is_early { wait - SLACK } else { wait })).await;
            let next = server.send(intent).await;
            let is_refused = next.status == Some(429);
            let (promise, is_kept) = match (wait, last.status == Some(429)) {
                (Some(wait), is_refusal) if is_early => (
                    if is_refusal {
                        "Retry-After is no longer than it has to be"
                    } else {
                        "the reset is no later than it is"
                    },
                    is_refused || next.passed.last() >= Some(&(last.ended + wait - 1000)),
                ),
                (Some(_), true) => (
                    "a client that waits as told is admitted",
                    !is_refused || was_unforeseeable(&server.app, &last, &next),
                ),
                (Some(_), false) => ("there are permits at the reset", !is_refused),
                (None, true) => ("a lone client is told how long to wait", false),
                (None, false)
                    if last.quota.is_none_or(|(left, _)| left >= highest_cost(&server.app, intent)) =>
                {
                    ("permits that are left can be had", !is_refused)
                }
                (None, false) => {
                    last = next;
                    continue;
                }
            };
            if !is_kept {
                return Err(Fault(promise, format!("{last:?}\nand then {next:?}")));
            }
            *tally.entry(promise).or_default() += 1;
            last = next;
        }
    }
    Ok(())
}

/// In seconds. The quota headers tell when there is one permit, which is enough only at a cost of one.
fn told_to_wait(app: &App, visit: &Visit) -> Option<u64> {
    let reset = visit.quota.filter(|(left, _)| *left == 0 && highest_cost(app, visit.intent) == 1);
    visit.retry_after.or(reset.and_then(|(_, seconds)| seconds))
}

fn highest_cost(app: &App, Intent { route, is_heavy, .. }: Intent) -> u64 {
    let policies = (0..app.routes[route].len()).flat_map(|level| app.policies_at(route, level));
    let weight =
        |policy: usize| is_heavy && app.policies[policy].limits.iter().any(|limit| limit.is_weighted);
    policies.map(|(policy, cost)| cost << u8::from(weight(policy))).max().unwrap_or(1)
}

/// A checkpoint cannot know what a plan or a cost further in, or after the extractors, will make of a request.
fn was_unforeseeable(app: &App, refused: &Visit, again: &Visit) -> bool {
    let (route, level) = (again.intent.route, again.passed.len());
    let has_closure = |(policy, _): (usize, u64)| {
        let policy = &app.policies[policy];
        policy.plan.is_some() || policy.limits.iter().any(|limit| limit.is_weighted)
    };
    let is_metered = app.is_metered(route) && level + 1 == app.routes[route].len();
    is_metered || level > refused.passed.len() && app.policies_at(route, level).into_iter().any(has_closure)
}
