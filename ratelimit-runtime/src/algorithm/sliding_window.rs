use smallvec::SmallVec;

use super::{Micros, Rule, stamp::Stamp};

/// Room for the default six segments and the one in progress, so that they allocate once.
const USUAL_SEGMENTS: usize = 7;

/// For each segment in which a key was granted permits: how many, and the time of the latest.
///
/// Dating a whole segment by its latest grant returns no permit early, and none more than a
/// segment late.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlidingWindow {
    /// Oldest first. No count is zero.
    segments: SmallVec<[Stamp; 1]>,
    used: u64,
}

impl SlidingWindow {
    #[inline]
    pub fn new(segments: SmallVec<[Stamp; 1]>) -> Self {
        let used = segments.iter().map(|segment| segment.count).sum();
        Self { segments, used }
    }

    #[inline]
    pub fn used(&self) -> u64 {
        self.used
    }

    #[inline]
    pub fn expire(&mut self, rule: &Rule, now: Micros) {
        while let Some(oldest) = self.segments.first()
            && now >= oldest.at + rule.window
        {
            self.used -= self.segments.remove(0).count;
        }
    }

    /// When at least `permits` of those in use will be back.
    pub fn returns_at(&self, rule: &Rule, permits: u64) -> Micros {
        let mut returned = 0;
        let enough = self.segments.iter().find(|segment| {
            returned += segment.count;
            returned >= permits
        });
        enough.map_or(0, |segment| segment.at + rule.window)
    }

    #[inline]
    pub fn spend(&mut self, rule: &Rule, now: Micros, permits: u64) {
        self.used += permits;
        match self.segments.last_mut() {
            Some(latest) if latest.at >= now - now % rule.segment => {
                latest.at = now;
                latest.count += permits;
            }
            _ => self.open_segment(now, permits),
        }
    }

    fn open_segment(&mut self, at: Micros, count: u64) {
        if self.segments.len() == 1 {
            self.segments.reserve_exact(USUAL_SEGMENTS - 1);
        }
        self.segments.push(Stamp { at, count });
    }

    /// If the grant's segment is gone, its permits are back already.
    pub fn refund(&mut self, rule: &Rule, granted_at: Micros, permits: u64) {
        let same_segment = |at: Micros| at >= granted_at && at / rule.segment == granted_at / rule.segment;
        if let Some(segment) = self.segments.iter_mut().find(|segment| same_segment(segment.at)) {
            let refunded = permits.min(segment.count);
            segment.count -= refunded;
            self.used -= refunded;
            self.segments.retain(|segment| segment.count > 0);
        }
    }

    #[inline]
    pub fn pack(&self) -> Option<u64> {
        match self.segments[..] {
            [] => Some(0),
            [only] => only.pack(),
            _ => None,
        }
    }

    #[inline]
    pub fn unpack(bits: u64) -> Self {
        match Stamp::unpack(bits) {
            Stamp { count: 0, .. } => Self::default(),
            only => Self::new(SmallVec::from_buf([only])),
        }
    }
}
