// SPDX-License-Identifier: GPL-2.0

//! Delayed work that is cancelled when it is dropped.

use crate::bindings;
use core::mem::offset_of;
use kernel::{
    prelude::*,
    sync::LockClassKey,
    time::{msecs_to_jiffies, Delta},
    types::Opaque,
};

/// What a [`Work`] does.
pub trait Task: Send + Sync + 'static {
    /// Runs in a kernel thread, never twice at once, and may sleep for long. Gives the time until
    /// it should run again.
    fn run(&self) -> Option<Delta>;
}

/// A task and its timer. Dropping it waits for a run, so the task must not drop it.
///
/// # Invariants
///
/// `work` is initialised, with `Work::run` as its function. `queue` is null, or a workqueue that
/// only this value has.
#[pin_data(PinnedDrop)]
pub struct Work<T: Task> {
    #[pin]
    work: Opaque<bindings::delayed_work>,
    #[pin]
    task: T,
    queue: *mut bindings::workqueue_struct,
}

// SAFETY: A `delayed_work` and a workqueue belong to no thread, and the task is `Send`.
unsafe impl<T: Task> Send for Work<T> {}

// SAFETY: The workqueue functions can run concurrently, and the task is `Sync`.
unsafe impl<T: Task> Sync for Work<T> {}

impl<T: Task> Work<T> {
    /// Makes work that is not scheduled yet. `key` is its class for lockdep.
    pub fn new(task: impl PinInit<T>, key: Pin<&'static LockClassKey>) -> Result<Pin<KBox<Self>>> {
        // SAFETY: `slot` is valid for writes, and the key is static.
        let init = move |slot| unsafe {
            bindings::init_delayed_work(slot, Some(Self::run), key.as_ptr().cast());
        };
        KBox::pin_init(
            pin_init!(Self { work <- Opaque::ffi_init(init), task <- task, queue: core::ptr::null_mut() }),
            GFP_KERNEL,
        )
    }

    /// As [`Self::new`], with a thread called `name` in reserve, so that it runs with no free memory.
    pub fn for_reclaim(
        name: &CStr,
        task: impl PinInit<T>,
        key: Pin<&'static LockClassKey>,
    ) -> Result<Pin<KBox<Self>>> {
        let mut this = Self::new(task, key)?;
        // SAFETY: `name` is a C string, which is copied.
        let queue = unsafe { bindings::alloc_reclaim_workqueue(name.as_char_ptr()) };
        // INVARIANT: The queue is new, and the work has never been scheduled on another.
        *this.as_mut().project().queue = queue;
        (!queue.is_null()).then_some(this).ok_or(ENOMEM)
    }

    /// The task.
    pub fn task(&self) -> &T {
        &self.task
    }

    /// Runs the task after `delay`, unless a run is waiting already. Works in any context.
    pub fn schedule(&self, delay: Delta) {
        let jiffies = msecs_to_jiffies(delay.as_millis().try_into().unwrap_or(0));
        // SAFETY: By the type invariant. `drop` cancels the work before it goes.
        unsafe { bindings::queue_long_work(self.queue, self.work.get(), jiffies) };
    }

    /// Waits for a run, and lets no other start. The task must not call it.
    pub fn disable(&self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::disable_delayed_work_sync(self.work.get().cast()) };
    }

    /// # Safety
    ///
    /// `work` is inside a live `Self`.
    unsafe extern "C" fn run(work: *mut bindings::work_struct) {
        let offset = offset_of!(Self, work) + offset_of!(bindings::delayed_work, work);
        // SAFETY: By the safety requirement.
        let this = unsafe { &*work.byte_sub(offset).cast::<Self>() };
        if let Some(delay) = this.task.run() {
            this.schedule(delay);
        }
    }
}

#[pinned_drop]
impl<T: Task> PinnedDrop for Work<T> {
    fn drop(self: Pin<&mut Self>) {
        self.disable();
        if !self.queue.is_null() {
            // SAFETY: By the type invariant, and its only work can no longer be queued.
            unsafe { bindings::destroy_workqueue(self.queue) };
        }
    }
}
