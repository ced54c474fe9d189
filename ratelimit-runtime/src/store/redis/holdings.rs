//! What this process holds in Redis, and must renew: leases, and permits ahead.

use std::sync::Arc;

use ahash::HashMap;

use crate::{
    algorithm::Micros,
    store::remote::{Action, Entry, Job, View},
};

#[derive(Default)]
pub(super) struct Holdings {
    leases: HashMap<usize, Entry>,
    /// By their address.
    ahead: HashMap<usize, Arc<View>>,
}

impl Holdings {
    pub fn has_leases(&self) -> bool {
        !self.leases.is_empty()
    }

    pub fn has_ahead(&self) -> bool {
        !self.ahead.is_empty()
    }

    pub fn note_sent(&mut self, Job { action, entries, .. }: &Job) {
        for entry @ Entry { view, item } in entries {
            match (action, item.lease) {
                (Action::Hold, Some(lease)) => drop(self.leases.insert(lease, entry.clone())),
                (Action::Release, Some(lease)) => drop(self.leases.remove(&lease)),
                (Action::TakeAhead(_), _) => drop(self.ahead.insert(Arc::as_ptr(view).addr(), view.clone())),
                _ => {}
            }
        }
    }

    pub fn note_spent(&mut self, job: &Job) {
        self.leases.extend(job.entries.iter().filter_map(|entry| Some((entry.item.lease?, entry.clone()))));
    }

    pub fn lease_renewals(&self) -> impl Iterator<Item = Job> {
        self.leases.values().map(|lease| Job::unattended(Action::Renew, lease.clone()))
    }

    /// The views whose permits ahead are to be renewed or returned, even if they have no more requests.
    pub fn due_ahead(&mut self, now: Micros, gives_all_up: bool) -> Vec<Arc<View>> {
        let mut due = Vec::new();
        self.ahead.retain(|_, view| {
            if gives_all_up {
                view.give_up_ahead(now);
            }
            let is_to_renew = view.is_to_renew(now);
            due.extend((is_to_renew == Some(true)).then(|| view.clone()));
            is_to_renew.is_some()
        });
        due
    }
}
