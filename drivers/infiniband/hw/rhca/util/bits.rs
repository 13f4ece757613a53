// SPDX-License-Identifier: GPL-2.0

//! The bitmap of the number allocators.
//!
//! `kernel::bitmap::BitmapVec` needs contiguous memory, and cannot test one bit. These bitmaps reach
//! megabytes, and a card must start again on a machine whose memory is fragmented.

use crate::prelude::*;

pub(super) struct Bits(KVVec<u64>);

impl Bits {
    pub(super) fn empty(len: u32) -> Result<Self> {
        let words = len.div_ceil(u64::BITS) as usize;
        Ok(Self(KVVec::from_elem(0, words, GFP_KERNEL)?))
    }

    /// Sets or clears bit `number`, and returns its old value.
    pub(super) fn replace(&mut self, number: u32, value: bool) -> bool {
        let Some(word) = self.0.get_mut((number / u64::BITS) as usize) else {
            return false;
        };
        let bit = 1 << (number % u64::BITS);
        let was_set = *word & bit != 0;
        *word = if value { *word | bit } else { *word & !bit };
        was_set
    }

    /// The first bit from `start` on that has this `value`.
    pub(super) fn find(&self, start: u32, value: bool) -> Option<u32> {
        let first = start / u64::BITS;
        let words = self.0.get(first as usize..)?.iter();
        words.zip(first..).find_map(|(&word, index)| {
            let mut matches = if value { word } else { !word };
            if index == first {
                matches &= u64::MAX << (start % u64::BITS);
            }
            (matches != 0).then(|| index * u64::BITS + matches.trailing_zeros())
        })
    }
}
