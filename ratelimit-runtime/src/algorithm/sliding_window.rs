use std::collections::VecDeque;

use super::{Meter, Micros, Receipt, Rule, Stamp};

/// For each segment in which a key was granted permits: how many, and the time of the latest.
///
/// Dating a whole segment by its latest grant returns no permit early, and none more than a
/// segment late. Most requests read nothing but the fields here, not the list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlidingWindow {
    /// Oldest first.
    earlier: VecDeque<Stamp>,
    latest: Stamp,
    /// No later than the first of `earlier`'s times, and the sum of its counts.
    summary: Stamp,
}

impl SlidingWindow {
    #[inline]
    pub fn unpack(bits: u64) -> Self {
        Self { latest: Stamp::unpack(bits), ..Self::default() }
    }

    /// Adds a segment that is later than all the others.
    #[inline(never)]
    pub fn open(&mut self, segment: Stamp) {
        let closed = std::mem::replace(&mut self.latest, segment);
        if closed.count > 0 {
            if self.earlier.is_empty() {
                self.summary.at = closed.at;
            }
            self.earlier.push_back(closed);
            self.summary.count += closed.count;
        }
    }

    /// Oldest first.
    #[cfg(feature = "file")]
    pub fn segments(&self) -> impl Iterator<Item = Stamp> {
        self.earlier.iter().copied().chain([self.latest])
    }

    pub fn oldest(&self) -> Stamp {
        *self.earlier.front().unwrap_or(&self.latest)
    }

    /// Adds permits that were granted at some time in the past.
    pub fn backdate(&mut self, rule: &Rule, Stamp { at, count }: Stamp) {
        if self.latest.count == 0 || self.latest.at <= at {
            return self.spend(rule, at, count);
        }
        let index = self.earlier.partition_point(|segment| segment.at < at);
        let is_earlier = index < self.earlier.len();
        let next = self.earlier.get_mut(index).unwrap_or(&mut self.latest);
        let is_same = next.at / rule.pace == at / rule.pace;
        if is_same {
            next.count += count;
        } else {
            self.earlier.insert(index, Stamp { at, count });
        }
        if is_earlier || !is_same {
            self.summary = Stamp { at: self.oldest().at, count: self.summary.count + count };
        }
    }

    fn expire_earlier(&mut self, rule: &Rule, now: Micros) {
        while let Some(&oldest) = self.earlier.front() {
            self.summary.at = oldest.at;
            if now < oldest.at + rule.window {
                break;
            }
            self.summary.count -= oldest.count;
            self.earlier.pop_front();
        }
    }
}

impl Meter for SlidingWindow {
    #[inline]
    fn expire(&mut self, rule: &Rule, now: Micros) {
        if self.summary.count > 0 && now >= self.summary.at + rule.window {
            self.expire_earlier(rule, now);
        }
        if now >= self.latest.at + rule.window {
            self.latest.count = 0;
        }
    }

    #[inline]
    fn used(&self, _: &Rule, _: Micros) -> u64 {
        self.summary.count + self.latest.count
    }

    #[inline]
    fn falls_to_at(&self, rule: &Rule, permits: u64) -> Option<Micros> {
        let mut used = self.summary.count + self.latest.count;
        let mut at = 0;
        let mut segments = self.earlier.iter();
        while used > permits {
            let segment = segments.next().unwrap_or(&self.latest);
            (used, at) = (used - segment.count, segment.at + rule.window);
        }
        Some(at)
    }

    #[inline(always)]
    fn spend(&mut self, rule: &Rule, now: Micros, permits: u64) {
        if self.latest.count == 0 || self.latest.at >= now - now % rule.pace {
            self.latest = Stamp { at: now, count: self.latest.count + permits };
        } else {
            self.open(Stamp { at: now, count: permits });
        }
    }

    /// If the grant's segment is gone, its permits are back already.
    fn refund(&mut self, rule: &Rule, now: Micros, receipt: Receipt, permits: u64) {
        let next = self.earlier.partition_point(|segment| segment.at < receipt.at)
            + usize::from(self.latest.at < receipt.at);
        let is_the_grants = |segment: &Stamp| {
            let is_same = |pace| segment.at / pace == receipt.at / pace;
            is_same(rule.pace) || is_same(receipt.pace)
        };
        let is_found = self.earlier.iter().chain([&self.latest]).nth(next).is_some_and(is_the_grants);
        let index = match next.checked_sub(1) {
            _ if is_found => next,
            // Another algorithm has had the key, and dated the grant by its own window.
            Some(previous) => previous,
            None if receipt.is_carried_over(rule, now) => next,
            None => return,
        };
        let is_earlier = index < self.earlier.len();
        let segment = self.earlier.get_mut(index).unwrap_or(&mut self.latest);
        let refunded = permits.min(segment.count);
        segment.count -= refunded;
        let is_empty = segment.count == 0;
        if is_earlier {
            self.summary.count -= refunded;
            if is_empty {
                self.earlier.remove(index);
            }
        } else if is_empty && let Some(previous) = self.earlier.pop_back() {
            self.summary.count -= previous.count;
            self.latest = previous;
        }
    }

    #[inline]
    fn pack(&self) -> Option<u64> {
        self.latest.pack().filter(|_| self.summary.count == 0)
    }
}
