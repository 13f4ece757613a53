// SPDX-License-Identifier: GPL-2.0

//! Events, from a driver's interrupt handler to the owner of an object.

use crate::{
    bindings::{self, ib_cq, ib_device, ib_event, ib_qp, ib_srq},
    ipoib::ReregisterGate,
    macros::enumeration,
    mappings::Mappings,
};
use core::ptr::null_mut;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        new_spinlock_irq, Arc, SpinLockIrq,
    },
};
use kext::{
    irq::{Line, Running},
    ordering::SharedWord,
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

/// Its owner may only poll, and would warn of a notification.
const NEVER_ARMED: u32 = 0;
/// It has been armed since its last notification.
const ARMED: u32 = 1;
const NOTIFIED: u32 = 2;

/// A way to notify an object's owner, in any context. It may outlive the object, and does nothing
/// then. Two events of one object never run at once, nor do two of its completions.
///
/// # Invariants
///
/// `object` is null or points to a live `C`. It changes only under `lock`. `line` is null or the
/// line under `lock`, which is set once. Unless `is_untied`, that line's handler may be using `object`
/// without the lock.
#[pin_data]
pub struct Handle<C> {
    #[pin]
    lock: SpinLockIrq<Option<Arc<Line>>>,
    object: Atomic<*mut C>,
    line: Atomic<*mut Line>,
    is_untied: Atomic<bool>,
    completions: Atomic<u32>,
    /// Whether a completion queue is [`ARMED`], or has been.
    arming: Atomic<u32>,
    /// A queue pair has had [`QpEvent::LastWqe`].
    had_last_wqe: Atomic<bool>,
    /// A queue pair has had [`QpEvent::Migrated`].
    has_migrated: Atomic<bool>,
}

/// Notifies a completion queue's owner.
pub type CqHandle = Handle<ib_cq>;
/// Notifies a queue pair's owner.
pub type QpHandle = Handle<ib_qp>;
/// Notifies a shared receive queue's owner.
pub type SrqHandle = Handle<ib_srq>;

// SAFETY: The core's objects belong to no thread.
unsafe impl<C> Send for Handle<C> {}

// SAFETY: The object is reached only as the invariants say.
unsafe impl<C> Sync for Handle<C> {}

impl<C> Handle<C> {
    /// Makes a handle with no object yet.
    pub fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            lock <- new_spinlock_irq!(None), object: Atomic::new(null_mut()), line: Atomic::new(null_mut()), is_untied: Atomic::new(false),
            completions: Atomic::new(0),
            arming: Atomic::new(NEVER_ARMED),
            had_last_wqe: Atomic::new(false),
            has_migrated: Atomic::new(false),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// # Safety
    ///
    /// The handle has no object. `object` stays alive until [`Self::detach`] has returned.
    unsafe fn set(&self, object: *mut C) {
        let _guard = self.lock.lock();
        self.object.store_release(object);
    }

    /// It sleeps if the handle has a line.
    pub(crate) fn detach(&self) {
        {
            let _guard = self.lock.lock();
            self.object.write_once(null_mut());
        }
        self.untie();
    }

    /// Ends the calls from the line's handler, and waits for the last.
    fn untie(&self) {
        let line = {
            let line = self.lock.lock();
            self.line.write_once(null_mut());
            line.clone()
        };
        if let Some(line) = line.filter(|_| !self.is_untied.load_acquire()) {
            line.synchronize();
            self.is_untied.store_release(true);
        }
    }

    #[inline(always)]
    pub(crate) fn as_raw(&self) -> *mut C {
        self.object.load_acquire()
    }

    /// Calls `notify` with the object, which stays alive meanwhile.
    fn with(&self, notify: impl FnOnce(*mut C)) {
        let _guard = self.lock.lock();
        let object = self.as_raw();
        if !object.is_null() {
            notify(object);
        }
    }
}

/// Calls the event handler of `$handle`'s object, which an event names in `$element`.
macro_rules! deliver {
    ($handle:expr, $event:expr, $element:ident, $context:ident) => {
        // SAFETY: The object is alive, and its handler expects an event that names it.
        $handle.with(|object| unsafe {
            let mut event = ib_event {
                device: (*object).device,
                element: bindings::ib_event__bindgen_ty_1 { $element: object },
                event: $event,
            };
            if let Some(handler) = (*object).event_handler {
                handler(&mut event, (*object).$context);
            }
        })
    };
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

impl CqHandle {
    #[inline(always)]
    pub(crate) fn arm(&self) {
        self.arming.write_once(ARMED);
    }

    /// Whether a kernel client has armed the queue since its last notification.
    pub fn is_armed(&self) -> bool {
        self.arming.read_once() == ARMED
    }

    /// Lets the handler of `line` report completions. Only the first call counts.
    pub fn tie(&self, line: &Arc<Line>) {
        let mut held = self.lock.lock();
        if held.is_none() {
            *held = Some(line.clone());
            self.line.store_release(Arc::as_ptr(line).cast_mut());
        }
    }

    /// # Safety
    ///
    /// `cq` is the handle's live object, and no other call of this runs.
    #[inline(always)]
    unsafe fn notify(&self, cq: *mut ib_cq) {
        if self.arming.read_once() != NEVER_ARMED {
            self.arming.write_once(NOTIFIED);
            self.completions
                .write_once(self.completions().wrapping_add(1));
            // SAFETY: The queue is alive, and its handler expects these arguments.
            unsafe {
                if let Some(handler) = (*cq).comp_handler {
                    handler(cq, (*cq).cq_context);
                }
            }
        }
    }

    /// Reports a completion, if the `running` handler is its line's and the queue has ever been armed.
    #[inline(always)]
    pub fn completion(&self, running: Running<'_>) {
        if running.is_of(self.line.load_acquire()) {
            let cq = self.as_raw();
            if !cq.is_null() {
                // SAFETY: `detach` and `late_completion` wait for this handler, which runs alone.
                unsafe { self.notify(cq) };
            }
        }
    }

    /// The same for a device that raises no more interrupts. It sleeps, and unties the line for good.
    pub fn late_completion(&self) {
        self.untie();
        self.with(|cq| {
            if self.line.read_once().is_null() {
                // SAFETY: We hold the lock, and no handler uses the queue.
                unsafe { self.notify(cq) };
            }
        });
    }

    /// How many completions have been reported. It wraps.
    #[inline(always)]
    pub fn completions(&self) -> u32 {
        self.completions.read_once()
    }

    /// Reports that the queue has failed.
    pub fn error(&self) {
        deliver!(self, bindings::IB_EVENT_CQ_ERR, cq, cq_context);
    }
}

impl QpHandle {
    /// Reports `event`.
    pub fn event(&self, event: QpEvent) {
        match event {
            QpEvent::LastWqe => self.had_last_wqe.store(true, Relaxed),
            QpEvent::Migrated => self.has_migrated.store(true, Relaxed),
            _ => {}
        }
        deliver!(self, event.into(), qp, qp_context);
    }

    /// Whether [`QpEvent::Migrated`] has been reported since the last call.
    pub fn take_migration(&self) -> bool {
        self.has_migrated.xchg(false, Relaxed)
    }

    /// Whether [`QpEvent::LastWqe`] has been reported since the last [`Self::forget_last_wqe`].
    pub fn had_last_wqe(&self) -> bool {
        self.had_last_wqe.load(Relaxed)
    }

    /// Says that the queue pair has been through reset.
    pub fn forget_last_wqe(&self) {
        self.had_last_wqe.store(false, Relaxed);
    }
}

impl SrqHandle {
    /// Reports `event`.
    pub fn event(&self, event: SrqEvent) {
        deliver!(self, event.into(), srq, srq_context);
    }
}

/// Ties a handle to its object for as long as this lives.
pub(crate) struct Attached<C>(pub(crate) Arc<Handle<C>>);

impl<C> Attached<C> {
    /// This is the last step of a creating verb. If one fails, the core frees the object without
    /// looking for events that name it.
    ///
    /// # Safety
    ///
    /// `handle` is new. `object` outlives the result, which is not leaked.
    pub(crate) unsafe fn new(handle: Arc<Handle<C>>, object: *mut C) -> Self {
        // SAFETY: By the safety requirement, and as `drop` detaches it.
        unsafe { handle.set(object) };
        Self(handle)
    }
}

impl<C> Drop for Attached<C> {
    fn drop(&mut self) {
        self.0.detach();
    }
}
