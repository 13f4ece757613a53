// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's CQs.

use super::{
    queue::{Mapping, RecordMode},
    Mode, Mthca, QueueMemory,
};
use crate::{
    icm::{commands::ModifyCq, CqEqs, CqOps, CqRequest, IcmFamily},
    prelude::*,
    queue::{ArmRequest, Doorbells},
};
use prm::{
    infinihost::{CqContext, Cqe, RecordType},
    regs::{CqDoorbell, CQ_DOORBELL},
};

/// The op modifier of RESIZE_CQ.
const RESIZE: u8 = 1;

/// The two doorbell records of a CQ, or their indexes.
#[derive(Clone, Copy)]
pub(crate) struct CqRecords<R> {
    pub(crate) consumer: R,
    pub(crate) arm: R,
}

/// The part of a mode that runs CQs. See [`CqOps`].
pub(crate) trait CqMode: RecordMode {
    /// The part of a CQ's context that depends on the mode.
    fn own_cq_context(records: CqRecords<Self::RecordIndex>) -> CqContext;

    fn update_cq(
        doorbells: &Doorbells,
        cqn: u32,
        record: &Self::Record,
        consumer: u32,
        freed: u32,
    ) -> Result;

    /// Writes a request for an event to `record`, and returns the doorbell that must follow.
    fn prepare_arm(cqn: u32, record: &Self::Record, request: ArmRequest) -> Result<CqDoorbell>;
}

impl<M: Mode> CqOps for Mthca<M> {
    type CqMemory = QueueMemory<CqRecords<M::RecordIndex>>;
    type CqRecords = CqRecords<M::Record>;

    fn cqe_stride(&self) -> usize {
        Cqe::SIZE
    }

    fn map_cq(
        &self,
        cqn: u32,
        ring: &Arc<Buffer>,
    ) -> Result<(Self::CqMemory, Mapping, Self::CqRecords)> {
        let (consumer_index, consumer) = self.mode.record(&self.hca, RecordType::CQ_SET_CI, cqn)?;
        let (arm_index, arm) = self.mode.record(&self.hca, RecordType::CQ_ARM, cqn)?;
        let mapping = self.map_queue(&self.hca.pd, ring)?;
        let indexes = CqRecords {
            consumer: consumer_index,
            arm: arm_index,
        };
        let memory = self.queue_memory(&mapping, indexes);
        Ok((memory, mapping, CqRecords { consumer, arm }))
    }

    fn cq_context(
        &self,
        cqn: u32,
        request: CqRequest,
        eqs: CqEqs,
        memory: &Self::CqMemory,
    ) -> Result<impl Layout> {
        if request.timestamps {
            return Err(EOPNOTSUPP);
        }
        Ok(CqContext {
            translate: true,
            log_size: request.log_size,
            uar: memory.uar,
            error_eqn: eqs.errors,
            eqn: eqs.completions,
            pd: memory.pd,
            lkey: memory.lkey,
            cqn,
            ..M::own_cq_context(memory.records)
        })
    }

    fn resize_cq(&self, cqn: u32, log_size: u8, memory: &Self::CqMemory) -> Result {
        let context = CqContext {
            log_size,
            lkey: memory.lkey,
            ..Default::default()
        };
        let what = RESIZE;
        self.hca.run(&ModifyCq { cqn, context, what })
    }

    #[inline(always)]
    fn update_cq(&self, cqn: u32, records: &Self::CqRecords, consumer: u32, freed: u32) -> Result {
        M::update_cq(&self.hca.doorbells, cqn, &records.consumer, consumer, freed)
    }

    #[inline(always)]
    fn arm_cq(&self, cqn: u32, records: &Self::CqRecords, request: ArmRequest) -> Result<bool> {
        let doorbell = M::prepare_arm(cqn, &records.arm, request)?;
        self.hca
            .doorbells
            .try_ring64(CQ_DOORBELL, doorbell.encode())
    }
}
