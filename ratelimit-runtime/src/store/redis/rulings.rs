//! Keeps this process's rulings in step with those in Redis.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::time::timeout;

use super::commands::Commands;
use crate::{
    algorithm::Micros,
    store::remote::{Exchange, Link},
};

const SCRIPT: &str = include_str!("script/rulings.lua");
const SAVED_PER_CALL: usize = 100;
const RETRY_EVERY: Duration = Duration::from_millis(250);
/// A ruling that was lifted stays this long, so that other replicas hear of that...
const SHORTEST_LIFE: Micros = 3600 * 1_000_000;
/// ...and one that has been away longer reads them all again.
const LONGEST_ABSENCE: Micros = 3000 * 1_000_000;
const LONGEST_LIFE: Micros = 100 * 366 * 86_400 * 1_000_000;

/// The new mark, whether there is more, which were saved, and each new ruling's id, version and value.
type Reply = (Vec<u8>, bool, Vec<bool>, Vec<(Vec<u8>, u64, Option<Vec<u8>>)>);

/// Does the rounds that are asked for, for ever.
pub(super) async fn exchange(link: Arc<Link>, commands: Commands, keys: [String; 4]) {
    let (exchange, mut is_reading_all) = (&link.exchange, false);
    loop {
        if exchange.rulings.has_unsaved() {
            let _ = timeout(RETRY_EVERY, exchange.is_asked.notified()).await;
        } else {
            exchange.is_asked.notified().await;
        }
        let (round, began) = (exchange.asked.load(SeqCst), link.clock.now());
        if catch_up(&link, &commands, &keys, &mut is_reading_all).await.is_some() {
            exchange.heard_at.fetch_max(began, SeqCst);
        }
        exchange.done.send_replace(round);
    }
}

async fn catch_up(
    link: &Link,
    commands: &Commands,
    keys: &[String; 4],
    is_reading_all: &mut bool,
) -> Option<()> {
    let Exchange { rulings, mark, heard_at, .. } = &link.exchange;
    if !rulings.has_unsaved() {
        let (theirs,): (Option<Vec<u8>>,) = commands.run(redis::cmd("MGET").arg(&keys[0]).take()).await?;
        if theirs.unwrap_or_default() == *mark.lock() {
            return Some(());
        }
    }
    if link.clock.now() > heard_at.load(SeqCst) + LONGEST_ABSENCE && !*is_reading_all {
        mark.lock().clear();
    }
    loop {
        let (unsaved, known) = (rulings.take_unsaved(SAVED_PER_CALL), mark.lock().clone());
        let (mut call, now) = (redis::cmd("EVAL"), link.clock.now() + link.skew.load(SeqCst));
        call.arg(SCRIPT).arg(keys.len()).arg(keys).arg(&known[..]);
        for it in &unsaved {
            let life = it.ruling.expiry().saturating_sub(now).clamp(SHORTEST_LIFE, LONGEST_LIFE);
            call.arg(&encode(&it.whose)[..])
                .arg(it.version)
                .arg(&encode(&it.ruling)[..])
                .arg(life / 1000 + 1);
        }
        let reply: Option<Reply> = commands.run(call).await;
        for (place, it) in unsaved.into_iter().enumerate() {
            rulings
                .report(it, reply.as_ref().is_some_and(|(_, _, saved, _)| saved.get(place) == Some(&true)));
        }
        let (new_mark, has_more, _, rows) = reply?;
        if new_mark.get(..8) != known.get(..8) {
            *is_reading_all = true;
            rulings.doubt_all();
        }
        for (whose, version, ruling) in rows {
            if let Ok(whose) = postcard::from_bytes(&whose) {
                rulings.hear(
                    &whose,
                    ruling.and_then(|it| postcard::from_bytes(&it).ok()).unwrap_or_default(),
                    version,
                );
            }
        }
        *mark.lock() = new_mark;
        if !has_more && std::mem::take(is_reading_all) {
            rulings.forget_unheard();
        }
        if !has_more && !rulings.has_unsaved() {
            return Some(());
        }
    }
}

/// Only a type that postcard cannot represent would fail.
fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).unwrap_or_default()
}
