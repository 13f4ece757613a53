// SPDX-License-Identifier: GPL-2.0

//! Taking a device's pages away from the processes that have mapped them.

use crate::bindings::{self, ib_device};
use core::ptr::null_mut;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        new_mutex, Mutex,
    },
    time::{delay::fsleep, Delta},
};

/// No page has been mapped.
const UNUSED: u32 = 0;
/// A page has been mapped, which shows that `ib_uverbs` has the device.
const USED: u32 = 1;
/// No page is mapped, and none may be.
const REVOKED: u32 = 2;

const ATTACH_POLL: Delta = Delta::from_millis(10);

/// What is known of a device's mappings.
///
/// # Invariants
///
/// `device` is null, or a device from which `ib_uverbs` is not being removed. It changes only
/// under `lock`.
#[pin_data]
pub(crate) struct Mappings {
    #[pin]
    lock: Mutex<()>,
    device: Atomic<*mut ib_device>,
    /// It is not under the lock, as `mmap` holds locks that revoking takes.
    state: Atomic<u32>,
}

// SAFETY: An `ib_device` belongs to no thread.
unsafe impl Send for Mappings {}

// SAFETY: The device is reached only under the lock.
unsafe impl Sync for Mappings {}

impl Mappings {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            lock <- new_mutex!(()),
            device: Atomic::new(null_mut()),
            state: Atomic::new(REVOKED),
        })
    }

    /// Says that the device has no client, and so no mapping. With `allow`, it is about to get them.
    pub(crate) fn reset(&self, allow: bool) {
        let _guard = self.lock.lock();
        self.state
            .store(if allow { UNUSED } else { REVOKED }, Relaxed);
    }

    /// Whether a page may be mapped.
    ///
    /// # Safety
    ///
    /// The caller is the device's `mmap` operation.
    pub(crate) unsafe fn admit(&self) -> bool {
        self.state.cmpxchg(UNUSED, USED, Full) != Err(REVOKED)
    }

    /// # Safety
    ///
    /// `ib_uverbs` has been offered `device`, and keeps it until [`Self::detach`] has been called.
    pub(crate) unsafe fn attach(&self, device: *mut ib_device) {
        let _guard = self.lock.lock();
        self.device.store(device, Relaxed);
    }

    /// Revokes the mappings, as that cannot be done later.
    pub(crate) fn detach(&self) {
        let _guard = self.lock.lock();
        self.try_revoke();
        self.device.store(null_mut(), Relaxed);
    }

    /// Replaces every mapped page with one that does nothing, and refuses new mappings.
    pub(crate) fn revoke(&self) {
        loop {
            let guard = self.lock.lock();
            if self.try_revoke() {
                return;
            }
            drop(guard);
            fsleep(ATTACH_POLL);
        }
    }

    /// Fails if a process has been so quick that it has a page before [`Self::attach`]. The lock is
    /// held.
    fn try_revoke(&self) -> bool {
        let device = self.device.load(Relaxed);
        if device.is_null() {
            return self.state.cmpxchg(UNUSED, REVOKED, Full) != Err(USED);
        }
        if self.state.xchg(REVOKED, Full) == USED {
            // SAFETY: A page was mapped, so `ib_uverbs` took the device, and by the type invariant it
            // still has it. The call waits for an `mmap` that was admitted.
            unsafe { bindings::rdma_user_mmap_disassociate(device) };
        }
        true
    }
}
