// SPDX-License-Identifier: GPL-2.0

//! The instructions by which a guest tells the plugin what to count. They do nothing else.

/// Opens a window, in which every call of a driver is counted.
pub(crate) const BEGIN: u32 = 0x7268_0001;
/// Closes it.
pub(crate) const END: u32 = 0x7268_0002;
/// Notes how far the current call has come.
pub(crate) const REACHED: u32 = 0x7268_0003;

/// Runs a NOP whose displacement is `MARKER`.
#[inline(always)]
pub(crate) fn mark<const MARKER: u32>() {
    // SAFETY: A NOP does not access its operand.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        core::arch::asm!("nop dword ptr [rax + {}]", const MARKER, options(nostack));
    }
}

/// Runs `work` in a window.
#[inline(always)]
pub(crate) fn counted<T>(work: impl FnOnce() -> T) -> T {
    mark::<BEGIN>();
    let result = work();
    mark::<END>();
    result
}
