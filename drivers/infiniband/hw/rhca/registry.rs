// SPDX-License-Identifier: GPL-2.0

//! Finding objects by number, also from an interrupt.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

#[pin_data]
pub(crate) struct Registry<T> {
    #[pin]
    entries: SpinLockIrq<RBTree<u32, Arc<T>>>,
}

impl<T> Registry<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { entries <- new_spinlock_irq!(RBTree::new()) }),
            GFP_KERNEL,
        )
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
}

pub(crate) struct Listed<T> {
    registry: Arc<Registry<T>>,
    number: u32,
}

impl<T> Drop for Listed<T> {
    fn drop(&mut self) {
        // The entry is dropped after the lock.
        let _entry = self.registry.entries.lock().remove_node(&self.number);
    }
}
