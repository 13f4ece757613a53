// SPDX-License-Identifier: GPL-2.0

//! Coherent DMA memory that is copied in and out, never borrowed.

mod block;
mod slots;

pub(crate) use block::Pool;
pub use slots::{Cursor, Fixed, Slot, Slots};

use crate::pci::Function;
use block::Block;
use kernel::{
    device::{Bound, Device},
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::Arc,
};

/// The largest contiguous piece that a buffer asks for: 256 KiB.
const MAX_BLOCK_SHIFT: usize = 18;
/// The page that devices count in, whatever the host's is.
const DEVICE_PAGE_SIZE: usize = 4096;

/// Zeroed coherent memory, made of contiguous blocks that are as large as the system can spare.
///
/// Offsets and lengths are multiples of four, and each aligned word is accessed whole. Dropping it
/// hands the memory to [`Function::dispose`].
pub struct Buffer {
    /// All but the last are `1 << shift` bytes long.
    blocks: KVVec<Block>,
    shift: usize,
    /// `None` if no device can have its address.
    function: Option<Arc<Function>>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(function) = &self.function {
            function.dispose(core::mem::take(&mut self.blocks));
        }
    }
}

impl Buffer {
    /// Allocates at least `size` bytes, aligned to 4 KiB: a share of a page if they fit in half of
    /// one, and otherwise whole pages.
    pub fn new(function: &Arc<Function>, size: usize) -> Result<Self> {
        Self::aligned(function, size, DEVICE_PAGE_SIZE)
    }

    /// The same with another alignment, which is a power of two up to a page.
    pub fn aligned(function: &Arc<Function>, size: usize, align: usize) -> Result<Self> {
        let mut buffer = Self::allocate(function.for_allocating()?, &function.pool, size, align)?;
        buffer.function = Some(function.clone());
        Ok(buffer)
    }

    fn allocate(
        device: &Device<Bound>,
        pool: &Arc<Pool>,
        size: usize,
        align: usize,
    ) -> Result<Self> {
        let (blocks, shift) = if size != 0 && size.max(align) <= PAGE_SIZE / 2 {
            let mut blocks = KVVec::with_capacity(1, GFP_KERNEL)?;
            blocks.push(pool.share(device, size.max(align))?, GFP_KERNEL)?;
            (blocks, PAGE_SHIFT)
        } else {
            let size = size.checked_next_multiple_of(PAGE_SIZE).ok_or(ENOMEM)?;
            (PAGE_SHIFT..=MAX_BLOCK_SHIFT)
                .rev()
                .filter(|&shift| shift == PAGE_SHIFT || size > 1 << (shift - 1))
                .find_map(|shift| Some((Self::whole_blocks(device, size, shift).ok()?, shift)))
                .ok_or(ENOMEM)?
        };
        Ok(Self {
            blocks,
            shift,
            function: None,
        })
    }

    /// The same for a test that has no device. Two tests must not call it at once.
    #[cfg(kunit)]
    pub fn for_test(size: usize) -> Result<Self> {
        with_stand_in(|device| {
            let size = size.next_multiple_of(PAGE_SIZE);
            Ok(Self {
                blocks: Self::whole_blocks(device, size, PAGE_SHIFT)?,
                shift: PAGE_SHIFT,
                function: None,
            })
        })
    }

    fn whole_blocks(device: &Device<Bound>, size: usize, shift: usize) -> Result<KVVec<Block>> {
        let mut blocks = KVVec::with_capacity(size.div_ceil(1 << shift), GFP_KERNEL)?;
        for start in (0..size).step_by(1 << shift) {
            let block = Block::whole(device, (size - start).min(1 << shift))?;
            blocks.push(block, GFP_KERNEL)?;
        }
        Ok(blocks)
    }

    /// Log2 of the size of the pages in which a device can be told of it: the host's, or its own
    /// size if that is less.
    pub fn page_shift(&self) -> u32 {
        let first = self.blocks.first().map_or(PAGE_SIZE, Block::len);
        first.min(PAGE_SIZE).trailing_zeros()
    }

    /// The DMA address and the length of each block, in order.
    pub fn blocks(&self) -> impl Iterator<Item = (u64, u64)> + '_ {
        self.blocks
            .iter()
            .map(|block| (block.dma_address(), block.len() as u64))
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.blocks.iter().map(Block::len).sum()
    }

    /// The DMA address of the byte at `offset`. The rest of its page, or of the buffer, follows it.
    pub fn dma_address(&self, offset: usize) -> Result<u64> {
        let (block, offset) = self.locate(offset)?;
        Ok(block.dma_address() + offset as u64)
    }

    /// The block that holds `offset`, and an offset that lies inside that block.
    #[inline]
    fn locate(&self, offset: usize) -> Result<(&Block, usize)> {
        let within = offset & ((1 << self.shift) - 1);
        let block = self.blocks.get(offset >> self.shift);
        Ok((
            block.filter(|block| within < block.len()).ok_or(EINVAL)?,
            within,
        ))
    }

    /// An aligned pointer to `count` values of `T`, all inside one block.
    #[inline]
    fn words<T>(&self, offset: usize, count: usize) -> Result<*mut T> {
        let (block, offset) = self.locate(offset)?;
        if offset % size_of::<T>() != 0 || count > (block.len() - offset) / size_of::<T>() {
            return Err(EINVAL);
        }
        Ok(block.start().wrapping_add(offset).cast())
    }

    /// Fills `bytes` from `offset`. The range must not cross a page boundary.
    #[inline(always)]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result {
        let words = self.words::<u32>(offset, bytes.len() / 4)?;
        for (i, chunk) in bytes.chunks_exact_mut(4).enumerate() {
            // SAFETY: `words` checked the range and the alignment. No reference to the memory
            // exists, and the kernel's memory model lets volatile accesses race.
            chunk.copy_from_slice(&unsafe { words.add(i).read_volatile() }.to_ne_bytes());
        }
        Ok(())
    }

    /// Writes `bytes` at `offset` in rising order, with zeros to fill the last word. The range
    /// must not cross a page boundary.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        let words = self.words::<u32>(offset, bytes.len().div_ceil(4))?;
        let store = |index: usize, chunk: &[u8]| {
            let word = core::array::from_fn(|byte| chunk.get(byte).copied().unwrap_or(0));
            // SAFETY: As in `read`. The index is that of a whole or a begun word of `bytes`.
            unsafe { words.add(index).write_volatile(u32::from_ne_bytes(word)) };
        };
        let whole = bytes.chunks_exact(4);
        let (count, rest) = (whole.len(), whole.remainder());
        whole
            .enumerate()
            .for_each(|(index, chunk)| store(index, chunk));
        if !rest.is_empty() {
            store(count, rest);
        }
        Ok(())
    }

    /// Writes eight aligned bytes with one store.
    #[inline]
    pub fn write64(&self, offset: usize, bytes: [u8; 8]) -> Result {
        let word = self.words::<u64>(offset, 1)?;
        // SAFETY: As in `read`.
        unsafe { word.write_volatile(u64::from_ne_bytes(bytes)) };
        Ok(())
    }
}

/// Runs `body` with a device that can be given any memory.
#[cfg(kunit)]
fn with_stand_in<T>(body: impl FnOnce(&Device<Bound>) -> Result<T>) -> Result<T> {
    let stand_in = kernel::faux::Registration::new(c"kext-dma-test", None)?;
    let device: &Device<Bound> = stand_in.as_ref().as_ref();
    let raw = core::ptr::from_ref(device)
        .cast_mut()
        .cast::<crate::bindings::device>();
    // SAFETY: `Device` is a transparent wrapper of `struct device`, and nobody else uses this one.
    unsafe { (*raw).coherent_dma_mask = u64::MAX };
    body(device)
}

#[cfg(kunit)]
#[kunit_tests(rhca_dma)]
mod tests {
    use super::*;

    const QUARTER: usize = PAGE_SIZE / 4;

    fn quarters(device: &Device<Bound>, pool: &Arc<Pool>, count: usize) -> Result<KVec<Buffer>> {
        let mut buffers = KVec::new();
        for _ in 0..count {
            buffers.push(Buffer::allocate(device, pool, 1, QUARTER)?, GFP_KERNEL)?;
        }
        Ok(buffers)
    }

    #[test]
    fn small_buffers_share_a_page_that_goes_with_the_last() -> Result {
        with_stand_in(|device| {
            let pool = Pool::new()?;
            let mut buffers = quarters(device, &pool, 5)?;
            assert_eq!(pool.count(), 2);
            let first = buffers[0].dma_address(0)?;
            assert_eq!(first % PAGE_SIZE as u64, 0);
            assert_eq!(buffers[3].dma_address(0)?, first + 3 * QUARTER as u64);
            assert_eq!(buffers[0].write(QUARTER - 4, &[0; 8]), Err(EINVAL));

            let half = Buffer::allocate(device, &pool, QUARTER + 1, 8)?;
            assert_eq!((half.size(), pool.count()), (2 * QUARTER, 3));
            let whole = Buffer::allocate(device, &pool, 2 * QUARTER + 1, 8)?;
            assert_eq!((whole.size(), pool.count()), (PAGE_SIZE, 3));

            drop(half);
            buffers.truncate(1);
            assert_eq!(pool.count(), 1);
            buffers.clear();
            assert_eq!(pool.count(), 0);
            Ok(())
        })
    }

    #[test]
    fn a_share_is_used_again_only_once_dropped_and_is_then_zero() -> Result {
        with_stand_in(|device| {
            let pool = Pool::new()?;
            let mut buffers = quarters(device, &pool, 4)?;
            for buffer in &buffers {
                buffer.write(QUARTER - 4, &[0xff; 4])?;
            }
            let mut last = buffers.pop().ok_or(EINVAL)?;
            let address = last.dma_address(0)?;
            // This is what a function keeps of a buffer that its device may still write to.
            let kept = core::mem::take(&mut last.blocks);
            drop(last);
            assert!(quarters(device, &pool, 1)?[0].dma_address(0)? != address);

            drop(kept);
            let (again, mut word) = (quarters(device, &pool, 1)?, [1; 4]);
            again[0].read(QUARTER - 4, &mut word)?;
            assert_eq!((again[0].dma_address(0)?, word), (address, [0; 4]));
            buffers[2].read(QUARTER - 4, &mut word)?;
            assert_eq!(word, [0xff; 4]);
            Ok(())
        })
    }
}
