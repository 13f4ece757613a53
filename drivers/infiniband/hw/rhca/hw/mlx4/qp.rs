// SPDX-License-Identifier: GPL-2.0

//! ConnectX's QPs, and their part in multicast groups.

use super::{Mlx4, QueueMemory, Sq};
use crate::{
    icm::{KernelQp, MgmOps, QpOps, RESET_FROM_ANY_STATE},
    prelude::*,
    queue::{CountedRq, QpLayout},
};
use prm::connectx::{QpContext, QpPath};

/// The low bits of every schedule queue's number.
const DEFAULT_SCHED_LOW: u8 = 3;
/// With counters off, this index selects no counter.
pub(crate) const NO_COUNTER: u8 = 0xff;
/// RoCE v2 spreads its flows over the UDP source ports from here on.
const FIRST_SOURCE_PORT: u16 = 0xc000;

/// A path that has only the schedule queue of `port` and `sl`. Nothing else says which port it uses.
pub(crate) fn scheduled(port: u8, sl: u8) -> QpPath {
    QpPath {
        sched_high: true,
        port_index: port == 2,
        sl,
        sched_low: DEFAULT_SCHED_LOW,
        ..Default::default()
    }
}

/// The UDP source port of a QP's packets. Both ends of a connection get the same.
pub(crate) fn roce_source_port(qpn: u32, dest_qpn: u32) -> u16 {
    let fold = |qpn: u32| (qpn ^ (qpn >> u16::BITS)) as u16;
    let peer = if dest_qpn == qpn { 0 } else { fold(dest_qpn) };
    FIRST_SOURCE_PORT | (fold(qpn) ^ peer)
}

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
    type Rq = CountedRq;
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
            sq: Sq::new(qpn, &buffer, &layout.send)?,
            rq: CountedRq::new(&buffer, layout.recv, record)?,
            buffer,
        })
    }
}
