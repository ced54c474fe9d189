//! Bounds how many requests wait in one limiter, whatever their keys.

use ahash::HashMap;

use crate::lock::Lock;

const PLACES: usize = 50_000;

/// A client may take a place while it has fewer than are free. So none gets more than half, and
/// however many a few clients take, some are left for the others.
#[derive(Default)]
pub(super) struct WaitingRoom(Lock<Occupancy>);

#[derive(Default)]
struct Occupancy {
    total: usize,
    by_client: HashMap<u128, usize>,
}

/// A place in the room, which is freed when dropped.
pub(super) struct Seat<'a>(&'a WaitingRoom, u128);

impl WaitingRoom {
    pub fn enter(&self, client: u128) -> Option<Seat<'_>> {
        self.enter_up_to(client, u64::MAX)
    }

    /// Unless `client` has `most` places already.
    pub fn enter_up_to(&self, client: u128, most: u64) -> Option<Seat<'_>> {
        let mut room = self.0.lock();
        let own = room.by_client.get(&client).copied().unwrap_or(0);
        (own < PLACES - room.total && (own as u64) < most).then(|| {
            room.total += 1;
            room.by_client.insert(client, own + 1);
            Seat(self, client)
        })
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut room = self.0.0.lock();
        room.total -= 1;
        if let Some(own @ 2..) = room.by_client.remove(&self.1) {
            room.by_client.insert(self.1, own - 1);
        }
    }
}
