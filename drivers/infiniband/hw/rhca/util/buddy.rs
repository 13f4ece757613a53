// SPDX-License-Identifier: GPL-2.0

//! A buddy allocator, for runs of MTT segments. It takes no lock.

use super::bits::Bits;
use crate::prelude::*;

/// The free runs of one length.
struct Level {
    free: Bits,
    /// How many there are. It saves searching an empty level, which can be megabytes long.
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
            let level = Level {
                free: Bits::empty(runs)?,
                count: 0,
                lowest: 0,
            };
            levels.push(level, GFP_KERNEL)?;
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

    /// Returns the start of a run of `1 << order` numbers.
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
#[kunit_tests(rhca_buddy)]
mod tests {
    use super::*;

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
