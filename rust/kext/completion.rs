// SPDX-License-Identifier: GPL-2.0

//! A counting completion whose wait has a deadline and ignores signals.

use crate::bindings;
use kernel::{
    prelude::*,
    time::{msecs_to_jiffies, Delta},
    types::Opaque,
};

/// Each [`Completion::complete`] lets one wait through, and not always the longest.
///
/// # Invariants
///
/// `inner` is an initialised `struct completion`.
#[pin_data]
pub struct Completion {
    #[pin]
    inner: Opaque<bindings::completion>,
}

// SAFETY: A `struct completion` belongs to no thread.
unsafe impl Send for Completion {}

// SAFETY: A `struct completion` has its own lock.
unsafe impl Sync for Completion {}

impl Completion {
    /// Makes a completion with a count of zero.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is valid for writes.
            inner <- Opaque::ffi_init(|slot| unsafe { bindings::init_completion(slot) }),
        })
    }

    /// Adds one to the count. Works in any context.
    pub fn complete(&self) {
        // SAFETY: By the type invariant.
        unsafe { bindings::complete(self.inner.get()) }
    }

    /// Takes one from the count, and sleeps for up to `timeout` to do so.
    pub fn wait(&self, timeout: Delta) -> Result {
        let jiffies = msecs_to_jiffies(timeout.as_millis().try_into()?);
        // SAFETY: By the type invariant.
        match unsafe { bindings::wait_for_completion_timeout(self.inner.get(), jiffies) } {
            0 => Err(ETIMEDOUT),
            _ => Ok(()),
        }
    }
}
