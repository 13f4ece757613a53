// SPDX-License-Identifier: GPL-2.0

//! A process's memory that the card has been shown: pinning it, and listing it in the MTT.

use crate::{
    icm::{Hca, Mtt},
    pci::Card,
    prelude::*,
    queue::RECORD_PAGE_SIZE,
};
use kext::pci::Function;
use prm::cmd::ICM_PAGE_SHIFT;
use rdma::{
    mr::{Access, UserRange},
    umem::{Pinner, Umem},
};

/// Dropping this unpins the memory, or on a stopped card leaves that to the reset.
pub(crate) struct Pinned {
    /// `None` only while it is dropped.
    umem: Option<Umem>,
    function: Arc<Function>,
}

impl Pinned {
    pub(super) fn new(card: &Card, umem: Umem) -> Self {
        Self {
            umem: Some(umem),
            function: card.function.clone(),
        }
    }

    pub(super) fn umem(&mut self) -> Result<&mut Umem> {
        self.umem.as_mut().ok_or(EINVAL)
    }

    /// Pins the page of doorbell records at `address`. Returns its DMA address too.
    pub(super) fn record_page(
        card: &Card,
        pinner: Pinner<'_>,
        address: u64,
    ) -> Result<(Self, u64)> {
        let mut umem = pinner.pin(address, RECORD_PAGE_SIZE.into(), Access::LOCAL_WRITE)?;
        let dma_address = umem.pages(RECORD_PAGE_SIZE as usize, address)?.next();
        Ok((Self::new(card, umem), dma_address.ok_or(EINVAL)?))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.function.dispose(self.umem.take());
    }
}

/// Pinned memory, and its entries in the MTT.
pub(crate) struct UserPages {
    pub(super) mtt: Mtt,
    /// `None` only while it is dropped.
    umem: Option<Umem>,
}

impl Drop for UserPages {
    /// As for [`Pinned`]. The region or the queue has gone before, so the card no longer reads the MTT.
    fn drop(&mut self) {
        self.mtt.card().function.dispose(self.umem.take());
    }
}

impl UserPages {
    /// Lists `umem` in pages that are as large as its address `iova` allows.
    pub(super) fn new(hca: &Hca, mut umem: Umem, iova: u64) -> Result<Self> {
        let sizes = !(hca.limits.min_page_size.max(1 << ICM_PAGE_SHIFT) - 1);
        let pages = umem.pages(sizes as usize, iova)?;
        let (count, shift) = (pages.len(), pages.shift());
        Ok(Self {
            mtt: hca.pools.mtts.list(pages, count, shift)?,
            umem: Some(umem),
        })
    }

    pub(super) fn is_writable(&self) -> bool {
        self.umem.as_ref().is_some_and(Umem::is_writable)
    }
}

/// Fails for a region that is empty, or whose addresses wrap.
pub(super) fn check_range(range: UserRange) -> Result {
    let last = range
        .length
        .checked_sub(1)
        .and_then(|last| range.iova.checked_add(last));
    last.map(drop).ok_or(EINVAL)
}
