use super::{Micros, PACKED_BITS};

/// Leaves 50 bits for the time, which is 35 years...
const COUNT_BITS: u32 = 12;
/// ...from the start of 2025.
const EPOCH: Micros = 1_735_689_600_000_000;

/// A number of permits that all come back one window after `at`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub at: Micros,
    pub count: u64,
}

impl Stamp {
    #[inline]
    pub fn pack(self) -> Option<u64> {
        let at = self.at.wrapping_sub(EPOCH);
        (self.count >> COUNT_BITS == 0 && at >> (PACKED_BITS - COUNT_BITS) == 0)
            .then_some(at << COUNT_BITS | self.count)
    }

    #[inline]
    pub fn unpack(bits: u64) -> Self {
        Self { at: (bits >> COUNT_BITS) + EPOCH, count: bits & ((1 << COUNT_BITS) - 1) }
    }
}
