//! Several clients at once: bursts, hang-ups and reloads.

use fastrand::Rng;
use tokio::task::JoinSet;

use crate::{
    app::{CLIENTS, Numbers, pick},
    server::{Intent, Server, pause},
};

pub fn draw_intent(server: &Server, random: &mut Rng) -> Intent {
    Intent {
        client: random.usize(..CLIENTS),
        route: random.usize(..server.app.routes.len()),
        is_forged: random.u8(..5) == 0,
        is_heavy: random.u8(..3) == 0,
        is_wrong: random.u8(..3) == 0,
        is_cacheable: random.u8(..8) == 0,
        work: pick(random, &[0, 0, 200, 200, 3000, 7000]),
        used: pick(random, &[None, Some(0), Some(1), Some(4)]),
        patience: None,
    }
}

pub async fn crowd(server: &mut Server, random: &mut Rng) {
    let mut requests = JoinSet::new();
    for _ in 0..random.usize(4..24) {
        if random.u8(..12) == 0 {
            reload(server, random);
        }
        let patience = (random.u8(..5) == 0).then(|| pick(random, &[10, 100, 1000]));
        let intent = Intent { patience, ..draw_intent(server, random) };
        for _ in 0..pick(random, &[1, 1, 2, 5, 12]) {
            requests.spawn(server.send(intent));
        }
        pause(pick(random, &[0, 0, 5, 100, 1000, 4000])).await;
    }
    requests.join_all().await;
}

fn reload(server: &mut Server, random: &mut Rng) {
    let now = server.now();
    let declared = server.app.policies.iter_mut().filter(|policy| policy.plan.is_none());
    for limit in declared.flat_map(|policy| &mut policy.limits) {
        limit.numbers.extend(random.bool().then(|| Numbers::draw(random, now)));
    }
    server.reload();
}
