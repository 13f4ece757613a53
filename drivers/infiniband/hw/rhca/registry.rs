// SPDX-License-Identifier: GPL-2.0

//! Finding objects by number, also from an interrupt.

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};
use rdma::event::{CqHandle, DeviceHandle, QpHandle, SrqHandle};

#[pin_data]
pub(crate) struct Registry<T: ?Sized> {
    #[pin]
    entries: SpinLockIrq<RBTree<u32, Arc<T>>>,
}

impl<T: ?Sized> Registry<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { entries <- new_spinlock_irq!(RBTree::new()) }),
            GFP_KERNEL,
        )
    }

    /// Lists `value` under a `number` that the caller owns, until the result is dropped.
    pub(crate) fn list(self: &Arc<Self>, number: u32, value: Arc<T>) -> Result<Listed<T>> {
        self.insert(number, value)?;
        Ok(Listed {
            registry: self.clone(),
            number,
        })
    }

    /// The same, until the caller [removes](Self::remove) it.
    pub(crate) fn insert(&self, number: u32, value: Arc<T>) -> Result {
        let node = RBTreeNode::new(number, value, GFP_KERNEL)?;
        let _replaced = self.entries.lock().insert(node);
        Ok(())
    }

    pub(crate) fn remove(&self, number: u32) {
        // The entry is dropped after the lock.
        let _entry = self.entries.lock().remove_node(&number);
    }

    pub(crate) fn find(&self, number: u32) -> Option<Arc<T>> {
        self.entries.lock().get(&number).cloned()
    }

    /// The entry with the lowest number from `start` on.
    pub(crate) fn first_from(&self, start: u32) -> Option<(u32, Arc<T>)> {
        let entries = self.entries.lock();
        let cursor = entries.cursor_lower_bound(&start)?;
        let (number, value) = cursor.current();
        Some((*number, value.clone()))
    }
}

/// Whom a card's events go to.
pub(crate) struct Listeners {
    pub(crate) device: Arc<DeviceHandle>,
    pub(crate) cqs: Arc<Registry<CqHandle>>,
    pub(crate) qps: Arc<Registry<QpHandle>>,
    pub(crate) srqs: Arc<Registry<SrqHandle>>,
}

impl Listeners {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            device: DeviceHandle::new()?,
            cqs: Registry::new()?,
            qps: Registry::new()?,
            srqs: Registry::new()?,
        })
    }
}

pub(crate) struct Listed<T: ?Sized> {
    registry: Arc<Registry<T>>,
    number: u32,
}

impl<T: ?Sized> Listed<T> {
    pub(crate) fn get(&self) -> Option<Arc<T>> {
        self.registry.find(self.number)
    }
}

impl<T: ?Sized> Drop for Listed<T> {
    fn drop(&mut self) {
        self.registry.remove(self.number);
    }
}
