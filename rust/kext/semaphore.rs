// SPDX-License-Identifier: GPL-2.0

//! A counting semaphore that serves its waiters in the order of their arrival.

use crate::bindings;
use kernel::{prelude::*, types::Opaque};

/// The kernel's `struct semaphore`.
///
/// # Invariants
///
/// `inner` is initialised.
#[pin_data]
pub struct Semaphore {
    #[pin]
    inner: Opaque<bindings::semaphore>,
}

// SAFETY: A `struct semaphore` belongs to no thread.
unsafe impl Send for Semaphore {}

// SAFETY: A `struct semaphore` has its own lock.
unsafe impl Sync for Semaphore {}

impl Semaphore {
    /// Makes a semaphore with this `count`.
    pub fn new(count: u16) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is valid for writes.
            inner <- Opaque::ffi_init(|slot| unsafe { bindings::sema_init(slot, count.into()) }),
        })
    }

    /// Takes one from the count, and sleeps until it can. Signals do not end the wait.
    pub fn down(&self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::down(self.inner.get()) }
    }

    /// Lets the longest waiter through, or adds one to the count. Works in any context.
    pub fn up(&self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::up(self.inner.get()) }
    }
}
