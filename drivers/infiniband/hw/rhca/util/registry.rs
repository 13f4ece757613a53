// SPDX-License-Identifier: GPL-2.0

//! A map from numbers to shared objects, which can be searched from an interrupt.

use crate::prelude::*;
use kernel::rbtree::{RBTree, RBTreeNode};

#[pin_data]
pub(crate) struct Registry<T: ?Sized> {
    #[pin]
    entries: SpinLockIrq<RBTree<u32, Arc<T>>>,
}

impl<T: ?Sized> Registry<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self { entries <- new_spinlock_irq!(RBTree::new()) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Lists `value` under a `number` that the caller owns, until the result is dropped.
    pub(crate) fn list(self: &Arc<Self>, number: u32, value: Arc<T>) -> Result<Listed<T>> {
        let node = RBTreeNode::new(number, value, GFP_KERNEL)?;
        let _replaced = self.entries.lock().insert(node);
        Ok(Listed {
            registry: self.clone(),
            number,
        })
    }

    pub(crate) fn find(&self, number: u32) -> Option<Arc<T>> {
        self.entries.lock().get(&number).cloned()
    }

    /// The entries, in the order of their numbers. The lock is not held between them.
    pub(crate) fn values(&self) -> impl Iterator<Item = Arc<T>> + '_ {
        let mut next = Some(0);
        core::iter::from_fn(move || {
            let entries = self.entries.lock();
            let cursor = entries.cursor_lower_bound(&next?)?;
            let (number, value) = cursor.current();
            next = number.checked_add(1);
            Some(value.clone())
        })
    }
}

/// An entry of a [`Registry`]. Dropping this removes it.
pub(crate) struct Listed<T: ?Sized> {
    registry: Arc<Registry<T>>,
    number: u32,
}

impl<T: ?Sized> Drop for Listed<T> {
    fn drop(&mut self) {
        // The entry is dropped after the lock.
        let _entry = self.registry.entries.lock().remove_node(&self.number);
    }
}
