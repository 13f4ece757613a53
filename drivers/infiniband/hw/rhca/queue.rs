// SPDX-License-Identifier: GPL-2.0

//! How the card reaches the memory of a queue.
//!
//! ConnectX is given a run of translation entries. InfiniHost is given the key of a region that
//! shows the queue at address 0.

use crate::{
    context::Context,
    hca::Hca,
    icm::Number,
    mtt::Mtt,
    pinned::Pinned,
    record::Record,
    verbs::mr::{self, Region},
};
use kernel::{
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::Arc,
};
use kext::dma::Buffer;
use prm::checked::Format;
use rdma::{mr::Access, umem::Pinner};

#[derive(Default)]
pub(crate) struct Mapping {
    /// InfiniHost: the region's key.
    pub(crate) lkey: u32,
    // In teardown order.
    _region: Option<KBox<Region>>,
    mtt: Option<Mtt>,
    _kernel: Option<Arc<Buffer>>,
    _user: Option<Pinned>,
    /// Were the domain's number used again, the queue could reach its next owner's regions.
    pd: Option<Arc<Number>>,
}

impl Mapping {
    /// Maps a kernel queue.
    pub(crate) fn kernel(hca: &Hca, pd: &Arc<Number>, memory: &Arc<Buffer>) -> Result<Self> {
        let size = memory.size();
        let pages = memory
            .blocks()
            .flat_map(|(address, len)| (address..address + len).step_by(PAGE_SIZE));
        let mtt = hca
            .pools
            .mtts
            .list(pages, size / PAGE_SIZE, PAGE_SHIFT as u32)?;
        let region = match hca.card.format() {
            Format::ConnectX => None,
            _ => {
                let shape = mr::Shape::Pages {
                    run: mtt.run(),
                    iova: 0,
                    length: size as u64,
                };
                let region = Region::new(hca, pd.value, Access::LOCAL_WRITE, shape)?;
                Some(KBox::new(region, GFP_KERNEL)?)
            }
        };
        Ok(Self {
            lkey: region.as_ref().map_or(0, |region| region.key),
            _region: region,
            mtt: Some(mtt),
            _kernel: Some(memory.clone()),
            _user: None,
            pd: Some(pd.clone()),
        })
    }

    /// Pins and maps a process's queue, which starts on a page boundary.
    pub(crate) fn pinned(
        hca: &Hca,
        memory: Pinner<'_>,
        address: u64,
        size: u64,
        access: Access,
    ) -> Result<Self> {
        let mut umem = memory.pin(address, size, access)?;
        let mtt = mr::translate(hca, &mut umem, 0)?;
        Ok(Self {
            mtt: Some(mtt),
            _user: Some(Pinned::new(&hca.card, umem)),
            ..Self::default()
        })
    }

    /// Uses a region that the process has registered in domain `pd`.
    pub(crate) fn registered(context: &Context, lkey: u32, pd: u32) -> Result<Self> {
        let pd = context
            .queue_keys
            .find(lkey)
            .filter(|owner| owner.value == pd)
            .ok_or(EINVAL)?;
        Ok(Self {
            lkey,
            pd: Some(pd),
            ..Self::default()
        })
    }

    /// InfiniHost: the region's protection domain.
    pub(crate) fn pd(&self) -> u32 {
        self.pd.as_ref().map_or(0, |pd| pd.value)
    }

    /// ConnectX: the translation entries.
    pub(crate) fn mtt(&self) -> Result<&Mtt> {
        self.mtt.as_ref().ok_or(EINVAL)
    }
}

/// What a queue has in host memory, and the UAR through which it is rung.
pub(crate) struct Backing {
    pub(crate) mapping: Mapping,
    /// A completion queue's consumer and arm records; otherwise the receive and send records.
    pub(crate) records: [Record; 2],
    pub(crate) uar: u32,
}
