// SPDX-License-Identifier: GPL-2.0

//! The QPs of a netdev: one for each ring, and the RSS QP that spreads frames over the receive rings.

use super::{cq::RingCq, tx::BLOCK_SHIFT, Wire};
use crate::{
    hw::mlx4::{
        qp::{roce_source_port, scheduled, NO_COUNTER},
        queue::{Mapping, Record},
        Mlx4, QpMemory, QueueMemory,
    },
    icm::{qp::Qp, Number},
    prelude::*,
    queue::{QueueOwner, WQE_UNIT},
};
use prm::{
    cmd::{cap, Opcode},
    connectx::{self as layout, QpContext, QpPath, RssContext, RSS_KEY_SIZE},
    qp::{CommonContext, QpOptions, QpState, Service},
};

prm::layout! {
    /// A QP's context with an [`RssContext`] laid over it.
    struct EncodedContext[0xf8] {
        /// All of it.
        bytes: [u8; QpContext::SIZE] = 0x00,
    }
}

/// The WQEs and the doorbell record of a QP, which the card can reach.
pub(crate) struct RingMemory {
    place: QueueMemory,
    _mapping: Mapping,
    pub(super) buffer: Arc<Buffer>,
    pub(super) record: Record,
}

impl RingMemory {
    pub(super) fn new(hw: &Mlx4, size: u32) -> Result<Arc<Self>> {
        let buffer = hw.hca.queue_buffer(size)?;
        let (place, _mapping, record) = hw.map_with_record(&buffer)?;
        let this = Self {
            place,
            _mapping,
            buffer,
            record,
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }
}

/// What a QP is for.
pub(super) enum Role<'a> {
    /// It sends from a ring of so many blocks.
    Send {
        blocks: u32,
    },
    /// It receives into so many WQEs of `1 << shift` bytes.
    Receive {
        wqes: u32,
        shift: u32,
    },
    Spread(&'a RssContext),
}

/// What all the QPs of a port have in common.
pub(crate) struct QpSetup<'a> {
    pub(crate) wire: &'a Wire,
    pub(crate) strips_vlan: bool,
    pub(crate) owner: Arc<dyn QueueOwner>,
}

/// A QP that is ready to send and receive. Dropping it takes it back from the card.
pub(crate) struct RingQp(Qp<Mlx4, Arc<RingMemory>>);

impl RingQp {
    pub(crate) fn qpn(&self) -> u32 {
        self.0.qpn()
    }
}

impl QpSetup<'_> {
    /// Takes the QPNs of `count` receive rings that frames are spread over.
    pub(crate) fn numbers(&self, count: u32) -> Result<KVec<Number>> {
        self.wire
            .hw()
            .hca
            .pools
            .qps
            .alloc_run(count, count.next_power_of_two())
    }

    /// The context that goes with every transition.
    fn context(&self, role: &Role<'_>, qpn: u32, cqn: u32, place: QueueMemory) -> QpContext {
        let (hw, port) = (self.wire.hw(), self.wire.port);
        let (counter, is_rss) = (hw.default_counter(port), matches!(role, Role::Spread(_)));
        let checks_source = !is_rss && counter.is_some() && hw.features.has_source_check;
        let log_stride = |shift| (shift - WQE_UNIT.trailing_zeros()) as u8;
        let mut context = QpContext {
            common: CommonContext {
                service: Service::MLX,
                mtu: layout::ETHERNET_QP_MTU,
                log_max_message: layout::ETHERNET_QP_LOG_MAX_MESSAGE,
                uar: place.uar,
                qpn,
                send_cqn: cqn,
                receive_cqn: cqn,
                ..Default::default()
            },
            rss: is_rss,
            pd: self.wire.card.pd.value,
            log_sq_stride: log_stride(BLOCK_SHIFT),
            primary: QpPath {
                link_type: layout::LINK_ETHERNET,
                counter_index: counter.unwrap_or(NO_COUNTER),
                check_multicast_source: checks_source,
                source_by_counter: checks_source,
                ..scheduled(port, 0)
            },
            keep_vlan: !self.strips_vlan,
            record: place.record,
            ring: place.ring,
            ..Default::default()
        };
        match *role {
            Role::Send { blocks } => context.log_sq_size = blocks.trailing_zeros() as u8,
            Role::Receive { wqes, shift } => {
                context.log_rq_size = wqes.trailing_zeros() as u8;
                context.log_rq_stride = log_stride(shift);
                context.keep_fcs = hw.hca.limits.has(cap::KEEP_FCS);
            }
            Role::Spread(_) => {}
        }
        context
    }

    pub(super) fn start(
        &self,
        role: Role<'_>,
        number: Number,
        cq: &RingCq,
        memory: &Arc<RingMemory>,
    ) -> Result<RingQp> {
        let (hw, owners, qpn) = (self.wire.hw(), &self.wire.card.owners, number.value);
        let place = QpMemory {
            queue: memory.place,
            no_prefetch: false,
            inline_receive: false,
        };
        let backing = (place, memory.clone());
        let qp = Qp::new(hw, owners, number.into(), self.owner.clone(), backing)?;
        let mut context = self.context(&role, qpn, cq.cqn(), memory.place);
        for (opcode, state) in [
            (Opcode::RST2INIT_QP, QpState::INIT),
            (Opcode::INIT2RTR_QP, QpState::RTR),
            (Opcode::RTR2RTS_QP, QpState::RTS),
        ] {
            context.common.state = state;
            if state == QpState::RTS && hw.features.has_roce_v2 {
                // `mlx4_core` gives this to every QP of such a card.
                context.roce_entropy = roce_source_port(qpn, 0);
            }
            let mut bytes = context.encode();
            if let Role::Spread(rss) = role {
                rss.encode_into(&mut bytes[layout::RSS_CONTEXT_OFFSET..]);
            }
            qp.modify(
                opcode,
                QpOptions::default(),
                EncodedContext { bytes },
                false,
            )?;
        }
        Ok(RingQp(qp))
    }

    /// Makes the QP that spreads frames over `rings`, whose QPNs are an aligned row. Only a power of
    /// two of them get any. `cq` is that of the first.
    pub(crate) fn spread(
        &self,
        number: Number,
        (rings, cq): (&[RingQp], &RingCq),
        key: &[u8; RSS_KEY_SIZE],
    ) -> Result<RingQp> {
        let (hw, base_qpn) = (self.wire.hw(), rings.first().ok_or(EINVAL)?.qpn());
        let (udp, toeplitz) = (hw.hca.limits.has(cap::UDP_RSS), hw.features.has_toeplitz);
        let rss = RssContext {
            log_qps: rings.len().ilog2() as u8,
            base_qpn,
            default_qpn: base_qpn,
            toeplitz,
            ipv4: true,
            tcp_ipv4: true,
            ipv6: true,
            tcp_ipv6: true,
            udp_ipv4: udp,
            udp_ipv6: udp,
            key: if toeplitz { *key } else { [0; RSS_KEY_SIZE] },
            udp_base_qpn: if udp { base_qpn } else { 0 },
        };
        // It has no queues, but its context names a page all the same.
        let memory = RingMemory::new(hw, 1 << prm::cmd::ICM_PAGE_SHIFT)?;
        self.start(Role::Spread(&rss), number, cq, &memory)
    }
}
