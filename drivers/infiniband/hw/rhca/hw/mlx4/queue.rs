// SPDX-License-Identifier: GPL-2.0

//! How a ConnectX finds a queue: by a run of MTT entries, and the DMA address of a doorbell record.

use super::{uar_number, Mlx4};
use crate::{
    icm::{Hca, IcmFamily, Mtt, Number},
    prelude::*,
    queue::{doorbell, PassParity, RECORD_PAGE_SIZE},
};
use core::fmt;
use prm::connectx as layout;

pub(crate) type Record = doorbell::Record<()>;

/// What the context of a CQ, an SRQ or a QP says of its memory.
#[derive(Clone, Copy)]
pub(crate) struct QueueMemory {
    pub(crate) ring: layout::Ring,
    /// The DMA address of the doorbell record, or 0 if there is none.
    pub(crate) record: u64,
    pub(crate) uar: u32,
}

impl QueueMemory {
    /// `uar` is a page of the UAR BAR.
    pub(crate) fn new(mtt: &Mtt, record: u64, uar: &Number) -> Result<Self> {
        Ok(Self {
            ring: ring(mtt)?,
            record,
            uar: uar_number(uar.value),
        })
    }
}

/// How contexts name a queue's pages.
pub(crate) fn ring(mtt: &Mtt) -> Result<layout::Ring> {
    Ok(layout::Ring {
        log_page_size: mtt.log_page_size()?,
        mtt_address: mtt.offset(),
    })
}

pub(crate) struct Mapping {
    // In teardown order.
    pub(super) mtt: Mtt,
    _memory: Arc<Buffer>,
}

impl IcmFamily for Mlx4 {
    const READS_CONTEXTS_BACK: bool = false;

    type OwnerBit = PassParity;
    type Mapping = Mapping;

    fn hca(&self) -> &Hca {
        &self.hca
    }

    fn show_features(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:#?}", self.features)
    }

    fn map_queue(&self, _pd: &Arc<Number>, memory: &Arc<Buffer>) -> Result<Mapping> {
        Ok(Mapping {
            mtt: self.hca.pools.mtts.list_buffer(memory)?,
            _memory: memory.clone(),
        })
    }
}

impl Mlx4 {
    /// Maps the `buffer` of a kernel queue, and gives it a doorbell record.
    pub(super) fn map_with_record(
        &self,
        buffer: &Arc<Buffer>,
    ) -> Result<(QueueMemory, Mapping, Record)> {
        let new_page = |_| Ok(((), self.hca.queue_buffer(RECORD_PAGE_SIZE)?));
        let record = self.records.alloc(new_page)?;
        let mapping = self.map_queue(&self.hca.pd, buffer)?;
        let memory = QueueMemory::new(&mapping.mtt, record.dma_address()?, &self.hca.uar)?;
        Ok((memory, mapping, record))
    }
}
