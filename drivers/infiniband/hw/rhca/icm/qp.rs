// SPDX-License-Identifier: GPL-2.0

//! A queue pair (QP): its number, and the commands that change and read its context.

use super::{
    commands::{ModifyQp, QueryQp, ResetQp, QUERY_QP_SIZE},
    IcmFamily, Number,
};
use crate::{
    cmd::{Bytes, Engine, Failure},
    prelude::*,
    queue::{Owners, QueueOwner, RecvQueue, SendQueue},
    util::Listed,
};
use prm::{
    cmd::Opcode,
    qp::{QpOptions, QP_CONTEXT_OFFSET},
};

/// In the op modifier of TO_RST_QP: the QP may be in any state.
pub(crate) const RESET_FROM_ANY_STATE: u8 = 1 << 1;
/// The special QPs are QP0 of two ports, and then QP1 of both.
pub(crate) const SPECIAL_QPS_OF_A_KIND: u32 = 2;
/// See [`QpNumber::raw_packet`].
const RAW_PACKET_ALIGN: u32 = 1 << 8;
/// Marks the QPN of an XRC target.
const XRC_TARGET: u32 = 1 << 23;

/// The part of a family that runs QPs.
pub(crate) trait QpOps: IcmFamily {
    /// The op modifier of TO_RST_QP.
    const RESET_MODIFIER: u8;

    type QpContext: Layout;
    /// What a QP's context says of its WQEs, its doorbell records and its UAR.
    type QpMemory: Send + Sync;
    type Sq: SendQueue;
    type Rq: RecvQueue;

    /// The QPN of the QP at `index` in the table. `tag` differs from that of the last QP there.
    fn qpn(&self, index: u32, _tag: u16) -> u32 {
        index
    }
}

/// The memory and the queues of a new kernel QP.
pub(crate) struct KernelQp<F: QpOps> {
    pub(crate) memory: F::QpMemory,
    pub(crate) mapping: F::Mapping,
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) sq: F::Sq,
    pub(crate) rq: F::Rq,
}

/// A place in the QP table, and the QPN that it has for now.
pub(crate) struct QpNumber {
    index: Number,
    pub(crate) qpn: u32,
}

/// For a family whose QPNs have no tag.
impl From<Number> for QpNumber {
    fn from(index: Number) -> Self {
        let qpn = index.value;
        Self { index, qpn }
    }
}

impl QpNumber {
    pub(crate) fn any(hw: &impl QpOps) -> Result<Self> {
        let (index, tag) = hw.hca().pools.qps.alloc_tagged()?;
        let qpn = hw.qpn(index.value, tag);
        Ok(Self { index, qpn })
    }

    /// BlueFlame puts the QPN where a frame's WQE has its VLAN options, so bits 6 and 7 must be clear.
    pub(crate) fn raw_packet(hw: &impl QpOps) -> Result<Self> {
        let index = hw
            .hca()
            .pools
            .qps
            .alloc_run(1, RAW_PACKET_ALIGN)?
            .pop()
            .ok_or(ENOMEM)?;
        let qpn = index.value;
        Ok(Self { index, qpn })
    }

    pub(crate) fn xrc_target(hw: &impl QpOps) -> Result<Self> {
        let index = hw.hca().pools.qps.alloc()?;
        let qpn = index.value | XRC_TARGET;
        Ok(Self { index, qpn })
    }

    /// The number of QP0 (`kind` 0) or QP1 (`kind` 1) on a `port` that the card has.
    pub(crate) fn special(hw: &impl QpOps, kind: u32, port: u8) -> Result<Self> {
        let nth = u32::from(port).checked_sub(1).ok_or(EINVAL)?;
        let qpn = hw.hca().plan.special_qpn + kind * SPECIAL_QPS_OF_A_KIND + nth;
        let index = hw.hca().pools.qps.take(qpn)?;
        Ok(Self { index, qpn })
    }
}

/// A QP. The card has it in every state but reset. `B` holds its memory, which is dropped only when
/// the card has given the QP back. Its owner runs one command on it at a time.
pub(crate) struct Qp<F: QpOps, B> {
    pub(crate) memory: F::QpMemory,
    is_on_card: Atomic<bool>,
    // In teardown order.
    _listed: Listed<dyn QueueOwner>,
    pub(crate) backing: B,
    number: QpNumber,
    pub(crate) hw: Arc<F>,
}

impl<F: QpOps, B> Qp<F, B> {
    /// Makes a QP in the reset state.
    pub(crate) fn new(
        hw: &Arc<F>,
        owners: &Owners,
        number: QpNumber,
        owner: Arc<dyn QueueOwner>,
        (memory, backing): (F::QpMemory, B),
    ) -> Result<Self> {
        Ok(Self {
            memory,
            is_on_card: Atomic::new(false),
            _listed: owners.qps.list(number.index.value, owner)?,
            backing,
            number,
            hw: hw.clone(),
        })
    }

    pub(crate) fn qpn(&self) -> u32 {
        self.number.qpn
    }

    fn engine(&self) -> &Engine {
        &self.hw.hca().engine
    }

    /// Runs any transition but that to reset. `options` says which optional attributes it sets.
    pub(crate) fn modify(
        &self,
        opcode: Opcode,
        options: QpOptions,
        context: impl Layout,
        notify_drained: bool,
    ) -> Result {
        self.engine().run(&ModifyQp {
            opcode,
            qpn: self.qpn(),
            notify_drained,
            options,
            context,
        })?;
        self.is_on_card.store(true, Relaxed);
        Ok(())
    }

    /// Takes the QP back from the card. On a stopped card this cannot fail.
    pub(crate) fn reset(&self) -> Result<(), Failure> {
        let command = ResetQp {
            qpn: self.qpn(),
            op_modifier: F::RESET_MODIFIER,
        };
        if self.is_on_card.load(Relaxed) {
            match self.engine().try_run(&command) {
                Err(failure) if !self.engine().state.is_stopped() => return Err(failure),
                _ => self.is_on_card.store(false, Relaxed),
            }
        }
        Ok(())
    }

    /// The same, and a card that refuses is stopped.
    pub(crate) fn force_reset(&self) {
        if let Err(failure) = self.reset() {
            self.engine().state.stop(failure);
            self.is_on_card.store(false, Relaxed);
        }
    }

    /// The context of a QP that the card has.
    pub(crate) fn query(&self) -> Result<F::QpContext> {
        let Bytes::<QUERY_QP_SIZE>(reply) = self.engine().run(&QueryQp { qpn: self.qpn() })?;
        Ok(Layout::decode(&reply[QP_CONTEXT_OFFSET..]))
    }
}

impl<F: QpOps, B> Drop for Qp<F, B> {
    fn drop(&mut self) {
        self.force_reset();
    }
}
