// SPDX-License-Identifier: GPL-2.0

//! What a process has on a ConnectX: its UAR, its pages of doorbell records, and its queues' memory.

use crate::{
    hw::mlx4::{Mlx4, QueueMemory},
    ib::{
        pinned::{Pinned, UserPages},
        verbs::{User, UserQueue},
    },
    icm::{IcmFamily, Number},
    pci::Card,
    prelude::*,
    queue::RECORD_PAGE_SIZE,
};
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use rdma::{mr::Access, umem::Pinner};

struct RecordPage {
    _pinned: Pinned,
    dma_address: u64,
    users: u64,
}

#[pin_data]
pub(crate) struct Context {
    /// By their address in the process.
    #[pin]
    pages: Mutex<RBTree<u64, RecordPage>>,
    uar: Number,
}

impl Context {
    pub(super) fn new(uar: Number) -> Result<Arc<Self>> {
        let init = pin_init!(Self { pages <- new_mutex!(RBTree::new()), uar });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Pins the record of `size` bytes at `address`. Returns its DMA address too.
    fn pin_record(
        self: &Arc<Self>,
        card: &Card,
        pinner: Pinner<'_>,
        address: u64,
        size: usize,
    ) -> Result<(UserRecord, u64)> {
        if address.checked_rem(size as u64) != Some(0) {
            return Err(EINVAL);
        }
        let offset = address % u64::from(RECORD_PAGE_SIZE);
        let (address, mut pages) = (address - offset, self.pages.lock());
        if pages.get(&address).is_none() {
            let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
            let (_pinned, dma_address) = Pinned::record_page(card, pinner, address)?;
            let page = RecordPage {
                _pinned,
                dma_address,
                users: 0,
            };
            pages.insert(node.into_node(address, page));
        }
        let page = pages.get_mut(&address).ok_or(EINVAL)?;
        page.users += 1;
        let context = self.clone();
        Ok((UserRecord { context, address }, page.dma_address + offset))
    }
}

/// Keeps a page of doorbell records pinned.
pub(crate) struct UserRecord {
    context: Arc<Context>,
    address: u64,
}

impl Drop for UserRecord {
    fn drop(&mut self) {
        let mut pages = self.context.pages.lock();
        let Some(page) = pages.get_mut(&self.address) else {
            return;
        };
        page.users -= 1;
        // The process may put other memory at this address now.
        if page.users == 0 {
            pages.remove(&self.address);
        }
    }
}

/// Pins the `size` bytes of a process's queue, which starts on a page boundary.
pub(super) fn pin_ring(
    hw: &Mlx4,
    user: &User<'_, Mlx4>,
    (address, size): (u64, u64),
    access: Access,
) -> Result<UserPages> {
    UserPages::new(hw.hca(), user.memory.pin(address, size, access)?, 0)
}

/// Pins a process's queue, and its doorbell record if it has one. Each is an address and a size.
pub(super) fn pin_queue(
    hw: &Mlx4,
    user: &User<'_, Mlx4>,
    ring: (u64, u64),
    access: Access,
    record: Option<(u64, usize)>,
) -> Result<(QueueMemory, UserQueue<Mlx4>)> {
    let ring = pin_ring(hw, user, ring, access)?;
    let pin = |(address, size)| {
        user.context
            .pin_record(hw.hca().card(), user.memory, address, size)
    };
    let (_records, dma_address) = record.map(pin).transpose()?.unzip();
    let memory = QueueMemory::new(&ring.mtt, dma_address.unwrap_or(0), &user.context.uar)?;
    Ok((memory, UserQueue { ring, _records }))
}
