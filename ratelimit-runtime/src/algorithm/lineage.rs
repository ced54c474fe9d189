//! Which counter a limit uses, and whose usage it starts from when the limits on a key change.

use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use super::{Algorithm, Micros};

/// Tells apart the counters that one policy has for one kind of key: a window, and a [`Variant`].
///
/// A bucket or a calendar has a counter of its own, since no usage can go back and forth between it and a window
/// without some being lost or kept for ever.
///
/// It is stored in Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CounterId(pub u64);

/// What a limit counts, for when two have the same window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C, packed)]
pub(crate) struct Variant {
    flags: u8,
    /// A digest of the limit's name, or zero.
    name: u16,
}

/// What became of a counter that a change of limits left behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handover {
    pub heir: CounterId,
    pub at: Micros,
}

impl Variant {
    const WEIGHTED: u64 = 1;
    const BUCKET: u8 = 1 << 6;
    const CALENDAR: u8 = 3 << 6;
    const NAME_BITS: u32 = 11;

    pub fn new(name: Option<&str>, is_weighted: bool, is_conditional: bool, is_report_only: bool) -> Self {
        let digest = |name: &str| SipHasher13::new().hash(name.as_bytes()) % ((1 << Self::NAME_BITS) - 1) + 1;
        let flags = u8::from(is_weighted) | u8::from(is_conditional) << 1 | u8::from(is_report_only) << 2;
        Self { flags, name: name.map_or(0, digest).try_into().unwrap_or(0) }
    }

    /// For a limit that comes after `twins` others which are alike in all of that.
    pub fn after(self, twins: u8) -> Self {
        Self { flags: self.flags | twins << 3, ..self }
    }
}

impl CounterId {
    /// Shorter than any window, and longer than that of concurrency.
    pub const CLOSED_PERIOD: Micros = 2;
    const VARIANT_BITS: u32 = 8 + Variant::NAME_BITS;

    pub fn new(period: Micros, algorithm: Algorithm, Variant { flags, name }: Variant) -> Self {
        let flags = match algorithm {
            Algorithm::TokenBucket => flags | Variant::BUCKET,
            Algorithm::Calendar => flags | Variant::CALENDAR,
            _ => flags,
        };
        Self(period << Self::VARIANT_BITS | u64::from(name) << 8 | u64::from(flags))
    }

    pub fn period(self) -> Micros {
        self.0 >> Self::VARIANT_BITS
    }

    pub fn variant(self) -> Variant {
        let [flags, low, high, ..] = self.0.to_le_bytes();
        Variant {
            flags: flags & !self.sort(),
            name: u16::from_le_bytes([low, high]) % (1 << Variant::NAME_BITS),
        }
    }

    /// A bucket's bits, a calendar's, or none for a window.
    fn sort(self) -> u8 {
        let bits = self.0.to_le_bytes()[0] & Variant::CALENDAR;
        if bits & Variant::BUCKET == 0 { 0 } else { bits }
    }

    /// The less, the more plausibly one replaces the other. Weights are in another unit than requests.
    #[expect(clippy::cast_precision_loss, reason = "a period is below 2^45")]
    fn distance(self, other: Self) -> f64 {
        let (one, two) = (self.period() as f64, other.period() as f64);
        let penalty = match (self.0 ^ other.0) % (1 << Self::VARIANT_BITS) {
            0 => 1.0,
            difference if difference & Variant::WEIGHTED == 0 => 1.5,
            _ => 1e12,
        };
        one.max(two) / one.min(two) * penalty
    }
}

/// Pairs each counter that goes with the one that comes in its place, the most alike first.
pub(crate) fn successions(
    before: &[CounterId],
    after: &[CounterId],
) -> SmallVec<[(CounterId, CounterId); 2]> {
    let is_open = |id: &&CounterId| id.period() != CounterId::CLOSED_PERIOD;
    let going = before.iter().filter(is_open).filter(|id| !after.contains(id));
    let coming = after.iter().filter(is_open).filter(|id| !before.contains(id));
    let mut candidates: Vec<_> = going.flat_map(|old| coming.clone().map(|new| (*old, *new))).collect();
    let mut pairs = SmallVec::new();
    let distance = |(old, new): &(CounterId, CounterId)| old.distance(*new);
    while let Some(&(old, new)) = candidates.iter().min_by(|one, two| distance(one).total_cmp(&distance(two)))
    {
        candidates.retain(|(other_old, other_new)| *other_old != old && *other_new != new);
        pairs.push((old, new));
    }
    pairs
}

impl Handover {
    /// Longer than a rolling deploy, and than a request.
    const REMEMBERED_FOR: Micros = 3600 * 1_000_000;

    /// Whether `heir` must not start from `giver` again, now that they are taking turns.
    ///
    /// Windows know when permits were taken, so they can. A bucket or a calendar would fill a quicker limit anew each time.
    pub fn is_repeated(self, giver: CounterId, heir: CounterId, now: Micros) -> bool {
        let is_true = giver.sort() == heir.sort() && (giver.sort() == 0 || giver.period() <= heir.period());
        !is_true && self.heir == heir && self.is_remembered(giver, now)
    }

    /// Whether the heir must be settled too: for more if the giver `is_retired`, and for less if it got the grant.
    pub fn concerns(
        self,
        giver: CounterId,
        is_retired: bool,
        granted_at: Micros,
        is_more: bool,
        now: Micros,
    ) -> bool {
        self.is_remembered(giver, now)
            && if is_more { is_retired } else { (granted_at..granted_at + giver.period()).contains(&self.at) }
    }

    pub fn is_remembered(self, giver: CounterId, now: Micros) -> bool {
        now < self.at + giver.period().max(Self::REMEMBERED_FOR)
    }
}
