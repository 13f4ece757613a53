// SPDX-License-Identifier: GPL-2.0

//! Creating and destroying queue pairs.

use super::{
    modify::{State, Transition},
    poll::Attachment,
    work::{Queues, Shape},
    Verbs,
};
use crate::{
    cmd::{commands::ConfSpecialQp, Loan},
    context::User,
    hca::Hca,
    icm::Number,
    queue::{Backing, Mapping},
    registry::Listed,
};
use kernel::{
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use kext::dma::Buffer;
use prm::infinihost::RecordType;
use rdma::{
    ah::Rate,
    event::QpHandle,
    qp::{CreateFlags, QpInit, QueuePairs},
    qp_attr::{QpAttr, QpCap, QpChange, QpReport, QpType},
    wr::{RecvList, SendList},
};

/// Marks the number of an XRC target.
const XRC_TARGET: u32 = 1 << 23;

/// What the sizes of a queue pair depend on.
pub(crate) struct Wanted {
    pub(crate) kind: QpType,
    /// Within the device's limits, but for the inline size.
    pub(crate) cap: QpCap,
    pub(crate) flags: CreateFlags,
    /// It has neither a shared receive queue nor XRC.
    pub(crate) own_receives: bool,
    pub(crate) pd: u32,
}

/// Where the queues of a queue pair lie in its memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct QpLayout {
    pub(crate) send: Shape,
    pub(crate) recv: Shape,
    /// See [`Queues::side`].
    pub(crate) side: Shape,
    pub(crate) max_inline: u32,
    pub(crate) no_prefetch: bool,
    pub(crate) inline_receive: bool,
}

impl QpLayout {
    pub(crate) fn size(&self) -> u32 {
        [self.send, self.recv, self.side]
            .iter()
            .map(|shape| shape.offset + shape.size())
            .fold(0, u32::max)
    }

    fn cap(&self) -> QpCap {
        QpCap {
            max_send_wr: self.send.max_wr,
            max_recv_wr: self.recv.max_wr,
            max_send_sge: self.send.max_sge,
            max_recv_sge: self.recv.max_sge,
            max_inline_data: self.max_inline,
        }
    }
}

/// The part of a family that runs queue pairs.
pub(crate) trait QpHal {
    /// Tells the card the numbers of QP0 and QP1.
    fn special_qps(&self, hca: &Hca) -> Result<KVec<Loan<ConfSpecialQp>>>;

    /// The number of the queue pair at `index` in the table. `tag` differs from that of the last one.
    fn qpn(&self, _hca: &Hca, index: u32, _tag: u16) -> u32 {
        index
    }

    fn kernel_qp(&self, hca: &Hca, wanted: &Wanted) -> Result<QpLayout>;

    /// Takes the memory that a process offers for a queue pair.
    fn user_qp(&self, hca: &Hca, wanted: &Wanted, user: &User<'_>) -> Result<(QpLayout, Backing)>;

    /// Runs any transition but that to reset.
    fn modify_qp(&self, hca: &Hca, transition: &Transition<'_>) -> Result;

    /// The modifier of the command that resets a queue pair from any state.
    fn reset_modifier(&self) -> u8;

    /// Reads the state and the attributes from a context.
    fn parse_qp(&self, hca: &Hca, context: &[u8]) -> Result<(prm::qp::QpState, QpAttr)>;

    /// The card's code for a rate limit on `port`.
    fn encode_rate(&self, hca: &Hca, port: u8, rate: Rate) -> u8;

    fn decode_rate(&self, hca: &Hca, port: u8, code: u8) -> Rate;
}

/// What never changes about a queue pair.
pub(crate) struct Setup {
    pub(crate) kind: QpType,
    pub(crate) qpn: u32,
    pub(crate) pd: u32,
    pub(crate) send_cqn: u32,
    pub(crate) recv_cqn: u32,
    pub(crate) srqn: Option<u32>,
    pub(crate) xrcdn: u32,
    /// The port of QP0 or QP1.
    pub(crate) special_port: u8,
    pub(crate) signal_all: bool,
    /// Kernel code posts to it, and so may use the privileged operations.
    pub(crate) privileged: bool,
    pub(crate) flags: CreateFlags,
    pub(crate) layout: QpLayout,
}

/// What only a kernel queue pair has.
pub(super) struct Kernel {
    /// To its one or two completion queues.
    pub(super) attachments: KVec<Attachment>,
    pub(super) queues: Arc<Queues>,
}

/// The boxes let it share a slab of 512 bytes with the core's part.
pub(crate) struct Qp {
    pub(super) state: Pin<KBox<Mutex<State>>>,
    pub(crate) setup: KBox<Setup>,
    // In teardown order.
    pub(super) listed: Listed<QpHandle>,
    pub(super) kernel: Option<KBox<Kernel>>,
    pub(crate) backing: KBox<Backing>,
    _number: Number,
    pub(super) hca: Arc<Hca>,
}

impl Drop for Qp {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        if let Err(failure) = self.reset(&mut state) {
            self.hca.card.stop(failure);
            // On a stopped card it cannot fail.
            let _ = self.reset(&mut state);
        }
    }
}

/// The part of `cap` that a QP of this `kind` can use.
///
/// An XRC target never sends. The core makes a process's as if for the kernel, so its send queue is
/// charged to nobody, and must be the smallest that the card takes.
fn usable(kind: QpType, cap: QpCap) -> QpCap {
    match kind {
        QpType::XrcTarget => QpCap {
            max_send_wr: 0,
            max_send_sge: 0,
            max_inline_data: 0,
            ..cap
        },
        _ => cap,
    }
}

impl Qp {
    pub(super) fn cap(&self) -> QpCap {
        usable(self.setup.kind, self.setup.layout.cap())
    }

    fn queues(&self) -> Result<&Queues> {
        Ok(&self.kernel.as_ref().ok_or(EINVAL)?.queues)
    }
}

impl Verbs {
    /// Gives a place in the table, and the number of the queue pair there.
    fn qp_number(&self, kind: QpType, port: u8) -> Result<(Number, u32)> {
        let hca = &*self.hca;
        if kind.is_special() {
            hca.port(port)?;
            let first = hca.plan.special_qpn + if kind == QpType::Smi { 0 } else { 2 };
            let qpn = first + u32::from(port) - 1;
            return Ok((hca.pools.qps.take(qpn)?, qpn));
        }
        let (number, tag) = hca.pools.qps.alloc_tagged()?;
        let qpn = match kind {
            QpType::XrcTarget => number.value | XRC_TARGET,
            _ => hca.family.qpn(hca, number.value, tag),
        };
        Ok((number, qpn))
    }
}

impl QueuePairs for Verbs {
    type Qp = Qp;

    fn create_qp(
        &self,
        init: QpInit<'_, Self>,
        user: Option<User<'_>>,
    ) -> Result<(Self::Qp, u32, QpCap)> {
        let (hca, kind) = (&self.hca, init.kind);
        let cap = usable(kind, init.cap);
        if cap.max_send_wr.max(cap.max_recv_wr) > hca.limits.max_qp_wr
            || cap.max_send_sge.max(cap.max_recv_sge) > hca.limits.max_sge
            || cap.max_inline_data > hca.limits.max_descriptor
            || (kind.is_special() && user.is_some())
        {
            return Err(EINVAL);
        }
        let (pd, send_cq, recv_cq) = match (kind, init.xrcd) {
            (QpType::XrcTarget, Some(xrcd)) => (Some(&xrcd.pd), Some(&xrcd.cq), Some(&xrcd.cq)),
            (QpType::XrcTarget, None) => return Err(EINVAL),
            (QpType::XrcInitiator, _) => (init.pd, init.send_cq, init.send_cq),
            _ => (init.pd, init.send_cq, init.recv_cq),
        };
        let ((pd, send_cq), recv_cq) = pd.zip(send_cq).zip(recv_cq).ok_or(EINVAL)?;
        let own_receives =
            init.srq.is_none() && !matches!(kind, QpType::XrcInitiator | QpType::XrcTarget);
        let wanted = Wanted {
            kind,
            cap,
            flags: init.flags,
            own_receives,
            pd: pd.value,
        };

        let (number, qpn) = self.qp_number(kind, init.port)?;
        let (layout, backing, memory) = match &user {
            Some(user) => hca
                .family
                .user_qp(hca, &wanted, user)
                .map(|(layout, backing)| (layout, backing, None))?,
            None => {
                let layout = hca.family.kernel_qp(hca, &wanted)?;
                let memory = Arc::new(
                    Buffer::new(&hca.card.function, layout.size() as usize)?,
                    GFP_KERNEL,
                )?;
                let records = [
                    hca.records.alloc(RecordType::RQ, qpn)?,
                    hca.records.alloc(RecordType::SQ, qpn)?,
                ];
                (
                    layout,
                    Backing {
                        mapping: Mapping::kernel(hca, pd, &memory)?,
                        records,
                        uar: hca.uar.value,
                    },
                    Some(memory),
                )
            }
        };
        let backing = KBox::new(backing, GFP_KERNEL)?;
        let setup = Setup {
            kind,
            qpn,
            pd: pd.value,
            send_cqn: send_cq.number.value,
            recv_cqn: recv_cq.number.value,
            srqn: init.srq.map(|srq| srq.number.value),
            xrcdn: init
                .xrcd
                .filter(|_| kind == QpType::XrcTarget)
                .map_or(0, |xrcd| xrcd.number.value),
            special_port: init.port,
            signal_all: init.signal_all,
            // The core makes a process's XRC target as if for the kernel.
            privileged: user.is_none() && kind != QpType::XrcTarget,
            flags: init.flags,
            layout,
        };

        let listed = hca
            .card
            .listeners
            .qps
            .list(number.value, init.handle.clone())?;
        let kernel = memory.map(|memory| -> Result<KBox<Kernel>> {
            let queues = Queues::new(
                &setup,
                &backing,
                memory,
                init.srq.and_then(|srq| srq.queue.clone()),
                init.handle,
            )?;
            let mut attachments = KVec::new();
            for cq in [send_cq, recv_cq]
                .iter()
                .take(if setup.send_cqn == setup.recv_cqn {
                    1
                } else {
                    2
                })
            {
                attachments.push(
                    cq.poller.as_ref().ok_or(EINVAL)?.attach(&queues)?,
                    GFP_KERNEL,
                )?;
            }
            Ok(KBox::new(
                Kernel {
                    attachments,
                    queues,
                },
                GFP_KERNEL,
            )?)
        });
        let kernel = kernel.transpose()?;

        let qp = Qp {
            state: KBox::pin_init(new_mutex!(State::new(init.port)), GFP_KERNEL)?,
            setup: KBox::new(setup, GFP_KERNEL)?,
            listed,
            kernel,
            backing,
            _number: number,
            hca: hca.clone(),
        };
        let shown = match kind {
            QpType::Smi => 0,
            QpType::Gsi => 1,
            _ => qpn,
        };
        let cap = qp.cap();
        Ok((qp, shown, cap))
    }

    fn modify_qp(&self, qp: &Self::Qp, change: &QpChange) -> Result {
        qp.modify(change)
    }

    fn query_qp(&self, qp: &Self::Qp) -> Result<QpReport> {
        qp.query()
    }

    fn post_send(&self, qp: &Self::Qp, requests: &mut SendList<'_, Self>) -> Result {
        qp.queues()?.post_send(&self.hca, requests)
    }

    fn post_recv(&self, qp: &Self::Qp, requests: &mut RecvList<'_>) -> Result {
        qp.queues()?.post_recv(&self.hca, requests)
    }

    fn attach_mcast(&self, qp: &Self::Qp, gid: &[u8; 16]) -> Result {
        self.groups.join(
            &self.hca,
            gid,
            qp.setup.qpn,
            qp.setup.flags.has(CreateFlags::BLOCK_MULTICAST_LOOPBACK),
        )
    }

    fn detach_mcast(&self, qp: &Self::Qp, gid: &[u8; 16]) -> Result {
        self.groups.leave(&self.hca, gid, qp.setup.qpn);
        Ok(())
    }
}
