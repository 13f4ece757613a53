// SPDX-License-Identifier: GPL-2.0

//! A statistic that costs a load and a store.

use core::cell::UnsafeCell;

/// A number that one thread at a time changes, and any may read. Two that add at once may lose a
/// count.
#[derive(Default)]
pub struct Counter(UnsafeCell<u64>);

// SAFETY: Every access is volatile and of one aligned word, and the kernel's memory model lets those
// race. The module is built only for 64-bit machines.
unsafe impl Sync for Counter {}

impl Counter {
    /// Its value.
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: The pointer is valid and aligned. See `Sync` for races.
        unsafe { self.0.get().read_volatile() }
    }

    /// Replaces its value.
    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: As in `get`.
        unsafe { self.0.get().write_volatile(value) };
    }

    /// Adds to it. It wraps around.
    #[inline(always)]
    pub fn add(&self, amount: impl Into<u64>) {
        self.set(self.get().wrapping_add(amount.into()));
    }
}
