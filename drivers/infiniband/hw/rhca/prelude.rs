// SPDX-License-Identifier: GPL-2.0

//! The kernel's and the abstractions' items that nearly every module needs.

pub(crate) use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq,
    },
    time::Delta,
};
pub(crate) use kext::{dma::Buffer, ordering::SharedWord};
pub(crate) use prm::Layout;
