// SPDX-License-Identifier: GPL-2.0

//! How an InfiniHost finds a queue: by the L_Key of a region that shows it at address 0.

use super::{Mode, Mthca};
use crate::{
    icm::{Hca, IcmFamily, Mpt, MptOps, Mtt, Number, Region, Rights},
    prelude::*,
    queue::OwnerFlag,
};
use prm::infinihost::RecordType;

/// The part of a mode that makes doorbell records. Tavor has none, and `()` for both types.
pub(crate) trait RecordMode: Send + Sync + Sized + 'static {
    /// A record of the kernel's.
    type Record: Send + Sync;
    /// How a context names a record, the kernel's or a process's.
    type RecordIndex: Copy + Send + Sync + Unpin;

    /// Makes the record of this `kind` for the queue `number`.
    fn record(
        &self,
        hca: &Hca,
        kind: RecordType,
        number: u32,
    ) -> Result<(Self::RecordIndex, Self::Record)>;
}

/// What the context of a CQ, an SRQ or a QP says of its memory. `R` names its doorbell records.
#[derive(Clone, Copy)]
pub(crate) struct QueueMemory<R> {
    pub(crate) lkey: u32,
    /// The PD of that region.
    pub(crate) pd: u32,
    pub(crate) uar: u32,
    pub(crate) records: R,
}

pub(crate) struct Mapping {
    pub(super) lkey: u32,
    // In teardown order.
    _mpt: Mpt,
    _mtt: Mtt,
    _memory: Arc<Buffer>,
    /// If the PD's number were used again, the queue could reach its next owner's regions.
    pub(super) pd: Arc<Number>,
}

impl<M: Mode> Mthca<M> {
    /// Describes a kernel queue.
    pub(super) fn queue_memory<R>(&self, mapping: &Mapping, records: R) -> QueueMemory<R> {
        QueueMemory {
            lkey: mapping.lkey,
            pd: mapping.pd.value,
            uar: self.hca.uar.value,
            records,
        }
    }
}

impl<M: Mode> IcmFamily for Mthca<M> {
    const READS_CONTEXTS_BACK: bool = true;

    type OwnerBit = OwnerFlag;
    type Mapping = Mapping;

    fn hca(&self) -> &Hca {
        &self.hca
    }

    fn map_queue(&self, pd: &Arc<Number>, memory: &Arc<Buffer>) -> Result<Mapping> {
        let mtt = self.hca.pools.mtts.list_buffer(memory)?;
        let region = Region {
            pd: pd.value,
            rights: Rights {
                local_write: true,
                ..Default::default()
            },
            mtt: Some(&mtt),
            iova: 0,
            length: memory.size() as u64,
        };
        let mpt = Mpt::for_region(self, &region)?;
        Ok(Mapping {
            lkey: Self::public_key(mpt.stored_key),
            _mpt: mpt,
            _mtt: mtt,
            _memory: memory.clone(),
            pd: pd.clone(),
        })
    }
}
