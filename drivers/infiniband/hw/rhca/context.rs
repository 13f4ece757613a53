// SPDX-License-Identifier: GPL-2.0

//! What a process has when it has the device open.

use crate::{
    cmd::{commands::UnmapIcm, Loan},
    hca::Hca,
    icm::Number,
    pinned::Pinned,
    record::{self, Record, RECORDS_PER_PAGE, RECORDS_PER_UAR, RECORD_PAGE_SIZE},
    registry::Registry,
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{new_mutex, Arc, Mutex},
};
use rdma::{mr::Access, umem::Pinner};

pub(crate) type User<'a> = rdma::context::User<'a, Arc<Context>>;

/// A pinned page of a process's doorbell records.
struct Page {
    // In teardown order.
    /// On a mem-free card. Such a page stays until the device is closed, as in the provider.
    loan: Option<Loan<UnmapIcm>>,
    _memory: Pinned,
    address: u64,
    dma_address: u64,
    users: u64,
}

impl Page {
    fn pin(hca: &Hca, memory: Pinner<'_>, address: u64) -> Result<Self> {
        let mut umem = memory.pin(address, RECORD_PAGE_SIZE, Access::LOCAL_WRITE)?;
        let dma_address = umem
            .pages(RECORD_PAGE_SIZE as usize, address)?
            .next()
            .ok_or(EINVAL)?;
        Ok(Self {
            loan: None,
            _memory: Pinned::new(&hca.card, umem),
            address,
            dma_address,
            users: 0,
        })
    }
}

#[pin_data]
pub(crate) struct Context {
    /// The domains of the process's regions that start at address 0, by key. Only those can hold
    /// its InfiniHost queues.
    pub(crate) queue_keys: Arc<Registry<Number>>,
    // In teardown order.
    #[pin]
    pages: Mutex<RBTree<u64, Page>>,
    pub(crate) uar: Number,
    pub(crate) hca: Arc<Hca>,
}

impl Context {
    pub(crate) fn new(hca: &Arc<Hca>) -> Result<Arc<Self>> {
        let (uar, queue_keys) = (hca.pools.uars.alloc()?, Registry::new()?);
        Arc::pin_init(
            pin_init!(Self { queue_keys, pages <- new_mutex!(RBTree::new()), uar, hca: hca.clone() }),
            GFP_KERNEL,
        )
    }

    /// Uses the page `key`, which lies at `address`. Gives its DMA address.
    fn use_page(
        self: &Arc<Self>,
        key: u64,
        address: u64,
        pin: impl FnOnce() -> Result<Page>,
    ) -> Result<(UserRecord, u64)> {
        let mut pages = self.pages.lock();
        if pages.get(&key).is_none() {
            let node = RBTreeNodeReservation::new(GFP_KERNEL)?;
            pages.insert(node.into_node(key, pin()?));
        }
        let page = pages
            .get_mut(&key)
            .filter(|page| page.address == address)
            .ok_or(EINVAL)?;
        page.users += 1;
        Ok((
            UserRecord {
                context: self.clone(),
                key,
            },
            page.dma_address,
        ))
    }

    /// The ConnectX record of `size` bytes at `address`.
    pub(crate) fn record_at(
        self: &Arc<Self>,
        memory: Pinner<'_>,
        address: u64,
        size: u64,
    ) -> Result<Record> {
        if address.checked_rem(size) != Some(0) {
            return Err(EINVAL);
        }
        let offset = address % RECORD_PAGE_SIZE;
        let page = address - offset;
        let (record, dma_address) =
            self.use_page(page, page, || Page::pin(&self.hca, memory, page))?;
        Ok(Record::user(dma_address + offset, record))
    }

    /// The mem-free record `index`, which lies in the page at `address`.
    pub(crate) fn record_in(
        self: &Arc<Self>,
        memory: Pinner<'_>,
        address: u64,
        index: u32,
    ) -> Result<Record> {
        if index >= RECORDS_PER_UAR || address % RECORD_PAGE_SIZE != 0 {
            return Err(EINVAL);
        }
        let (hca, nth) = (&self.hca, index / RECORDS_PER_PAGE);
        let (record, _) = self.use_page(nth.into(), address, || {
            let mut page = Page::pin(hca, memory, address)?;
            let uarc = record::uarc_address(&hca.plan, self.uar.value);
            page.loan = Some(record::map_page(&hca.card, uarc, nth, page.dma_address)?);
            Ok(page)
        })?;
        Ok(Record::user(index.into(), record))
    }
}

/// Keeps a page of records pinned.
pub(crate) struct UserRecord {
    context: Arc<Context>,
    key: u64,
}

impl Drop for UserRecord {
    fn drop(&mut self) {
        let mut pages = self.context.pages.lock();
        let Some(page) = pages.get_mut(&self.key) else {
            return;
        };
        page.users -= 1;
        // The process may put other memory at this address now.
        if page.users == 0 && page.loan.is_none() {
            pages.remove(&self.key);
        }
    }
}
