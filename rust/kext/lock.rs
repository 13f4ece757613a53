// SPDX-License-Identifier: GPL-2.0

//! A spinlock for data paths, which is taken as `spin_lock_irqsave` takes it.
//!
//! `SpinLockIrq` counts how deeply interrupts are disabled, so that its guards can be dropped in any
//! order, and calls three helpers. This lock is held for a closure, so it needs no count.

use crate::bindings;
// Here a `spinlock_t` is a `raw_spinlock_t`, and the helpers would only jump to these.
#[cfg(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_PREEMPT_RT)))]
use bindings::{
    _raw_spin_lock_irqsave as lock_saving_flags,
    _raw_spin_unlock_irqrestore as unlock_restoring_flags,
};
#[cfg(not(all(CONFIG_X86_64, CONFIG_SMP, not(CONFIG_PREEMPT_RT))))]
use bindings::{lock_saving_flags, unlock_restoring_flags};
use core::marker::PhantomData;
use kernel::{
    prelude::*,
    sync::{
        lock::{spinlock::SpinLockBackend, Backend, Lock},
        LockClassKey,
    },
};

/// Says that no RCU grace period that starts now can end during `'a`. Memory safety must not rest on it.
#[derive(Clone, Copy)]
pub struct ReadSection<'a>(PhantomData<(&'a (), *mut ())>);

impl ReadSection<'_> {
    /// For code that holds a spinlock, or runs with interrupts or bottom halves disabled.
    #[inline(always)]
    pub fn assume() -> Self {
        Self(PhantomData)
    }
}

struct SavesFlags;

// SAFETY: `lock` and `unlock` are those of the kernel's spinlock, and `try_lock` never succeeds.
unsafe impl Backend for SavesFlags {
    type State = bindings::spinlock_t;
    type GuardState = c_ulong;

    unsafe fn init(
        lock: *mut Self::State,
        name: *const c_char,
        key: *mut bindings::lock_class_key,
    ) {
        // SAFETY: That method has the same requirements.
        unsafe { SpinLockBackend::init(lock, name, key) };
    }

    #[inline(always)]
    unsafe fn lock(lock: *mut Self::State) -> c_ulong {
        // SAFETY: By the safety requirement, the lock has been initialised.
        unsafe { lock_saving_flags(lock.cast()) }
    }

    unsafe fn try_lock(_: *mut Self::State) -> Option<c_ulong> {
        None
    }

    #[inline(always)]
    unsafe fn unlock(lock: *mut Self::State, flags: &c_ulong) {
        // SAFETY: By the safety requirement, the caller holds the lock, and `lock` gave `flags`.
        unsafe { unlock_restoring_flags(lock.cast(), *flags) };
    }

    #[inline(always)]
    unsafe fn assert_is_held(_: *mut Self::State) {}
}

/// A value that any context can lock.
#[pin_data]
pub struct IrqLock<T> {
    #[pin]
    lock: Lock<T, SavesFlags>,
}

/// Initialises an [`IrqLock`], with a lock class of its own.
#[macro_export]
macro_rules! new_irq_lock {
    ($value:expr) => {
        $crate::lock::IrqLock::new(
            $value,
            kernel::optional_name!(),
            kernel::static_lock_class!(),
        )
    };
}

impl<T: Unpin> IrqLock<T> {
    /// See [`new_irq_lock`].
    pub fn new(
        value: T,
        name: &'static CStr,
        key: Pin<&'static LockClassKey>,
    ) -> impl PinInit<Self> {
        pin_init!(Self { lock <- Lock::new(value, name, key) })
    }

    /// Runs `work`, which must not sleep, under the lock.
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut T, ReadSection<'_>) -> R) -> R {
        work(&mut self.lock.lock(), ReadSection::assume())
    }
}
