// SPDX-License-Identifier: GPL-2.0

//! The pages in which a process keeps doorbell records, for a card that finds each by its DMA address.

use super::pinned::Pinned;
use crate::{pci::Card, prelude::*, queue::RECORD_PAGE_SIZE};
use kernel::rbtree::{RBTree, RBTreeNodeReservation};
use rdma::umem::Pinner;

/// An address space, and a page's address in it. A child that inherits a context has its own pages at
/// its parent's addresses. A pinned page keeps its address space, so no other can take that place.
type Place = (usize, u64);

struct RecordPage {
    _pinned: Pinned,
    dma_address: u64,
    users: u64,
}

#[pin_data]
pub(crate) struct RecordPages {
    #[pin]
    pages: Mutex<RBTree<Place, RecordPage>>,
}

impl RecordPages {
    pub(super) fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self { pages <- new_mutex!(RBTree::new()) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Pins the record of `size` bytes at `address`. Returns its DMA address too.
    pub(super) fn pin(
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
        let space = current!().mm().ok_or(EINVAL)?.as_raw().addr();
        let (place, mut pages) = ((space, address - offset), self.pages.lock());
        if pages.get(&place).is_none() {
            let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
            let (_pinned, dma_address) = Pinned::record_page(card, pinner, place.1)?;
            let page = RecordPage {
                _pinned,
                dma_address,
                users: 0,
            };
            pages.insert(node.into_node(place, page));
        }
        let page = pages.get_mut(&place).ok_or(EINVAL)?;
        page.users += 1;
        let owner = self.clone();
        Ok((UserRecord { owner, place }, page.dma_address + offset))
    }
}

/// Keeps a page of doorbell records pinned.
pub(crate) struct UserRecord {
    owner: Arc<RecordPages>,
    place: Place,
}

impl Drop for UserRecord {
    fn drop(&mut self) {
        let mut pages = self.owner.pages.lock();
        let Some(page) = pages.get_mut(&self.place) else {
            return;
        };
        page.users -= 1;
        // The process may put other memory at this address now.
        if page.users == 0 {
            pages.remove(&self.place);
        }
    }
}
