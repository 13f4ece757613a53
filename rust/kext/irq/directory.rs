// SPDX-License-Identifier: GPL-2.0

//! A map from numbers to objects, which interrupt handlers search with no lock and no atomic operation.

use super::{Line, Running};
use crate::ordering::SharedWord;
use core::{
    cell::UnsafeCell,
    ptr::{null_mut, NonNull},
};
use kernel::{
    prelude::*,
    sync::{atomic::Atomic, new_mutex, new_spinlock_irq, Arc, Mutex, SpinLockIrq},
};

/// The numbers whose places are allocated together.
const LEAF_SIZE: usize = 1024;

/// # Invariants
///
/// An [`Entry`] keeps `value` alive, and changes it under the directory's `lock`. From when `line` is set
/// until it has been cleared and synchronised, `value` does not change.
struct Place<T: ?Sized> {
    line: Atomic<*mut Line>,
    value: UnsafeCell<Option<NonNull<T>>>,
}

/// Each object belongs to one [`Line`].
///
/// # Invariants
///
/// Each of `leaves` is null, or the start of one of `storage`, which has [`LEAF_SIZE`] places.
#[pin_data]
pub struct Directory<T: ?Sized> {
    leaves: KVVec<Atomic<*mut Place<T>>>,
    #[pin]
    storage: Mutex<KVec<KVVec<Place<T>>>>,
    #[pin]
    lock: SpinLockIrq<()>,
}

// SAFETY: It only lends shared references to the objects.
unsafe impl<T: ?Sized + Sync> Send for Directory<T> {}

// SAFETY: As for `Send`, and the invariants of `Place` cover its cell.
unsafe impl<T: ?Sized + Sync> Sync for Directory<T> {}

impl<T: ?Sized + 'static> Directory<T> {
    /// Makes one for the numbers below `count`.
    pub fn new(count: u32) -> Result<Arc<Self>> {
        let count = (count as usize).div_ceil(LEAF_SIZE);
        let mut leaves = KVVec::with_capacity(count, GFP_KERNEL)?;
        (0..count).try_for_each(|_| leaves.push(Atomic::new(null_mut()), GFP_KERNEL))?;
        let init = pin_init!(Self {
            leaves,
            storage <- new_mutex!(KVec::new()),
            lock <- new_spinlock_irq!(()),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Lists `value` under a free `number`, for the handler of `line`, until the result is dropped.
    pub fn list(
        self: &Arc<Self>,
        number: u32,
        line: &Arc<Line>,
        value: Arc<T>,
    ) -> Result<Entry<T>> {
        self.add_leaf(number)?;
        let (place, _guard) = (self.place(number).ok_or(EINVAL)?, self.lock.lock());
        // SAFETY: We hold the lock. A place without a value has no line, so no handler reads it.
        unsafe {
            if (*place.value.get()).is_some() {
                return Err(EEXIST);
            }
            *place.value.get() = Some(NonNull::from(&*value));
        }
        place.line.store_release(Arc::as_ptr(line).cast_mut());
        Ok(Entry {
            directory: self.clone(),
            line: line.clone(),
            _value: value,
            number,
        })
    }

    fn add_leaf(&self, number: u32) -> Result {
        let leaf = self.leaves.get(number as usize / LEAF_SIZE).ok_or(EINVAL)?;
        let mut storage = self.storage.lock();
        if leaf.read_once().is_null() {
            let mut places = KVVec::with_capacity(LEAF_SIZE, GFP_KERNEL)?;
            let free = || Place {
                line: Atomic::new(null_mut()),
                value: UnsafeCell::new(None),
            };
            (0..LEAF_SIZE).try_for_each(|_| places.push(free(), GFP_KERNEL))?;
            let start = places.as_mut_ptr();
            storage.push(places, GFP_KERNEL)?;
            leaf.store_release(start);
        }
        Ok(())
    }
}

impl<T: ?Sized> Directory<T> {
    #[inline(always)]
    fn place(&self, number: u32) -> Option<&Place<T>> {
        let leaf = self.leaves.get(number as usize / LEAF_SIZE)?.load_acquire();
        // SAFETY: By the type invariant. The storage lasts as long as `self`.
        Some(unsafe {
            NonNull::new(leaf)?
                .add(number as usize % LEAF_SIZE)
                .as_ref()
        })
    }

    /// The object that has this `number`, if it belongs to the `running` handler.
    #[inline(always)]
    pub fn get<'a>(&'a self, number: u32, running: Running<'a>) -> Option<&'a T> {
        let place = self
            .place(number)
            .filter(|place| running.is_of(place.line.load_acquire()))?;
        // SAFETY: The place had this handler's line, so it has a value. Synchronising that line waits
        // for the end of `'a`.
        Some(unsafe { (*place.value.get()).unwrap_unchecked().as_ref() })
    }

    /// Calls `visit`, which must not sleep, for the object that has this `number`. Works in any context.
    pub fn with(&self, number: u32, visit: impl FnOnce(&T)) {
        let _guard = self.lock.lock();
        // SAFETY: Under the lock a place keeps its value, which is alive.
        let value = |place: &Place<T>| unsafe { (*place.value.get()).map(|value| value.as_ref()) };
        self.place(number).and_then(value).map(visit);
    }
}

/// An object's place in a [`Directory`]. Dropping it frees the place, and sleeps.
pub struct Entry<T: ?Sized> {
    directory: Arc<Directory<T>>,
    line: Arc<Line>,
    _value: Arc<T>,
    number: u32,
}

impl<T: ?Sized> Drop for Entry<T> {
    fn drop(&mut self) {
        if let Some(place) = self.directory.place(self.number) {
            place.line.write_once(null_mut());
            self.line.synchronize();
            let _guard = self.directory.lock.lock();
            // SAFETY: We hold the lock, and no handler has the place or can get it.
            unsafe { *place.value.get() = None };
        }
    }
}
