// SPDX-License-Identifier: GPL-2.0

//! Allocators of numbers. They take no lock.

use kernel::prelude::*;

/// A set of numbers. Large ones need not be contiguous in memory.
struct Bits(KVVec<u64>);

impl Bits {
    fn empty(len: u32) -> Result<Self> {
        Ok(Self(KVVec::from_elem(
            0,
            len.div_ceil(64) as usize,
            GFP_KERNEL,
        )?))
    }

    /// Puts `number` in or out. Returns whether it was in.
    fn replace(&mut self, number: u32, member: bool) -> bool {
        let (bit, Some(word)) = (1 << (number % 64), self.0.get_mut(number as usize / 64)) else {
            return false;
        };
        let was = *word & bit != 0;
        *word = if member { *word | bit } else { *word & !bit };
        was
    }

    /// The first number from `start` on that is in the set, or that is not.
    fn find(&self, start: u32, member: bool) -> Option<u32> {
        let first = start as usize / 64;
        self.0
            .get(first..)?
            .iter()
            .zip(first..)
            .find_map(|(&word, index)| {
                let word = if member { word } else { !word };
                let word = if index == first {
                    word & (u64::MAX << (start % 64))
                } else {
                    word
                };
                (word != 0).then(|| index as u32 * 64 + word.trailing_zeros())
            })
    }
}

/// Hands out numbers in turn, so that a freed one rests for as long as it can.
pub(crate) struct Ids {
    used: Bits,
    range: core::ops::Range<u32>,
    next: u32,
    /// How often the numbers have come round.
    laps: u32,
    count: u32,
    keep_low: bool,
}

/// The steps in which numbers that are kept low spread.
const STRETCH: u32 = 256;

impl Ids {
    pub(crate) fn new(range: core::ops::Range<u32>) -> Result<Self> {
        Ok(Self {
            used: Bits::empty(range.end)?,
            next: range.start,
            range,
            laps: 0,
            count: 0,
            keep_low: false,
        })
    }

    /// Makes the numbers come round at the end of a stretch, while most before it are free.
    pub(crate) fn keep_low(&mut self) {
        self.keep_low = true;
    }

    /// Gives a number, and a count that differs from the last time that it was given.
    pub(crate) fn alloc(&mut self) -> Result<(u32, u32)> {
        let free = |start| {
            self.used
                .find(start, false)
                .filter(|&id| id < self.range.end)
        };
        let sparse = self.keep_low && self.count < self.next.saturating_sub(self.range.start) / 2;
        let id = free(self.next)
            .filter(|id| !sparse || id / STRETCH == (self.next - 1) / STRETCH)
            .or_else(|| free(self.range.start))
            .ok_or(ENOMEM)?;
        if id < self.next {
            self.laps = self.laps.wrapping_add(1);
        }
        self.used.replace(id, true);
        self.count += 1;
        self.next = id + 1;
        Ok((id, self.laps))
    }

    /// Takes a number below those that are handed out.
    pub(crate) fn take(&mut self, id: u32) -> Result {
        match id >= self.range.start || self.used.replace(id, true) {
            true => Err(EBUSY),
            false => Ok(()),
        }
    }

    pub(crate) fn free(&mut self, id: u32) {
        if self.used.replace(id, false) && id >= self.range.start {
            self.count -= 1;
        }
    }

    pub(crate) fn used(&self) -> u32 {
        self.count
    }

    /// Frees a number, and hands out the lowest free one next. That keeps the used ones dense.
    pub(crate) fn free_and_rewind(&mut self, id: u32) {
        self.free(id);
        self.next = self.next.min(id.max(self.range.start));
    }
}

/// The free runs of one length.
struct Level {
    free: Bits,
    /// How many there are. A level is empty half of the time, and megabytes long.
    count: u32,
    /// No run below this one is free.
    lowest: u32,
}

impl Level {
    fn put(&mut self, run: u32) {
        self.lowest = match self.count {
            0 => run,
            _ => self.lowest.min(run),
        };
        self.count += u32::from(!self.free.replace(run, true));
    }

    /// Returns whether `run` was free.
    fn take(&mut self, run: u32) -> bool {
        let was_free = self.free.replace(run, false);
        self.count -= u32::from(was_free);
        was_free
    }

    fn take_lowest(&mut self) -> Option<u32> {
        if self.count == 0 {
            return None;
        }
        self.lowest = self.free.find(self.lowest, true)?;
        self.take(self.lowest).then_some(self.lowest)
    }
}

/// Hands out runs that are a power of two long, and aligned to their length.
pub(crate) struct Buddy(KVec<Level>);

impl Buddy {
    /// Manages `1 << order` numbers.
    pub(crate) fn new(order: u32) -> Result<Self> {
        let mut levels = KVec::new();
        for runs in (0..=order).rev() {
            let runs = 1u32.checked_shl(runs).ok_or(EINVAL)?;
            levels.push(
                Level {
                    free: Bits::empty(runs)?,
                    count: 0,
                    lowest: 0,
                },
                GFP_KERNEL,
            )?;
        }
        let mut buddy = Self(levels);
        buddy.free(0, order);
        Ok(buddy)
    }

    /// How many numbers are free.
    pub(crate) fn available(&self) -> u32 {
        let levels = self.0.iter().zip(0..);
        levels.map(|(level, order)| level.count << order).sum()
    }

    /// Gives the start of a run of `1 << order` numbers.
    pub(crate) fn alloc(&mut self, order: u32) -> Result<u32> {
        let levels = self.0.get_mut(order as usize..).ok_or(ENOMEM)?;
        let (above, mut run) = levels
            .iter_mut()
            .enumerate()
            .find_map(|(above, level)| Some((above, level.take_lowest()?)))
            .ok_or(ENOMEM)?;
        for level in levels.iter_mut().take(above).rev() {
            run *= 2;
            level.put(run + 1);
        }
        Ok(run << order)
    }

    pub(crate) fn free(&mut self, start: u32, order: u32) {
        let mut run = start.checked_shr(order).unwrap_or(0);
        for level in self.0.iter_mut().skip(order as usize) {
            // The top level's one run has no buddy that could be free.
            if !level.take(run ^ 1) {
                level.put(run);
                return;
            }
            run /= 2;
        }
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_alloc)]
mod tests {
    use super::*;

    #[test]
    fn low_numbers_rest_and_spread_only_when_crowded() -> Result {
        let mut ids = Ids::new(8..1024)?;
        ids.keep_low();
        for turn in 0..1000 {
            let (id, laps) = ids.alloc()?;
            assert_eq!((id, laps), (8 + turn % 248, turn / 248));
            ids.free(id);
        }
        (8..1024).try_for_each(|_| ids.alloc().map(drop))?;
        assert_eq!((ids.used(), ids.alloc()), (1016, Err(ENOMEM)));
        Ok(())
    }

    #[test]
    fn ids_come_in_turn_and_run_out() -> Result {
        let mut ids = Ids::new(62..67)?;
        assert_eq!(ids.alloc()?, (62, 0));
        ids.free(62);
        for id in 63..67 {
            assert_eq!(ids.alloc()?, (id, 0));
        }
        assert_eq!(ids.alloc()?, (62, 1));
        assert_eq!(ids.alloc().err(), Some(ENOMEM));
        ids.free(62);
        assert_eq!(ids.alloc()?, (62, 2));
        Ok(())
    }

    #[test]
    fn a_reserved_id_is_taken_once() -> Result {
        let mut ids = Ids::new(8..16)?;
        ids.take(3)?;
        assert_eq!(ids.take(3).err(), Some(EBUSY));
        assert_eq!(ids.take(8).err(), Some(EBUSY));
        ids.free(3);
        assert_eq!(ids.alloc()?.0, 8);
        ids.take(3)
    }

    #[test]
    fn rewinding_keeps_ids_dense() -> Result {
        let mut ids = Ids::new(0..100)?;
        let (first, _second) = (ids.alloc()?.0, ids.alloc()?);
        ids.free_and_rewind(first);
        assert_eq!([ids.alloc()?.0, ids.alloc()?.0], [0, 2]);
        Ok(())
    }

    #[test]
    fn runs_are_aligned_and_merge_again() -> Result {
        let mut buddy = Buddy::new(8)?;
        let runs = [(0, 0), (8, 3), (1, 0), (128, 7), (2, 1), (64, 6)];
        for (start, order) in runs {
            assert_eq!(buddy.alloc(order)?, start);
        }
        assert_eq!(buddy.alloc(6).err(), Some(ENOMEM));
        assert_eq!(buddy.available(), 256 - 204);
        for (start, order) in runs {
            buddy.free(start, order);
        }
        assert_eq!(buddy.available(), 256);
        assert_eq!(buddy.alloc(8)?, 0);
        assert_eq!(buddy.alloc(0).err(), Some(ENOMEM));
        Ok(())
    }

    #[test]
    fn every_number_can_be_had_and_no_absurd_run() -> Result {
        let mut buddy = Buddy::new(8)?;
        for order in [9, 32, u32::MAX] {
            assert_eq!(buddy.alloc(order).err(), Some(ENOMEM));
        }
        for start in 0..256 {
            assert_eq!(buddy.alloc(0)?, start);
        }
        buddy.free(77, 0);
        assert_eq!(buddy.alloc(0)?, 77);
        Ok(())
    }
}
