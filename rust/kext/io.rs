// SPDX-License-Identifier: GPL-2.0

//! Big-endian registers in part of a BAR.

use crate::{bindings, pci::Function};
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, Arc},
};

/// Declares the big-endian form of one of the kernel's accessors. On x86 that is a move which the
/// compiler keeps in its place, and is not worth a call.
macro_rules! writer {
    ($name:ident($type:ty), $accessor:ident, $instruction:literal) => {
        /// # Safety
        ///
        /// `address` is that of a mapped and aligned register of this size.
        #[inline(always)]
        unsafe fn $name(address: *mut c_void, value: $type) {
            let value = value.swap_bytes();
            // SAFETY: By the safety requirement.
            unsafe {
                #[cfg(CONFIG_X86_64)]
                core::arch::asm!($instruction, in(reg) address, in(reg) value, options(nostack, preserves_flags));
                #[cfg(not(CONFIG_X86_64))]
                bindings::$accessor(value, address);
            }
        }
    };
}
writer!(write32(u32), writel, "mov [{}], {:e}");
writer!(write64(u64), writeq, "mov [{}], {}");

/// An uncached mapping of a range of a BAR. The rest of the BAR can be mapped in another way.
///
/// Accesses are ordered against each other and against earlier writes to DMA memory. One at a constant
/// offset within the first `MIN` bytes is checked by the compiler.
///
/// # Invariants
///
/// `base` is a mapping of `len` bytes that `pci_iomap_range` made for `function`. That is at least `MIN`.
/// Unless `MIN` is 0, `base` is aligned to eight.
pub struct Registers<const MIN: usize = 0> {
    function: Arc<Function>,
    base: NonNull<c_void>,
    len: usize,
}

// SAFETY: A mapping can be used and removed from any thread.
unsafe impl<const MIN: usize> Send for Registers<MIN> {}

// SAFETY: The MMIO accessors can run concurrently.
unsafe impl<const MIN: usize> Sync for Registers<MIN> {}

impl<const MIN: usize> Registers<MIN> {
    /// Maps `len` bytes at `offset` in BAR `bar`.
    pub fn map(function: &Arc<Function>, bar: u32, offset: u64, len: u64) -> Result<Self> {
        let end = offset.checked_add(len).ok_or(EINVAL)?;
        let suits_min = MIN == 0 || (len >= MIN as u64 && offset % 8 == 0);
        if len == 0 || !suits_min || end > function.bar(bar).size {
            return Err(EINVAL);
        }
        let (bar, offset, len) = (bar.try_into()?, offset.try_into()?, len.try_into()?);
        // SAFETY: The device is valid, and the range lies inside one of its memory BARs.
        let base = unsafe { bindings::pci_iomap_range(function.as_raw(), bar, offset, len) };
        // INVARIANT: A memory BAR is aligned to its size, which is at least 16, and a mapping keeps the
        // low bits of an address.
        Ok(Self {
            function: function.clone(),
            base: NonNull::new(base).ok_or(ENOMEM)?,
            len,
        })
    }

    /// The aligned address of a register of `size` bytes that lies inside the mapping.
    #[inline(always)]
    fn address(&self, offset: usize, size: usize) -> Result<*mut c_void> {
        let address = self.base.as_ptr().wrapping_byte_add(offset);
        match offset.checked_add(size) {
            Some(end) if end <= MIN && offset % size == 0 => Ok(address),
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
    #[inline(always)]
    pub fn write32(&self, offset: usize, value: u32) -> Result {
        let address = self.address(offset, 4)?;
        // SAFETY: `address` checked the range and the alignment.
        unsafe { write32(address, value) };
        Ok(())
    }

    /// Writes a 64-bit register with one store.
    #[inline(always)]
    pub fn write64(&self, offset: usize, value: u64) -> Result {
        let address = self.address(offset, 8)?;
        // SAFETY: `address` checked the range and the alignment.
        unsafe { write64(address, value) };
        Ok(())
    }

    /// The same unless `is_barred`. Returns whether it wrote. No write comes after an RCU grace period
    /// that began when the flag was set.
    #[inline(always)]
    pub fn write64_unless(
        &self,
        offset: usize,
        value: u64,
        is_barred: &Atomic<bool>,
    ) -> Result<bool> {
        let address = self.address(offset, 8)?;
        // SAFETY: `address` checked the range and the alignment, and the flag is only read.
        Ok(unsafe { bindings::writeq_unless(value.swap_bytes(), address, is_barred.as_ptr()) })
    }
}

impl<const MIN: usize> Drop for Registers<MIN> {
    fn drop(&mut self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::pci_iounmap(self.function.as_raw(), self.base.as_ptr()) };
    }
}
