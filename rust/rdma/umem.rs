// SPDX-License-Identifier: GPL-2.0

//! Pinned and DMA-mapped user memory.

use crate::{bindings, mr::Access};
use core::{marker::PhantomData, ops::Range, ptr::NonNull};
use kernel::{error::from_err_ptr, prelude::*};

/// Pins the calling process's memory for a device.
///
/// # Invariants
///
/// `device` is alive during `'a`.
#[derive(Clone, Copy)]
pub struct Pinner<'a> {
    device: *mut bindings::ib_device,
    _call: PhantomData<&'a ()>,
}

impl Pinner<'_> {
    /// # Safety
    ///
    /// `device` outlives the result.
    pub(crate) unsafe fn new(device: *mut bindings::ib_device) -> Self {
        Self {
            device,
            _call: PhantomData,
        }
    }

    /// Pins `len` bytes at `address`, and counts them against the locked-memory limit.
    pub fn pin(self, address: u64, len: u64, access: Access) -> Result<Umem> {
        let (address, len) = (address.try_into()?, len.try_into()?);
        // SAFETY: The device is alive. The core checks the range.
        let raw = unsafe { bindings::ib_umem_get_va(self.device, address, len, access.0) };
        let raw = NonNull::new(from_err_ptr(raw)?).ok_or(EINVAL)?;
        // SAFETY: The device is alive.
        unsafe { bindings::get_device(crate::device::generic(self.device)) };
        Ok(Umem(raw))
    }
}

/// Pinned user memory.
///
/// # Invariants
///
/// The pointer is to a `struct ib_umem` that this value owns, along with a reference to its device.
pub struct Umem(NonNull<bindings::ib_umem>);

// SAFETY: The memory can be released from any thread.
unsafe impl Send for Umem {}

// SAFETY: Shared references only read the structure.
unsafe impl Sync for Umem {}

impl Umem {
    /// Whether the device may write to the memory.
    pub fn is_writable(&self) -> bool {
        // SAFETY: By the type invariant.
        unsafe { self.0.as_ref() }.writable() != 0
    }

    /// Splits the memory into the largest pages that can show it at `iova`. `sizes` has a bit for
    /// each size that the device supports.
    pub fn pages(&mut self, sizes: usize, iova: u64) -> Result<Pages<'_>> {
        let raw = self.0.as_ptr();
        // SAFETY: By the type invariant. The call stores `iova`, and we have the only reference.
        let size = unsafe { bindings::ib_umem_find_best_pgsz(raw, sizes, iova) };
        if size == 0 {
            return Err(EINVAL);
        }
        // SAFETY: By the type invariant, and `size` is a power of two.
        let (left, first, table) = unsafe {
            (
                bindings::ib_umem_num_dma_blocks(raw, size),
                bindings::ib_umem_start_dma_addr(raw),
                &(*raw).sgt_append.sgt,
            )
        };
        // INVARIANT: That many entries of the table are mapped.
        let mut pages = Pages {
            entry: table.sgl,
            entries: table.nents,
            run: 0..0,
            size: size as u64,
            left,
            _umem: PhantomData,
        };
        pages.next_run().ok_or(EINVAL)?;
        pages.run.start = first & !(pages.size - 1);
        Ok(pages)
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe {
            let device = self.0.as_ref().ibdev;
            bindings::ib_umem_release(self.0.as_ptr());
            bindings::put_device(crate::device::generic(device));
        }
    }
}

/// The DMA addresses of the pages of a [`Umem`]. Within a contiguous run they cost only a sum.
///
/// # Invariants
///
/// `entries` mapped entries of the borrowed memory's scatterlist start at `entry`.
pub struct Pages<'a> {
    entry: *mut bindings::scatterlist,
    entries: u32,
    /// What is left of the last entry that was read.
    run: Range<u64>,
    size: u64,
    left: usize,
    _umem: PhantomData<&'a Umem>,
}

impl Pages<'_> {
    /// Log2 of the size of a page.
    pub fn shift(&self) -> u32 {
        self.size.trailing_zeros()
    }

    fn next_run(&mut self) -> Option<()> {
        self.entries = self.entries.checked_sub(1)?;
        let Range { start, end } = &mut self.run;
        // SAFETY: By the type invariant, which holds again with the next entry.
        self.entry = unsafe { bindings::sg_dma_step(self.entry, start, end) };
        // An entry that starts within a page goes on where the one before it ended.
        *start = start.checked_add(self.size - 1)? & !(self.size - 1);
        Some(())
    }
}

impl Iterator for Pages<'_> {
    type Item = u64;

    #[inline]
    fn next(&mut self) -> Option<u64> {
        self.left = self.left.checked_sub(1)?;
        while self.run.is_empty() {
            self.next_run()?;
        }
        let page = self.run.start;
        self.run.start = page.saturating_add(self.size);
        Some(page)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Pages<'_> {}
