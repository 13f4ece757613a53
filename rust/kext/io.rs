// SPDX-License-Identifier: GPL-2.0

//! Big-endian registers in part of a BAR.

use crate::{bindings, pci::Function};
use core::ptr::NonNull;
use kernel::{prelude::*, sync::Arc};

/// An uncached mapping of a range of a BAR. The rest of the BAR can be mapped in another way.
///
/// Accesses are ordered against each other and against earlier writes to DMA memory.
///
/// # Invariants
///
/// `base` is a mapping of `len` bytes that `pci_iomap_range` made for `function`.
pub struct Registers {
    function: Arc<Function>,
    base: NonNull<c_void>,
    len: usize,
}

// SAFETY: A mapping can be used and removed from any thread.
unsafe impl Send for Registers {}

// SAFETY: The MMIO accessors can run concurrently.
unsafe impl Sync for Registers {}

impl Registers {
    /// Maps `len` bytes at `offset` in BAR `bar`.
    pub fn map(function: &Arc<Function>, bar: u32, offset: u64, len: u64) -> Result<Self> {
        let end = offset.checked_add(len).ok_or(EINVAL)?;
        if len == 0 || end > function.bar(bar).size {
            return Err(EINVAL);
        }
        let (bar, offset, len) = (bar.try_into()?, offset.try_into()?, len.try_into()?);
        // SAFETY: The device is valid, and the range lies inside one of its memory BARs.
        let base = unsafe { bindings::pci_iomap_range(function.as_raw(), bar, offset, len) };
        Ok(Self {
            function: function.clone(),
            base: NonNull::new(base).ok_or(ENOMEM)?,
            len,
        })
    }

    /// The aligned address of a register of `size` bytes that lies inside the mapping.
    #[inline]
    fn address(&self, offset: usize, size: usize) -> Result<*mut c_void> {
        let address = self.base.as_ptr().wrapping_byte_add(offset);
        match offset.checked_add(size) {
            Some(end) if end <= self.len && address.addr() % size == 0 => Ok(address),
            _ => Err(EINVAL),
        }
    }

    /// Reads a 32-bit register.
    #[inline]
    pub fn read32(&self, offset: usize) -> Result<u32> {
        let address = self.address(offset, 4)?;
        // SAFETY: `address` checked the range and the alignment.
        Ok(unsafe { bindings::readl(address) }.swap_bytes())
    }

    /// Writes a 32-bit register.
    #[inline]
    pub fn write32(&self, offset: usize, value: u32) -> Result {
        let address = self.address(offset, 4)?;
        // SAFETY: `address` checked the range and the alignment.
        unsafe { bindings::writel(value.swap_bytes(), address) };
        Ok(())
    }

    /// Writes a 64-bit register with one store.
    #[inline]
    pub fn write64(&self, offset: usize, value: u64) -> Result {
        let address = self.address(offset, 8)?;
        // SAFETY: `address` checked the range and the alignment.
        unsafe { bindings::writeq(value.swap_bytes(), address) };
        Ok(())
    }
}

impl Drop for Registers {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::pci_iounmap(self.function.as_raw(), self.base.as_ptr()) };
    }
}
