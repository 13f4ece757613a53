// SPDX-License-Identifier: GPL-2.0

//! Barriers and shared words that cost no call.
//!
//! The `kernel` crate calls a C function for each of these, also where that is one instruction or none.
//! x86 keeps loads in order, and stores, so there only the compiler must be held back. Other machines
//! get the kernel's own barriers.

use kernel::sync::{
    atomic::{Acquire, Atomic, Release},
    barrier::{dma_mb, Read, Write},
};

const IS_X86: bool = cfg!(CONFIG_X86_64);

/// The compiler moves no access to memory across it.
#[inline(always)]
fn barrier() {
    // SAFETY: It has no instructions.
    unsafe { core::arch::asm!("", options(nostack, preserves_flags)) };
}

/// Earlier reads of DMA memory come before later ones.
#[inline(always)]
pub fn dma_rmb() {
    if IS_X86 {
        barrier();
    } else {
        dma_mb(Read);
    }
}

/// Earlier writes to DMA memory come before later ones.
#[inline(always)]
pub fn dma_wmb() {
    if IS_X86 {
        barrier();
    } else {
        dma_mb(Write);
    }
}

/// The loads and stores of an [`Atomic`], under the names that they have in C.
pub trait SharedWord {
    /// What it holds.
    type Value;

    /// `load(Relaxed)`.
    fn read_once(&self) -> Self::Value;

    /// `store(value, Relaxed)`.
    fn write_once(&self, value: Self::Value);

    /// `load(Acquire)`.
    fn load_acquire(&self) -> Self::Value;

    /// `store(value, Release)`.
    fn store_release(&self, value: Self::Value);
}

macro_rules! shared_words {
    ($($(for<$pointee:ident>)? [$type:ty]),*) => {$(
        #[allow(clippy::not_unsafe_ptr_arg_deref, reason = "a pointer is only stored")]
        impl$(<$pointee>)? SharedWord for Atomic<$type> {
            type Value = $type;

            #[inline(always)]
            fn read_once(&self) -> $type {
                // SAFETY: The pointer is valid and aligned. In the kernel's memory model a volatile
                // access to at most a word is atomic.
                unsafe { self.as_ptr().read_volatile() }
            }

            #[inline(always)]
            fn write_once(&self, value: $type) {
                // SAFETY: As in `read_once`.
                unsafe { self.as_ptr().write_volatile(value) };
            }

            #[inline(always)]
            fn load_acquire(&self) -> $type {
                let value = if IS_X86 { self.read_once() } else { self.load(Acquire) };
                barrier();
                value
            }

            #[inline(always)]
            fn store_release(&self, value: $type) {
                barrier();
                if IS_X86 { self.write_once(value) } else { self.store(value, Release) }
            }
        }
    )*};
}
shared_words!([bool], [u32], [u64], for<T> [*mut T]);
