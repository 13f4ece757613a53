// SPDX-License-Identifier: GPL-2.0

//! ConnectX's QPs, and their part in multicast groups.

use super::{Mlx4, QueueMemory, Sq};
use crate::{
    icm::{KernelQp, MgmOps, QpOps, RESET_FROM_ANY_STATE},
    prelude::*,
    queue::{CountedRq, QpLayout},
};
use prm::connectx::QpContext;

/// What a QP's context says of its memory.
pub(crate) struct QpMemory {
    pub(crate) queue: QueueMemory,
    /// The send queue is not stamped, so the card must not read ahead in it.
    pub(crate) no_prefetch: bool,
    /// The card may write a short message into its receive WQE.
    pub(crate) inline_receive: bool,
}

impl QpOps for Mlx4 {
    const RESET_MODIFIER: u8 = RESET_FROM_ANY_STATE;

    type QpContext = QpContext;
    type QpMemory = QpMemory;
    type Sq = Sq;
    type Rq = CountedRq<false>;
}

impl MgmOps for Mlx4 {
    const COUNTS_MEMBERS: bool = true;
    const EMPTIES_BEFORE_FREEING: bool = false;
}

impl Mlx4 {
    /// Makes the memory and the queues of a kernel QP.
    pub(crate) fn kernel_qp(&self, qpn: u32, layout: &QpLayout) -> Result<KernelQp<Self>> {
        let buffer = self.hca.queue_buffer(layout.size())?;
        let (queue, mapping, record) = self.map_with_record(&buffer)?;
        Ok(KernelQp {
            memory: QpMemory {
                queue,
                no_prefetch: false,
                inline_receive: false,
            },
            mapping,
            sq: Sq {
                qpn,
                memory: buffer.clone(),
                layout: layout.send,
            },
            rq: CountedRq::new(buffer.clone(), layout.recv, record),
            buffer,
        })
    }
}
