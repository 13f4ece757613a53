// SPDX-License-Identifier: GPL-2.0

//! Hearing of a suspend or a hibernation while all of the system still runs.

use crate::bindings;
use core::mem::offset_of;
use kernel::{
    error::to_result,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    types::Opaque,
};

/// A suspend syncs the file systems before it is announced, and a hibernation only afterwards. So
/// that is done here, and only before the first sleeper, which may take their device away.
static SYNCED: Atomic<bool> = Atomic::new(false);

/// What must stop before tasks are frozen and devices are suspended.
///
/// Both calls hold the lock of the notifier chain, which some drivers take under RTNL. So they must
/// leave the work to another thread, and wait for that only with a deadline.
pub trait Sleeper: Send + Sync + 'static {
    /// The machine is about to sleep, or to load a hibernation image. File systems have been synced.
    /// An error calls the sleep off, and no [`Self::wake`] follows.
    fn sleep(&self) -> Result;

    /// It has woken, or has not slept after all. This may come without [`Self::sleep`].
    fn wake(&self);
}

/// A [`Sleeper`] that is told. Dropping it waits for a call.
///
/// # Invariants
///
/// `block` is registered, with `Notifier::call` as its function.
#[pin_data(PinnedDrop)]
pub struct Notifier<T: Sleeper> {
    sleeper: T,
    #[pin]
    block: Opaque<bindings::notifier_block>,
}

// SAFETY: A notifier can be unregistered from any thread, and the sleeper is `Send`.
unsafe impl<T: Sleeper> Send for Notifier<T> {}

// SAFETY: A shared reference gives only the sleeper, which is `Sync`.
unsafe impl<T: Sleeper> Sync for Notifier<T> {}

impl<T: Sleeper> Notifier<T> {
    /// Starts to tell `sleeper`.
    pub fn new(sleeper: T) -> Result<Pin<KBox<Self>>> {
        let block = bindings::notifier_block {
            notifier_call: Some(Self::call),
            ..Default::default()
        };
        let init = try_pin_init!(Self {
            sleeper,
            // SAFETY: `slot` is valid for writes, and stays in place until it is unregistered. The
            // sleeper is there already.
            block <- Opaque::try_ffi_init(|slot: *mut bindings::notifier_block| unsafe {
                slot.write(block);
                to_result(bindings::add_pm_notifier(slot))
            }),
        });
        KBox::pin_init(init, GFP_KERNEL)
    }

    /// The sleeper.
    pub fn sleeper(&self) -> &T {
        &self.sleeper
    }

    /// # Safety
    ///
    /// `block` is inside a `Self` whose sleeper is alive.
    unsafe extern "C" fn call(
        block: *mut bindings::notifier_block,
        event: c_ulong,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: By the safety requirement.
        let sleeper = unsafe { &(*block.byte_sub(offset_of!(Self, block)).cast::<Self>()).sleeper };
        let result = match event as u32 {
            bindings::PM_SUSPEND_PREPARE | bindings::PM_RESTORE_PREPARE => sleeper.sleep(),
            bindings::PM_HIBERNATION_PREPARE => {
                if !SYNCED.xchg(true, Relaxed) {
                    // SAFETY: The function has no requirements.
                    unsafe { bindings::sync_for_sleep() };
                }
                sleeper
                    .sleep()
                    .inspect_err(|_| SYNCED.store(false, Relaxed))
            }
            bindings::PM_POST_SUSPEND
            | bindings::PM_POST_RESTORE
            | bindings::PM_POST_HIBERNATION => {
                SYNCED.store(false, Relaxed);
                sleeper.wake();
                Ok(())
            }
            _ => Ok(()),
        };
        // SAFETY: The function takes any value.
        unsafe { bindings::notifier_from_errno(result.err().map_or(0, Error::to_errno)) }
    }
}

#[pinned_drop]
impl<T: Sleeper> PinnedDrop for Notifier<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the type invariant.
        unsafe { bindings::remove_pm_notifier(self.block.get()) };
    }
}
