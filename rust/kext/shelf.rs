// SPDX-License-Identifier: GPL-2.0

//! A place in a `static` for one boxed value.

use core::{marker::PhantomData, ptr::null_mut};
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Full},
    types::ForeignOwnable,
};

/// Holds at most one value. It is never dropped, so the module must empty it before it goes.
///
/// # Invariants
///
/// The pointer is null, or came from `into_foreign` of a `Pin<KBox<T>>` that the shelf owns.
pub struct Shelf<T>(Atomic<*mut c_void>, PhantomData<fn(T) -> T>);

impl<T: Send + 'static> Shelf<T> {
    /// An empty one.
    pub const fn empty() -> Self {
        Self(Atomic::new(null_mut()), PhantomData)
    }

    /// Puts `value` there, and drops what was there.
    pub fn set(&self, value: Option<Pin<KBox<T>>>) {
        let new = value.map_or(null_mut(), ForeignOwnable::into_foreign);
        let old = self.0.xchg(new, Full);
        // SAFETY: By the invariant `old` is null or came from `into_foreign`, and the exchange gave
        // it to this thread alone.
        drop(unsafe { Pin::<KBox<T>>::try_from_foreign(old) });
    }
}
