// SPDX-License-Identifier: GPL-2.0

//! Coherent DMA memory that is copied in and out, never borrowed.

use crate::pci::Function;
use kernel::{
    device::{Bound, Device},
    dma::{attrs::DMA_ATTR_NO_WARN, Coherent},
    page::PAGE_SHIFT,
    prelude::*,
    sync::Arc,
};

/// The largest contiguous piece that a buffer asks for: 256 KiB.
const MAX_BLOCK_SHIFT: usize = 18;

/// Zeroed coherent memory, made of contiguous blocks that are as large as the system can spare.
///
/// Offsets and lengths are multiples of four, and each aligned word is accessed whole. Dropping it
/// hands the memory to [`Function::dispose`].
///
/// # Invariants
///
/// Every block starts on a page boundary.
pub struct Buffer {
    /// All but the last are `1 << shift` bytes long.
    blocks: KVVec<Coherent<[u8]>>,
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
    /// Allocates `size` bytes, rounded up to whole pages.
    pub fn new(function: &Arc<Function>, size: usize) -> Result<Self> {
        let size = size.checked_next_multiple_of(1 << PAGE_SHIFT);
        let (size, device) = (size.ok_or(ENOMEM)?, function.for_allocating()?);
        (PAGE_SHIFT..=MAX_BLOCK_SHIFT)
            .rev()
            .filter(|&shift| shift == PAGE_SHIFT || size > 1 << (shift - 1))
            .find_map(|shift| Some((Self::allocate(device, size, shift).ok()?, shift)))
            // INVARIANT: The DMA API aligns coherent memory to at least a page.
            .map(|(blocks, shift)| Self {
                blocks,
                shift,
                function: Some(function.clone()),
            })
            .ok_or(ENOMEM)
    }

    /// The same for a test that has no device. Two tests must not call it at once.
    #[cfg(kunit)]
    pub fn for_test(size: usize) -> Result<Self> {
        let stand_in = kernel::faux::Registration::new(c"kext-dma-test", None)?;
        let device: &Device<Bound> = stand_in.as_ref().as_ref();
        let raw = core::ptr::from_ref(device)
            .cast_mut()
            .cast::<crate::bindings::device>();
        // SAFETY: `Device` is a transparent wrapper of `struct device`, and nobody else uses this one.
        unsafe { (*raw).coherent_dma_mask = u64::MAX };
        Ok(Self {
            blocks: Self::allocate(device, size.next_multiple_of(1 << PAGE_SHIFT), PAGE_SHIFT)?,
            shift: PAGE_SHIFT,
            function: None,
        })
    }

    fn allocate(
        device: &Device<Bound>,
        size: usize,
        shift: usize,
    ) -> Result<KVVec<Coherent<[u8]>>> {
        let mut blocks = KVVec::with_capacity(size.div_ceil(1 << shift), GFP_KERNEL)?;
        for start in (0..size).step_by(1 << shift) {
            let block = Coherent::zeroed_slice_with_attrs(
                device,
                (size - start).min(1 << shift),
                GFP_KERNEL | __GFP_NOWARN,
                DMA_ATTR_NO_WARN,
            )?;
            blocks.push(block, GFP_KERNEL)?;
        }
        Ok(blocks)
    }

    /// The DMA address and the length of each block, in order.
    pub fn blocks(&self) -> impl Iterator<Item = (u64, u64)> + '_ {
        self.blocks
            .iter()
            .map(|block| (block.dma_address(), block.len() as u64))
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.blocks.iter().map(Coherent::len).sum()
    }

    /// The DMA address of the byte at `offset`. The rest of its page follows it.
    pub fn dma_address(&self, offset: usize) -> Result<u64> {
        let (block, offset) = self.locate(offset)?;
        Ok(block.dma_address() + offset as u64)
    }

    /// The block that holds `offset`, and an offset that lies inside that block.
    #[inline]
    fn locate(&self, offset: usize) -> Result<(&Coherent<[u8]>, usize)> {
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
        Ok(block.as_mut_ptr().cast::<u8>().wrapping_add(offset).cast())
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
