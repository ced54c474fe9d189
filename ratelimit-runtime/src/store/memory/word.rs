use crate::algorithm::PACKED_BITS;

const REFUSED: u64 = 1 << PACKED_BITS;
const CELL: u64 = REFUSED << 1;

/// All that the table holds beside a key: a [`Stored`] in eight bytes, which need no padding.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(super) struct Word(u64);

#[derive(Clone, Copy)]
pub(super) enum Stored {
    /// Usage under the shard's rule.
    Packed { bits: u64, refused: bool },
    /// An index into the shard's cells.
    Cell(usize),
}

impl Word {
    #[inline]
    pub fn new(stored: Stored) -> Self {
        Self(match stored {
            Stored::Packed { bits, refused } => bits | if refused { REFUSED } else { 0 },
            Stored::Cell(index) => CELL | index as u64,
        })
    }

    /// For a word that is packed.
    #[inline]
    pub fn set_bits(&mut self, bits: u64) {
        self.0 = self.0 & REFUSED | bits;
    }

    /// For a word that is packed.
    #[inline]
    pub fn mark_refused(&mut self) {
        self.0 |= REFUSED;
    }

    #[inline]
    pub fn cell(self) -> Option<usize> {
        if let Stored::Cell(index) = self.get() { Some(index) } else { None }
    }

    #[inline]
    pub fn get(self) -> Stored {
        if self.0 & CELL == 0 {
            Stored::Packed { bits: self.0 & !REFUSED, refused: self.0 & REFUSED != 0 }
        } else {
            Stored::Cell((self.0 & !CELL) as usize)
        }
    }
}
