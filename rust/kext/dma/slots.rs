// SPDX-License-Identifier: GPL-2.0

//! Parts of a [`Buffer`] that are checked once, when a queue is made, so that finding one takes a few
//! instructions and an access at a constant offset takes one.
//!
//! Each has a parameter `T`, which only says how long its slots are at least.

use super::Buffer;
use core::marker::PhantomData;
use kernel::{
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::Arc,
};

const WORD: usize = size_of::<u32>();
const WIDE: usize = size_of::<u64>();

/// The address of `len` bytes at `offset`, which is aligned to [`WIDE`].
fn address(memory: &Buffer, offset: usize, len: usize) -> Result<*mut u8> {
    Ok(memory.words::<u64>(offset, len.div_ceil(WIDE))?.cast())
}

/// Contiguous DMA memory. Offsets and lengths are multiples of four, and each word is accessed whole.
///
/// # Invariants
///
/// `start` is aligned to [`WIDE`], and has `len` bytes of coherent memory during `'a`. That is at least
/// the size of `T`, and a multiple of [`WIDE`].
pub struct Slot<'a, T> {
    start: *mut u8,
    len: usize,
    _memory: PhantomData<&'a T>,
}

impl<T> Clone for Slot<'_, T> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Slot<'_, T> {}

impl<T> Slot<'_, T> {
    /// # Safety
    ///
    /// The invariants hold.
    #[inline(always)]
    unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self {
            start,
            len,
            _memory: PhantomData,
        }
    }

    /// Whether its size is at least `end`.
    #[inline(always)]
    pub fn reaches(self, end: usize) -> bool {
        end <= size_of::<T>() || end <= self.len
    }

    /// The aligned address of `len` bytes, and of the rest of their last word.
    #[inline(always)]
    fn address(self, offset: usize, len: usize) -> Result<*mut u8> {
        match offset.checked_add(len) {
            Some(end) if offset % WORD == 0 && self.reaches(end) => {
                Ok(self.start.wrapping_add(offset))
            }
            _ => Err(EINVAL),
        }
    }

    /// Fills `bytes` from `offset`.
    #[inline(always)]
    pub fn read(self, offset: usize, bytes: &mut [u8]) -> Result {
        let words = self.address(offset, bytes.len())?.cast::<u32>();
        for (index, chunk) in bytes.chunks_exact_mut(WORD).enumerate() {
            // SAFETY: `address` checked the range and the alignment. No reference to the memory
            // exists, and the kernel's memory model lets volatile accesses race.
            chunk.copy_from_slice(&unsafe { words.add(index).read_volatile() }.to_ne_bytes());
        }
        Ok(())
    }

    /// Writes `bytes` at `offset` in rising order, with zeros to fill the last word. If `offset` is a
    /// multiple of eight, so many bytes go in each store.
    #[inline(always)]
    pub fn write(self, offset: usize, mut bytes: &[u8]) -> Result {
        let mut to = self.address(offset, bytes.len())?;
        // SAFETY: As in `read`. `to` moves on by what has been taken from `bytes`.
        unsafe {
            while let Some((first, rest)) = bytes.split_first_chunk().filter(|_| offset % WIDE == 0)
            {
                to.cast::<u64>().write_volatile(u64::from_ne_bytes(*first));
                (to, bytes) = (to.add(WIDE), rest);
            }
            while let Some((first, rest)) = bytes.split_first_chunk() {
                to.cast::<u32>().write_volatile(u32::from_ne_bytes(*first));
                (to, bytes) = (to.add(WORD), rest);
            }
            if !bytes.is_empty() {
                let word = core::array::from_fn(|byte| bytes.get(byte).copied().unwrap_or(0));
                to.cast::<u32>().write_volatile(u32::from_ne_bytes(word));
            }
        }
        Ok(())
    }
}

/// One slot of the size of `T`.
///
/// # Invariants
///
/// `start` is that of such a [`Slot`] in `_memory`.
pub struct Fixed<T> {
    start: *mut u8,
    _memory: Arc<Buffer>,
    _size: PhantomData<fn() -> T>,
}

// SAFETY: The pointer leads into a `Buffer`, which any threads can use at once.
unsafe impl<T> Send for Fixed<T> {}

// SAFETY: As for `Send`.
unsafe impl<T> Sync for Fixed<T> {}

impl<T> Fixed<T> {
    /// The slot at `offset`, which is a multiple of eight. It must lie within a page.
    pub fn new(memory: &Arc<Buffer>, offset: usize) -> Result<Self> {
        Ok(Self {
            start: address(memory, offset, size_of::<T>())?,
            _memory: memory.clone(),
            _size: PhantomData,
        })
    }

    /// Its memory.
    #[inline(always)]
    pub fn slot(&self) -> Slot<'_, T> {
        // SAFETY: By the type invariant. `address` checked whole wide words.
        unsafe { Slot::new(self.start, size_of::<T>().next_multiple_of(WIDE)) }
    }
}

/// A ring of slots, which are named by a counter that wraps.
///
/// # Invariants
///
/// For any counter, `pages` has the page of its [`Self::offset`]. That entry plus the offset is the start
/// of a [`Slot`] of `len` bytes in `_memory`.
pub struct Slots<T> {
    pages: KVVec<*mut u8>,
    stride: u32,
    /// One less than the bytes of a pass.
    mask: u32,
    first: u32,
    len: usize,
    _memory: Arc<Buffer>,
    _size: PhantomData<fn() -> T>,
}

// SAFETY: The pointers lead into a `Buffer`, which any threads can use at once.
unsafe impl<T> Send for Slots<T> {}

// SAFETY: As for `Send`.
unsafe impl<T> Sync for Slots<T> {}

impl<T> Slots<T> {
    /// So many slots, `stride` bytes apart, from offset `first` on. Each ends at a multiple of `stride`.
    /// That and `count` are powers of two, and it is at most a page.
    pub fn new(memory: &Arc<Buffer>, first: u32, count: u32, stride: u32) -> Result<Self> {
        let is_sound =
            count.is_power_of_two() && stride.is_power_of_two() && stride as usize <= PAGE_SIZE;
        let size = count
            .checked_mul(stride)
            .filter(|_| is_sound)
            .ok_or(EINVAL)?;
        let skipped = first & (stride - 1);
        let end = (first - skipped).checked_add(size).ok_or(EINVAL)? as usize;
        let len = (stride - skipped) as usize;
        if len < size_of::<T>() || len % WIDE != 0 {
            return Err(EINVAL);
        }
        let mut pages = KVVec::with_capacity(end.div_ceil(PAGE_SIZE), GFP_KERNEL)?;
        for page in (0..end).step_by(PAGE_SIZE) {
            // INVARIANT: No slot crosses a multiple of `stride`, and so none leaves its page.
            let start = address(memory, page, PAGE_SIZE.min(end - page))?;
            pages.push(start.wrapping_sub(page), GFP_KERNEL)?;
        }
        Ok(Self {
            pages,
            stride,
            mask: size - 1,
            first,
            len,
            _memory: memory.clone(),
            _size: PhantomData,
        })
    }

    /// Where slot `counter` lies in the buffer.
    #[inline(always)]
    pub fn offset(&self, counter: u32) -> u32 {
        (counter.wrapping_mul(self.stride) & self.mask).wrapping_add(self.first)
    }

    /// Its memory.
    #[inline(always)]
    pub fn at(&self, counter: u32) -> Slot<'_, T> {
        let offset = self.offset(counter) as usize;
        // SAFETY: By the type invariant.
        unsafe {
            Slot::new(
                self.pages
                    .get_unchecked(offset >> PAGE_SHIFT)
                    .wrapping_add(offset),
                self.len,
            )
        }
    }
}

/// A place in [`Slots`] that is looked at more often than it moves.
///
/// # Invariants
///
/// `start` is that of slot `counter`.
pub struct Cursor<T> {
    start: *mut u8,
    counter: u32,
    /// A slot whose counter has one of these bits follows the one before it in memory.
    run_mask: u32,
    slots: Slots<T>,
}

// SAFETY: The pointer leads into `slots`.
unsafe impl<T> Send for Cursor<T> {}

impl<T> Cursor<T> {
    /// It stands at slot 0.
    pub fn new(slots: Slots<T>) -> Self {
        let starts_page = slots.first < slots.stride;
        let run = slots.mask.min(PAGE_SIZE as u32 - 1) >> slots.stride.trailing_zeros();
        Self {
            start: slots.at(0).start,
            counter: 0,
            run_mask: if starts_page { run } else { 0 },
            slots,
        }
    }

    /// The whole ring.
    pub fn slots(&self) -> &Slots<T> {
        &self.slots
    }

    /// Where it stands.
    #[inline(always)]
    pub fn counter(&self) -> u32 {
        self.counter
    }

    /// The slot there.
    #[inline(always)]
    pub fn slot(&self) -> Slot<'_, T> {
        // SAFETY: By the type invariant.
        unsafe { Slot::new(self.start, self.slots.len) }
    }

    /// Moves to the next slot.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.counter = self.counter.wrapping_add(1);
        self.start = match self.counter & self.run_mask {
            0 => self.slots.at(self.counter).start,
            _ => self.start.wrapping_add(self.slots.stride as usize),
        };
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_slots)]
mod tests {
    use super::*;

    type Sixteen = Slots<[u8; 16]>;

    #[test]
    fn a_slot_is_found_in_any_page_and_any_pass_and_has_an_end() -> Result {
        let memory = Arc::new(Buffer::for_test(3 * PAGE_SIZE)?, GFP_KERNEL)?;
        let count = PAGE_SIZE as u32 / 32;
        let slots = Sixteen::new(&memory, 64 + 32, count, 64)?;
        for counter in [0, 1, count / 2, count - 1, count + 2, u32::MAX] {
            let mut found = [0; 8];
            slots.at(counter).write(24, &[counter as u8, 1, 2, 3, 4])?;
            memory.read(96 + 64 * (counter % count) as usize + 24, &mut found)?;
            assert_eq!(found, [counter as u8, 1, 2, 3, 4, 0, 0, 0]);
        }
        for (offset, len) in [(28, 5), (32, 1), (2, 4), (usize::MAX - 3, 8)] {
            assert!(slots.at(0).write(offset, &[0; 8][..len]).is_err());
        }
        Ok(())
    }

    #[test]
    fn a_cursor_visits_every_slot_in_order() -> Result {
        let memory = Arc::new(Buffer::for_test(3 * PAGE_SIZE)?, GFP_KERNEL)?;
        let many = PAGE_SIZE as u32 / 32;
        for (first, count) in [(0, 1), (0, 4), (32, many), (64, many)] {
            let mut cursor = Cursor::new(Sixteen::new(&memory, first, count, 64)?);
            for counter in 0..3 * count {
                assert_eq!(cursor.slot().start, cursor.slots().at(counter).start);
                cursor.advance();
            }
        }
        Ok(())
    }

    #[test]
    fn slots_that_do_not_fit_are_refused() -> Result {
        let memory = Arc::new(Buffer::for_test(PAGE_SIZE)?, GFP_KERNEL)?;
        let all = PAGE_SIZE as u32 / 16;
        assert!(Sixteen::new(&memory, 0, all, 16).is_ok());
        for (first, count, stride) in [
            (16, all, 16),
            (0, 3, 16),
            (0, 0, 16),
            (0, 2, 8),
            (24, 2, 32),
            (4, 2, 32),
            (0, 1 << 31, 16),
        ] {
            assert!(Sixteen::new(&memory, first, count, stride).is_err());
        }
        Ok(())
    }
}
