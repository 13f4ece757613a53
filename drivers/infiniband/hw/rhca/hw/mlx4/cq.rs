// SPDX-License-Identifier: GPL-2.0

//! ConnectX's CQs.

use super::{
    queue::{Mapping, Record},
    stride, Mlx4, QueueMemory,
};
use crate::{
    icm::{arm_doorbell, commands::ModifyCq, CqEqs, CqOps, CqRequest},
    prelude::*,
    queue::ArmRequest,
};
use prm::{
    cmd::cap,
    connectx::{CqContext, CqRecord, MODIFY_CQ_MODERATE, MODIFY_CQ_RESIZE},
    regs::CQ_DOORBELL,
};

// The words of a CQ's doorbell record.
const CONSUMER_WORD: usize = 0;
const ARM_WORD: usize = 1;
/// The card counts CQEs in 24 bits.
const INDEX_MASK: u32 = (1 << 24) - 1;

impl CqOps for Mlx4 {
    type CqMemory = QueueMemory;
    type CqRecords = Record;

    fn cqe_stride(&self) -> usize {
        stride(&self.hca.limits, cap::CQE_64)
    }

    fn map_cq(&self, _cqn: u32, ring: &Arc<Buffer>) -> Result<(QueueMemory, Mapping, Record)> {
        self.map_with_record(ring)
    }

    fn cq_context(
        &self,
        _cqn: u32,
        request: CqRequest,
        eqs: CqEqs,
        memory: &QueueMemory,
    ) -> Result<impl Layout> {
        if request.timestamps && self.clock_khz() == 0 {
            return Err(EOPNOTSUPP);
        }
        Ok(CqContext {
            timestamps: request.timestamps,
            log_size: request.log_size,
            uar: memory.uar,
            eqn: eqs.completions,
            ring: memory.ring,
            record: memory.record,
            ..Default::default()
        })
    }

    fn resize_cq(&self, cqn: u32, log_size: u8, memory: &QueueMemory) -> Result {
        let context = CqContext {
            log_size,
            ring: memory.ring,
            ..Default::default()
        };
        let what = MODIFY_CQ_RESIZE;
        self.hca.run(&ModifyCq { cqn, context, what })
    }

    fn moderate_cq(&self, cqn: u32, max_count: u16, period: u16) -> Result {
        let context = CqContext {
            max_count,
            period,
            ..Default::default()
        };
        let what = MODIFY_CQ_MODERATE;
        self.hca.run(&ModifyCq { cqn, context, what })
    }

    #[inline(always)]
    fn update_cq(&self, _cqn: u32, record: &Record, consumer_index: u32, _freed: u32) -> Result {
        let words = CqRecord {
            consumer_index,
            ..Default::default()
        };
        record.write_word(CONSUMER_WORD, &words.encode())
    }

    #[inline(always)]
    fn arm_cq(&self, cqn: u32, record: &Record, request: ArmRequest) -> Result<bool> {
        let mut doorbell = arm_doorbell(cqn, request);
        doorbell.param &= INDEX_MASK;
        let words = CqRecord {
            sequence: doorbell.sequence,
            command: doorbell.command,
            arm_index: doorbell.param,
            ..Default::default()
        };
        record.write_word(ARM_WORD, &words.encode())?;
        self.hca
            .doorbells
            .try_ring64(CQ_DOORBELL, doorbell.encode())
    }
}
