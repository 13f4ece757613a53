// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's QPs, and their part in multicast groups.

use super::{wqe::Rq, Mode, Mthca, QueueMemory, Sq};
use crate::{
    icm::{IcmFamily, KernelQp, MgmOps, Number, QpOps, RESET_FROM_ANY_STATE},
    prelude::*,
    queue::{QpLayout, WqLayout},
};
use prm::infinihost::{QpContext, RecordType};

/// One bit less than a QPN has, as all ones stand for multicast.
const QPN_MASK: u32 = (1 << 23) - 1;
/// In the op modifier of TO_RST_QP: no context is wanted back.
const RESET_WITHOUT_CONTEXT: u8 = 1 << 0;

/// The indexes of a QP's two doorbell records.
#[derive(Clone, Copy)]
pub(crate) struct QpRecords<I> {
    pub(crate) recv: I,
    pub(crate) send: I,
}

impl<M: Mode> QpOps for Mthca<M> {
    const RESET_MODIFIER: u8 = RESET_FROM_ANY_STATE | RESET_WITHOUT_CONTEXT;

    type QpContext = QpContext;
    type QpMemory = QueueMemory<QpRecords<M::RecordIndex>>;
    type Sq = Sq<M>;
    type Rq = Rq<M>;

    /// The card checks the bits above the index, which keeps late packets from a new QP.
    fn qpn(&self, index: u32, tag: u16) -> u32 {
        ((u32::from(tag) << self.hca.plan.qp.log_count()) | index) & QPN_MASK
    }
}

impl<M: Mode> MgmOps for Mthca<M> {
    const COUNTS_MEMBERS: bool = false;
    const EMPTIES_BEFORE_FREEING: bool = true;
}

impl<M: Mode> Mthca<M> {
    /// Makes the memory and the queues of a kernel QP. Each send WQE gets an annex of `annex_size`
    /// bytes, which is a power of two or 0.
    pub(crate) fn kernel_qp(
        &self,
        qpn: u32,
        pd: &Arc<Number>,
        layout: &QpLayout,
        annex_size: u32,
    ) -> Result<KernelQp<Self>> {
        let annexes = annex_size
            .checked_ilog2()
            .map_or(WqLayout::default(), |shift| WqLayout {
                count: layout.send.count,
                shift,
                offset: layout.send.end().next_multiple_of(annex_size),
                ..Default::default()
            });
        let size = layout.size().max(annexes.end());
        if size == 0 {
            return Err(EINVAL);
        }
        let buffer = self.hca.queue_buffer(size)?;
        let (recv, recv_record) = self.mode.record(&self.hca, RecordType::RQ, qpn)?;
        let (send, send_record) = self.mode.record(&self.hca, RecordType::SQ, qpn)?;
        let mapping = self.map_queue(pd, &buffer)?;
        Ok(KernelQp {
            memory: self.queue_memory(&mapping, QpRecords { recv, send }),
            sq: Sq {
                qpn,
                slots: layout.send.slots(&buffer)?,
                lkey: mapping.lkey,
                layout: layout.send,
                annexes: annexes.slots(&buffer)?,
                record: send_record,
            },
            rq: Rq::new(qpn, false, &buffer, layout.recv, recv_record)?,
            mapping,
            buffer,
        })
    }
}
