// SPDX-License-Identifier: GPL-2.0

//! The callbacks of a PCI driver that `kernel::pci::Driver` lacks: errors, resets, sleep and shutdown.

use core::{mem::offset_of, ops::Deref};
use kernel::{
    bindings::{self, pci_dev, pci_ers_result_t},
    device::{CoreInternal, Device},
    driver::{DriverLayout, RegistrationOps},
    pci,
    prelude::*,
    types::Opaque,
};

/// A bound device. These run one at a time, and never beside its probe or its removal.
pub trait Lifecycle: Send + Sync {
    /// The bus has reported an error. The device may not answer, and will be reset.
    fn failed(&self);

    /// The device is about to be reset on purpose, or suspended.
    fn pause(&self);

    /// The reset or the sleep after [`Self::failed`] or [`Self::pause`] is over.
    fn resume(&self);

    /// The machine is about to stop or to run another kernel, or the bus has failed for good.
    fn shutdown(&self);
}

/// Registers `T` as `kernel::pci::Adapter` does, with the callbacks of the [`Lifecycle`] that its
/// data points to.
pub struct Adapter<T: pci::Driver>(T);

// SAFETY: The types and the offset are those of the adapter that does the registration.
unsafe impl<T: pci::Driver> DriverLayout for Adapter<T> {
    type DriverType = bindings::pci_driver;
    type DriverData<'bound> = T::Data<'bound>;
    const DEVICE_DRIVER_OFFSET: usize = pci::Adapter::<T>::DEVICE_DRIVER_OFFSET;
}

// SAFETY: Both calls are passed on to `pci::Adapter`, which gives the guarantee.
unsafe impl<T: pci::Driver + 'static> RegistrationOps for Adapter<T>
where
    for<'bound> T::Data<'bound>: Deref<Target = dyn Lifecycle>,
{
    unsafe fn register(
        driver: &Opaque<bindings::pci_driver>,
        name: &'static CStr,
        module: &'static ThisModule,
    ) -> Result {
        // SAFETY: Nobody else uses the structure yet. The rest is the caller's promise.
        unsafe {
            (*driver.get()).shutdown = Some(Self::shutdown);
            (*driver.get()).err_handler = Self::HANDLERS;
            (*driver.get()).driver.pm = Self::SLEEP;
            pci::Adapter::<T>::register(driver, name, module)
        }
    }

    unsafe fn unregister(driver: &Opaque<bindings::pci_driver>) {
        // SAFETY: By the caller's promise.
        unsafe { pci::Adapter::<T>::unregister(driver) }
    }
}

/// Each `unsafe` function here needs a device that is bound to `T`, with its lock held. The PCI
/// core and the power management core call them so.
#[allow(clippy::missing_safety_doc)]
impl<T: pci::Driver + 'static> Adapter<T>
where
    for<'bound> T::Data<'bound>: Deref<Target = dyn Lifecycle>,
{
    const HANDLERS: &'static bindings::pci_error_handlers = &bindings::pci_error_handlers {
        error_detected: Some(Self::error_detected),
        mmio_enabled: None,
        slot_reset: Some(Self::slot_reset),
        reset_prepare: Some(Self::pause),
        reset_done: Some(Self::resume),
        resume: Some(Self::resume),
        cor_error_detected: None,
    };

    const SLEEP: &'static bindings::dev_pm_ops = &bindings::dev_pm_ops {
        suspend: Some(Self::sleep),
        resume: Some(Self::wake),
        freeze: Some(Self::sleep),
        thaw: Some(Self::wake),
        poweroff: Some(Self::sleep),
        restore: Some(Self::wake),
        // SAFETY: The table holds only optional functions.
        ..unsafe { core::mem::zeroed() }
    };

    unsafe extern "C" fn sleep(device: *mut bindings::device) -> c_int {
        // SAFETY: By the safety requirement. A device of a PCI driver lies inside a `pci_dev`.
        unsafe { Self::pause(device.byte_sub(offset_of!(pci_dev, dev)).cast()) };
        0
    }

    unsafe extern "C" fn wake(device: *mut bindings::device) -> c_int {
        // SAFETY: As in `sleep`.
        unsafe { Self::resume(device.byte_sub(offset_of!(pci_dev, dev)).cast()) };
        0
    }

    unsafe fn call(device: *mut pci_dev, callback: impl FnOnce(&dyn Lifecycle)) {
        // SAFETY: `pci::Device` is a transparent wrapper of `pci_dev`, and the lock is held.
        let device = unsafe { &*device.cast::<pci::Device<CoreInternal<'_>>>() };
        let device: &Device<CoreInternal<'_>> = device.as_ref();
        // SAFETY: The probe stored this type, and it stays until the device is unbound.
        callback(&**unsafe { device.drvdata_borrow::<T::Data<'_>>() }.get_ref());
    }

    unsafe extern "C" fn error_detected(
        device: *mut pci_dev,
        state: bindings::pci_channel_state_t,
    ) -> pci_ers_result_t {
        // SAFETY: By the safety requirement.
        unsafe { Self::call(device, |data| data.failed()) };
        match state {
            bindings::pci_channel_io_perm_failure => {
                // SAFETY: By the safety requirement.
                unsafe { Self::shutdown(device) };
                bindings::pci_ers_result_PCI_ERS_RESULT_DISCONNECT
            }
            _ => bindings::pci_ers_result_PCI_ERS_RESULT_NEED_RESET,
        }
    }

    extern "C" fn slot_reset(_: *mut pci_dev) -> pci_ers_result_t {
        bindings::pci_ers_result_PCI_ERS_RESULT_RECOVERED
    }

    unsafe extern "C" fn pause(device: *mut pci_dev) {
        // SAFETY: By the safety requirement.
        unsafe { Self::call(device, |data| data.pause()) }
    }

    unsafe extern "C" fn resume(device: *mut pci_dev) {
        // SAFETY: By the safety requirement.
        unsafe { Self::call(device, |data| data.resume()) }
    }

    unsafe extern "C" fn shutdown(device: *mut pci_dev) {
        // SAFETY: By the safety requirement.
        unsafe { Self::call(device, |data| data.shutdown()) }
    }
}
