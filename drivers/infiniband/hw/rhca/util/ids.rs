// SPDX-License-Identifier: GPL-2.0

//! The allocator of object numbers. It takes no lock.

use super::bits::Bits;
use crate::prelude::*;
use core::ops::Range;

/// Hands out numbers round-robin, so that a late packet or event is unlikely to reach a new object.
pub(crate) struct Ids {
    used: Bits,
    range: Range<u32>,
    next: u32,
    /// How often the search has wrapped around.
    wraps: u32,
    count: u32,
    keep_low: bool,
}

/// With [`Ids::keep_low`], the search may wrap around at each multiple of this.
const WRAP_STEP: u32 = 256;

impl Ids {
    pub(crate) fn new(range: Range<u32>) -> Result<Self> {
        Ok(Self {
            used: Bits::empty(range.end)?,
            next: range.start,
            range,
            wraps: 0,
            count: 0,
            keep_low: false,
        })
    }

    /// Makes the search wrap around at the next multiple of [`WRAP_STEP`], if fewer than half of the
    /// numbers that it has passed are in use.
    pub(crate) fn keep_low(&mut self) {
        self.keep_low = true;
    }

    /// Returns a number, and a tag that differs from the one that it had last time.
    pub(crate) fn alloc(&mut self) -> Result<(u32, u32)> {
        let end = self.range.end;
        let free = |start| self.used.find(start, false).filter(|&id| id < end);
        let sparse = self.keep_low && self.count < self.next.saturating_sub(self.range.start) / 2;
        let id = free(self.next)
            .filter(|id| !sparse || id / WRAP_STEP == (self.next - 1) / WRAP_STEP)
            .or_else(|| free(self.range.start))
            .ok_or(ENOMEM)?;
        if id < self.next {
            self.wraps = self.wraps.wrapping_add(1);
        }
        self.used.replace(id, true);
        self.count += 1;
        self.next = id + 1;
        Ok((id, self.wraps))
    }

    /// Takes the lowest `count` free numbers in a row whose first is a multiple of `align`, and
    /// returns that one.
    pub(crate) fn alloc_run(&mut self, count: u32, align: u32) -> Result<u32> {
        let mut from = self.range.start;
        loop {
            let first = self.used.find(from, false);
            let first = first.and_then(|free| free.checked_next_multiple_of(align));
            let first = first.ok_or(ENOMEM)?;
            let end = first.checked_add(count);
            let end = end.filter(|&end| end <= self.range.end).ok_or(ENOMEM)?;
            match self.used.find(first, true).filter(|&used| used < end) {
                Some(used) => from = used,
                None => {
                    (first..end).for_each(|id| _ = self.used.replace(id, true));
                    self.count += count;
                    return Ok(first);
                }
            }
        }
    }

    /// The same for numbers that are never freed, and do not count as used.
    #[cfg(ethernet)]
    pub(crate) fn set_aside(&mut self, count: u32) -> Result<u32> {
        self.alloc_run(count, count)
            .inspect(|_| self.count -= count)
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

#[cfg(kunit)]
#[kunit_tests(rhca_ids)]
mod tests {
    use super::*;

    #[test]
    fn low_numbers_wrap_early_unless_they_are_crowded() -> Result {
        let mut ids = Ids::new(8..1024)?;
        ids.keep_low();
        for turn in 0..1000 {
            let (id, wraps) = ids.alloc()?;
            assert_eq!((id, wraps), (8 + turn % 248, turn / 248));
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
    fn a_run_is_aligned_and_passes_over_used_ids() -> Result {
        let mut ids = Ids::new(7..22)?;
        (7..=9).try_for_each(|_| ids.alloc().map(drop))?;
        ids.free(8);
        assert_eq!(ids.alloc_run(3, 4), Ok(12));
        assert_eq!(ids.alloc_run(1, 4), Ok(8));
        assert_eq!(ids.alloc_run(4, 4), Ok(16));
        assert_eq!((ids.alloc_run(3, 4), ids.used()), (Err(ENOMEM), 10));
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
}
