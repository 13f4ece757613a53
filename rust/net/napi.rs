// SPDX-License-Identifier: GPL-2.0

//! NAPI: polling a queue after its interrupt, and asking for the next interrupt when it is empty.

use crate::{bindings, device::Device, Handle};
use core::cell::UnsafeCell;
use kernel::{container_of, prelude::*, sync::Arc, types::Opaque};
use kext::irq::Running;

static_assert!(size_of::<bindings::napi_struct>() == bindings::RUST_NET_NAPI_SIZE as usize);

/// What one poll has done.
pub struct Progress {
    /// The frames that it dealt with. If they use up its budget, it is polled again.
    pub frames: u32,
    /// How far it has read, for [`Interrupt::arm`].
    pub position: u32,
}

/// A queue's interrupt.
pub trait Interrupt: Send + Sync + 'static {
    /// Asks for an interrupt as soon as there is anything at or after `position`. It must not sleep,
    /// and the next poll may have begun.
    fn arm(&self, position: u32);
}

/// A poll, which gets its NAPI instance and its budget. The budget is 0 if netpoll calls it.
pub(crate) trait Poll: FnMut(*mut bindings::napi_struct, u32) -> Progress + Send {}

impl<F: FnMut(*mut bindings::napi_struct, u32) -> Progress + Send> Poll for F {}

/// A `napi_struct`, as an interrupt handler schedules it. An interrupt handler may drop it.
///
/// # Invariants
///
/// `napi` has been added to a device. `poll` and `interrupt` change only while it is disabled, and
/// only its poll uses them while it is enabled. They are `None` once the [`Napi`] is gone.
#[pin_data]
pub struct Trigger {
    #[pin]
    napi: Opaque<bindings::napi_struct>,
    poll: UnsafeCell<Option<KBox<dyn Poll>>>,
    interrupt: UnsafeCell<Option<KBox<dyn Interrupt>>>,
}

// SAFETY: A `napi_struct` belongs to no thread, and the other fields are `Send`.
unsafe impl Send for Trigger {}

// SAFETY: Scheduling can run concurrently, and the invariant covers the cells.
unsafe impl Sync for Trigger {}

impl Trigger {
    /// Schedules a poll from an interrupt handler. It does nothing unless the queue runs.
    #[inline]
    pub fn fire(&self, _: Running<'_>) {
        // SAFETY: An instance that is disabled or deleted counts as scheduled, and stays untouched
        // but for its state. A handler is where this form may be called.
        unsafe { bindings::napi_schedule_irqoff(self.napi.get()) };
    }

    /// # Safety
    ///
    /// The core calls it for the enabled instance of a `Trigger`.
    unsafe extern "C" fn poll(napi: *mut bindings::napi_struct, budget: c_int) -> c_int {
        // SAFETY: By the safety requirement. `Napi::stop` waits for this call.
        let this = unsafe { &*container_of!(Opaque::cast_from(napi), Self, napi) };
        let budget = budget.unsigned_abs();
        // SAFETY: The core lets no other poll begin before `napi_complete_done`, and the reference
        // is not used after that.
        let Some(poll) = (unsafe { &mut *this.poll.get() }) else {
            return 0;
        };
        let Progress { frames, position } = poll(napi, budget);
        if frames >= budget {
            return budget as c_int;
        }
        // SAFETY: This is the instance's poll, and it has not used up its budget. `interrupt` is only
        // read while the instance is enabled.
        unsafe {
            if bindings::napi_complete_done(napi, frames as c_int) {
                if let Some(interrupt) = &*this.interrupt.get() {
                    interrupt.arm(position);
                }
            }
        }
        frames as c_int
    }
}

#[derive(PartialEq)]
enum Stage {
    Added,
    Enabled,
    Deleted,
}

/// A NAPI instance. It runs at most once.
pub(crate) struct Napi {
    pub(crate) trigger: Arc<Trigger>,
    stage: Stage,
    pub(crate) device: Handle,
}

impl Napi {
    pub(crate) fn new(device: &Device, receives: bool) -> Result<Self> {
        let trigger = pin_init!(Trigger {
            napi <- Opaque::zeroed(),
            poll: UnsafeCell::new(None),
            interrupt: UnsafeCell::new(None),
        });
        let trigger = Arc::pin_init(trigger, GFP_KERNEL)?;
        let napi = trigger.napi.get();
        // SAFETY: The instance is zeroed and pinned. It is deleted before it or the handle is dropped.
        unsafe { bindings::netif_napi_add(device.as_raw(), napi, Some(Trigger::poll), receives) };
        Ok(Self {
            trigger,
            stage: Stage::Added,
            device: device.handle(),
        })
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::napi_struct {
        self.trigger.napi.get()
    }

    /// Enables the instance, and polls it once, which arms the interrupt.
    pub(crate) fn start(&mut self, poll: KBox<dyn Poll>, interrupt: KBox<dyn Interrupt>) {
        if self.stage == Stage::Added {
            self.stage = Stage::Enabled;
            // SAFETY: The instance has been added and is still disabled, so the cells are ours.
            unsafe {
                *self.trigger.poll.get() = Some(poll);
                *self.trigger.interrupt.get() = Some(interrupt);
                bindings::napi_enable(self.as_raw());
                bindings::napi_kick(self.as_raw());
            }
        }
    }

    /// Ends polling for good. What the poll owns stays until `self` is dropped.
    pub(crate) fn stop(&mut self) {
        let stage = core::mem::replace(&mut self.stage, Stage::Deleted);
        // SAFETY: The instance is disabled only if it is enabled, and deleted only once. Deleting
        // waits for a grace period, and so for a poll that is still arming the interrupt.
        unsafe {
            if stage == Stage::Enabled {
                bindings::napi_disable(self.as_raw());
            }
            if stage != Stage::Deleted {
                bindings::netif_napi_del(self.as_raw());
            }
        }
    }
}

impl Drop for Napi {
    fn drop(&mut self) {
        self.stop();
        // SAFETY: No poll runs any more, so the cells are ours.
        unsafe { (*self.trigger.poll.get(), *self.trigger.interrupt.get()) = (None, None) };
    }
}
