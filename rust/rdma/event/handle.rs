// SPDX-License-Identifier: GPL-2.0

//! The handles through which completions and events reach the owner of a CQ, a QP or an SRQ.

use super::{QpEvent, SrqEvent};
use crate::bindings::{self, ib_cq, ib_event, ib_qp, ib_srq};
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

/// Its owner may only poll, and would warn of a notification.
const NEVER_ARMED: u32 = 0;
/// It has been armed since its last notification.
const ARMED: u32 = 1;
const NOTIFIED: u32 = 2;

/// A kind of object, and what its handles keep.
pub trait Kind: Sized {
    /// What is under a handle's lock.
    type Locked: Default + Send;
    /// What is read without it.
    type State: Send + Sync;

    /// The state of a new handle.
    fn state() -> Self::State;

    /// Waits for whoever may use the object without the lock. The handle has just let go of it.
    fn wait_for_users(_handle: &Handle<Self>) {}
}

/// See the invariants of [`Handle`].
pub struct CqState {
    line: Atomic<*mut Line>,
    is_untied: Atomic<bool>,
    completions: Atomic<u32>,
    /// Whether the queue is [`ARMED`], or has been.
    arming: Atomic<u32>,
}

impl Kind for ib_cq {
    type Locked = Option<Arc<Line>>;
    type State = CqState;

    fn state() -> CqState {
        CqState {
            line: Atomic::new(null_mut()),
            is_untied: Atomic::new(false),
            completions: Atomic::new(0),
            arming: Atomic::new(NEVER_ARMED),
        }
    }

    fn wait_for_users(handle: &CqHandle) {
        handle.untie();
    }
}

/// Whether a queue pair has had [`QpEvent::LastWqe`] and [`QpEvent::Migrated`].
pub struct QpEvents {
    had_last_wqe: Atomic<bool>,
    has_migrated: Atomic<bool>,
}

impl Kind for ib_qp {
    type Locked = ();
    type State = QpEvents;

    fn state() -> QpEvents {
        QpEvents {
            had_last_wqe: Atomic::new(false),
            has_migrated: Atomic::new(false),
        }
    }
}

impl Kind for ib_srq {
    type Locked = ();
    type State = ();

    fn state() {}
}

/// A way to notify an object's owner, in any context. It may outlive the object, and does nothing
/// then. Two events of one object never run at once, nor do two of its completions.
///
/// # Invariants
///
/// `object` is null or points to a live `C`. It changes only under `lock`. A completion queue's
/// `state.line` is null or the line under `lock`, which is set once. Unless `state.is_untied`, that
/// line's handler may be using `object` without the lock.
#[pin_data]
pub struct Handle<C: Kind> {
    #[pin]
    lock: SpinLockIrq<C::Locked>,
    object: Atomic<*mut C>,
    state: C::State,
}

/// Notifies a completion queue's owner.
pub type CqHandle = Handle<ib_cq>;
/// Notifies a queue pair's owner.
pub type QpHandle = Handle<ib_qp>;
/// Notifies a shared receive queue's owner.
pub type SrqHandle = Handle<ib_srq>;

// SAFETY: The core's objects belong to no thread.
unsafe impl<C: Kind> Send for Handle<C> {}

// SAFETY: The object is reached only as the invariants say.
unsafe impl<C: Kind> Sync for Handle<C> {}

impl<C: Kind> Handle<C> {
    /// Makes a handle with no object yet.
    pub fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            lock <- new_spinlock_irq!(C::Locked::default()),
            object: Atomic::new(null_mut()),
            state: C::state(),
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
        C::wait_for_users(self);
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

impl CqHandle {
    /// Ends the calls from the line's handler, and waits for the last.
    fn untie(&self) {
        let line = {
            let line = self.lock.lock();
            self.state.line.write_once(null_mut());
            line.clone()
        };
        if let Some(line) = line.filter(|_| !self.state.is_untied.load_acquire()) {
            line.synchronize();
            self.state.is_untied.store_release(true);
        }
    }

    #[inline(always)]
    pub(crate) fn arm(&self) {
        self.state.arming.write_once(ARMED);
    }

    /// Whether a kernel client has armed the queue since its last notification.
    pub fn is_armed(&self) -> bool {
        self.state.arming.read_once() == ARMED
    }

    /// Lets the handler of `line` report completions. Only the first call counts.
    pub fn tie(&self, line: &Arc<Line>) {
        let mut held = self.lock.lock();
        if held.is_none() {
            *held = Some(line.clone());
            self.state.line.store_release(Arc::as_ptr(line).cast_mut());
        }
    }

    /// # Safety
    ///
    /// `cq` is the handle's live object, and no other call of this runs.
    #[inline(always)]
    unsafe fn notify(&self, cq: *mut ib_cq) {
        if self.state.arming.read_once() != NEVER_ARMED {
            self.state.arming.write_once(NOTIFIED);
            self.state
                .completions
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
        if running.is_of(self.state.line.load_acquire()) {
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
            if self.state.line.read_once().is_null() {
                // SAFETY: We hold the lock, and no handler uses the queue.
                unsafe { self.notify(cq) };
            }
        });
    }

    /// How many completions have been reported. It wraps.
    #[inline(always)]
    pub fn completions(&self) -> u32 {
        self.state.completions.read_once()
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
            QpEvent::LastWqe => self.state.had_last_wqe.store(true, Relaxed),
            QpEvent::Migrated => self.state.has_migrated.store(true, Relaxed),
            _ => {}
        }
        deliver!(self, event.into(), qp, qp_context);
    }

    /// Whether [`QpEvent::Migrated`] has been reported since the last call.
    pub fn take_migration(&self) -> bool {
        self.state.has_migrated.xchg(false, Relaxed)
    }

    /// Whether [`QpEvent::LastWqe`] has been reported since the last [`Self::forget_last_wqe`].
    pub fn had_last_wqe(&self) -> bool {
        self.state.had_last_wqe.load(Relaxed)
    }

    /// Says that the queue pair has been through reset.
    pub fn forget_last_wqe(&self) {
        self.state.had_last_wqe.store(false, Relaxed);
    }
}

impl SrqHandle {
    /// Reports `event`.
    pub fn event(&self, event: SrqEvent) {
        deliver!(self, event.into(), srq, srq_context);
    }
}

/// Ties a handle to its object for as long as this lives.
pub(crate) struct Attached<C: Kind>(pub(crate) Arc<Handle<C>>);

impl<C: Kind> Attached<C> {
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

impl<C: Kind> Drop for Attached<C> {
    fn drop(&mut self) {
        self.0.detach();
    }
}
