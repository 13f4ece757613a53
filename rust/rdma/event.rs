// SPDX-License-Identifier: GPL-2.0

//! Events, from a driver's interrupt handler to the owner of an object.

mod handle;

pub(crate) use handle::Attached;
pub use handle::{CqHandle, Handle, QpHandle, SrqHandle};

use crate::{
    bindings::{self, ib_device, ib_event},
    ipoib::ReregisterGate,
    macros::enumeration,
    mappings::Mappings,
};
use core::ptr::null_mut;
use kernel::{
    prelude::*,
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

enumeration! {
    /// What can happen to a queue pair.
    pub enum QpEvent {
        /// It went to the error state.
        Fatal = IB_EVENT_QP_FATAL,
        /// It received an invalid request.
        RequestError = IB_EVENT_QP_REQ_ERR,
        /// It received a request that broke access rights.
        AccessError = IB_EVENT_QP_ACCESS_ERR,
        /// Its first packet arrived in RTR.
        Established = IB_EVENT_COMM_EST,
        /// Its send queue has drained.
        Drained = IB_EVENT_SQ_DRAINED,
        /// It moved to the alternate path.
        Migrated = IB_EVENT_PATH_MIG,
        /// It could not move to the alternate path.
        MigrationFailed = IB_EVENT_PATH_MIG_ERR,
        /// It will take no more from its shared receive queue.
        LastWqe = IB_EVENT_QP_LAST_WQE_REACHED,
    }
}

enumeration! {
    /// What can happen to a shared receive queue.
    pub enum SrqEvent {
        /// It failed.
        Error = IB_EVENT_SRQ_ERR,
        /// It fell below its limit.
        Limit = IB_EVENT_SRQ_LIMIT_REACHED,
    }
}

enumeration! {
    /// What can happen to a port.
    pub enum PortEvent {
        /// It became active.
        Active = IB_EVENT_PORT_ACTIVE,
        /// It went down.
        Down = IB_EVENT_PORT_ERR,
        /// It has another LID.
        LidChange = IB_EVENT_LID_CHANGE,
        /// Its P_Key table changed.
        PkeyChange = IB_EVENT_PKEY_CHANGE,
        /// Its GID table changed.
        GidChange = IB_EVENT_GID_CHANGE,
        /// It has another subnet manager.
        SmChange = IB_EVENT_SM_CHANGE,
        /// The subnet manager asks clients to register again.
        ClientReregister = IB_EVENT_CLIENT_REREGISTER,
    }
}

struct DeviceState {
    /// Null before the first client is added, and from when the device begins to be unregistered.
    device: *mut ib_device,
    is_new: bool,
    reregister: ReregisterGate,
}

// SAFETY: An `ib_device` belongs to no thread.
unsafe impl Send for DeviceState {}

/// A way to reach a device's users. It may outlive the device, and does nothing then.
///
/// # Invariants
///
/// `state.device` is null or points to a live device that has its caches.
#[pin_data]
pub struct DeviceHandle {
    #[pin]
    state: SpinLockIrq<DeviceState>,
    #[pin]
    mappings: Mappings,
}

impl DeviceHandle {
    /// Makes a handle with no device yet. It serves one registration.
    pub fn new() -> Result<Arc<Self>> {
        let state = DeviceState {
            device: null_mut(),
            is_new: true,
            reregister: ReregisterGate::default(),
        };
        let init = pin_init!(Self {
            state <- new_spinlock_irq!(state),
            mappings <- Mappings::new(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(crate) fn mappings(&self) -> &Mappings {
        &self.mappings
    }

    /// Takes the device's pages from all processes, for good. It sleeps until their verbs have ended,
    /// so no verb may call it or wait for it.
    pub fn revoke_mappings(&self) {
        self.mappings.revoke();
    }

    /// Says that the core is about to add the clients. Returns whether this is the first time.
    ///
    /// # Safety
    ///
    /// `device` has its caches, and stays alive until [`Self::detach`].
    pub(crate) unsafe fn adding_clients(&self, device: *mut ib_device) -> bool {
        let mut state = self.state.lock();
        state.reregister.close();
        let is_new = core::mem::take(&mut state.is_new);
        // A move that races with the unregistration must not attach the handle again.
        if is_new {
            state.device = device;
        }
        is_new
    }

    /// Says that all clients are there, and makes up for what was held back.
    pub(crate) fn clients_added(&self) {
        let mut state = self.state.lock();
        if state.reregister.open() {
            (1..=state.ports())
                .for_each(|port| state.port_event(port, PortEvent::ClientReregister));
        }
    }

    pub(crate) fn detach(&self) {
        self.state.lock().device = null_mut();
    }

    /// Whether the device is on its way to another network namespace.
    pub(crate) fn is_moving(&self) -> bool {
        let state = self.state.lock();
        // SAFETY: By the type invariant.
        !state.device.is_null() && unsafe { bindings::ib_device_is_moving(state.device) }
    }

    /// Tells every user of the device, and the core's caches. Works in any context.
    pub fn port_event(&self, port: u8, event: PortEvent) {
        let mut state = self.state.lock();
        let is_due = event != PortEvent::ClientReregister || state.reregister.admit();
        if is_due && (1..=state.ports()).contains(&port.into()) {
            state.port_event(port.into(), event);
        }
    }

    /// Tells every user that the device has stopped working. Works in any context.
    pub fn fatal(&self) {
        self.state
            .lock()
            .dispatch(bindings::IB_EVENT_DEVICE_FATAL, 0);
    }
}

impl DeviceState {
    fn ports(&self) -> u32 {
        if self.device.is_null() {
            return 0;
        }
        // SAFETY: The device is alive, and its number of ports does not change.
        unsafe { (*self.device).phys_port_cnt }
    }

    fn port_event(&self, port: u32, event: PortEvent) {
        self.dispatch(event.into(), port);
    }

    /// An event of a port must name one that the device has.
    fn dispatch(&self, event: bindings::ib_event_type, port_num: u32) {
        let event = ib_event {
            device: self.device,
            element: bindings::ib_event__bindgen_ty_1 { port_num },
            event,
        };
        if !self.device.is_null() {
            // SAFETY: The device has its caches, and outlives the work that this queues. The core
            // copies the event.
            unsafe { bindings::ib_dispatch_event(&event) };
        }
    }
}
