// SPDX-License-Identifier: GPL-2.0

//! Between a QP's attributes and an mlx5 card's QP context, in both directions.

use super::{
    ah::{decode_rate, encode_rate},
    context::user_index,
    cq::Cq,
    port::{MTU_256, MTU_4096},
    srq::Srq,
    Mlx5Device,
};
use crate::{
    hw::mlx5::{Kind, Mlx5, Object},
    ib::{
        ah::PATH_BITS_MASK,
        ports::Ports,
        qp_state::{reported_attributes, QpSetup, Transition},
    },
    prelude::*,
};
use prm::{
    cmd::Opcode as Step,
    mlx5::{
        self as hw, AddressPath, Opcode, QpContext, QpOptions, QpParameters, ReceiveQueueType,
        Service,
    },
    qp::{CommonContext, Migration},
};
use rdma::{
    ah::{AhAttr, GlobalRoute},
    cq::{CompletionQueues, CqInit},
    event::{CqHandle, SrqHandle},
    qp::CreateFlags,
    qp_attr::{AltPath, QpAttr, QpType},
    srq::{SharedQueues, SrqInit},
};

// Log2 of the longest message that the C driver sets for these kinds of QP.
const LOG_MAX_MAD: u8 = 8;
pub(super) const LOG_MAX_DATAGRAM: u8 = 12;
/// The requester asks for an ACK at least every 2^8 packets.
pub(super) const LOG_ACK_FREQUENCY: u8 = 8;

/// The objects that a QP's context names in place of those that the QP has not. None is ever used.
pub(super) struct Placeholders {
    // In teardown order.
    srq: Srq,
    xrc_srq: Option<Srq>,
    pub(super) cq: Cq,
    pub(super) pd: Object,
    /// The domain of QPs that have an SRQ, and that of the others.
    xrcds: Option<[Object; 2]>,
}

impl Placeholders {
    pub(super) fn new(device: &Mlx5Device) -> Result<Self> {
        let hw = &*device.hw;
        let xrcds = match hw.caps.general.xrc {
            true => Some([hw.alloc(Kind::Xrcd)?, hw.alloc(Kind::Xrcd)?]),
            false => None,
        };
        let pd = hw.alloc(Kind::Pd)?;
        let init = CqInit {
            entries: 1,
            vector: 0,
            timestamps: false,
            ignores_overrun: false,
            handle: CqHandle::new()?,
        };
        let cq = device.create_cq(init, None)?.0;
        let new_srq = |xrc| -> Result<Srq> {
            let init = SrqInit {
                pd: &pd,
                max_wr: 1,
                max_sge: 1,
                xrc,
                handle: SrqHandle::new()?,
            };
            Ok(device.create_srq(init, None)?.0)
        };
        let xrc_srq = xrcds
            .as_ref()
            .map(|[xrcd, _]| new_srq(Some((xrcd, &cq))))
            .transpose()?;
        Ok(Self {
            srq: new_srq(None)?,
            xrc_srq,
            cq,
            pd,
            xrcds,
        })
    }

    fn xrcd_numbers(&self) -> [u32; 2] {
        self.xrcds
            .as_ref()
            .map_or([0; 2], |both| both.each_ref().map(|xrcd| xrcd.number))
    }

    /// As [`Self::fill`], for a QP that has no SRQ and is not for XRC.
    pub(super) fn fill_without_srq(&self, context: &mut QpContext) {
        let [_, xrcd] = self.xrcd_numbers();
        (context.rq_type, context.xrcd, context.srqn) =
            (ReceiveQueueType::NONE, xrcd, self.srq.srq.srqn());
    }

    /// Fills in what a new QP's `context` says of its SRQ and its XRC domain.
    pub(super) fn fill(&self, context: &mut QpContext, setup: &QpSetup) -> Result {
        let [with_srq, without] = self.xrcd_numbers();
        let xrc_srq = || {
            self.xrc_srq
                .as_ref()
                .map(|srq| srq.srq.srqn())
                .ok_or(EOPNOTSUPP)
        };
        (context.rq_type, context.xrcd, context.srqn) = match (setup.kind, setup.srqn) {
            (QpType::XrcTarget, _) => (ReceiveQueueType::SRQ, setup.xrcdn, xrc_srq()?),
            (QpType::XrcInitiator, _) => (ReceiveQueueType::SRQ, without, xrc_srq()?),
            (_, Some(srqn)) => (ReceiveQueueType::SRQ, with_srq, srqn),
            (_, None) => {
                self.fill_without_srq(context);
                return Ok(());
            }
        };
        Ok(())
    }
}

fn service(kind: QpType) -> Service {
    match kind {
        QpType::Rc => Service::RC,
        QpType::Uc => Service::UC,
        // A raw packet QP is an SQ, whose context has no service.
        QpType::Ud | QpType::RawPacket => Service::UD,
        QpType::Smi => Service::QP0,
        QpType::Gsi => Service::QP1,
        QpType::XrcInitiator | QpType::XrcTarget => Service::XRC,
    }
}

/// The context of a new QP that has no queues.
pub(super) fn new_context(hw: &Mlx5, setup: &QpSetup) -> Result<QpContext> {
    Ok(QpContext {
        service: service(setup.kind),
        migration: Migration::MIGRATED,
        block_multicast_loopback: setup.flags.has(CreateFlags::BLOCK_MULTICAST_LOOPBACK),
        offload_mode: u8::from(setup.flags.has(CreateFlags::LSO)) * hw::OFFLOAD_IPOIB,
        pd: setup.pd,
        no_sq: true,
        user_index: user_index(hw, None)?,
        send_cqn: setup.send_cqn,
        receive_cqn: setup.recv_cqn,
        ..Default::default()
    })
}

/// The card cannot drain a send queue.
fn opcode(step: Step) -> Result<Opcode> {
    Ok(match step {
        Step::RST2INIT_QP => Opcode::RST2INIT_QP,
        Step::INIT2INIT_QP => Opcode::INIT2INIT_QP,
        Step::INIT2RTR_QP => Opcode::INIT2RTR_QP,
        Step::RTR2RTS_QP => Opcode::RTR2RTS_QP,
        Step::RTS2RTS_QP => Opcode::RTS2RTS_QP,
        Step::SQERR2RTS_QP => Opcode::SQERR2RTS_QP,
        Step::TO_ERR_QP => Opcode::TO_ERR_QP,
        _ => return Err(EINVAL),
    })
}

/// The attributes that a transition sets beside those that it must. The card takes no others.
fn options(t: &Transition<'_>) -> QpOptions {
    let (set, kind) = (t.options(), t.setup.kind);
    if t.opcode == Step::RST2INIT_QP || kind.is_special() {
        return QpOptions::default();
    }
    let is_reliable = !matches!(kind, QpType::Uc | QpType::Ud);
    QpOptions {
        port: t.attr.port.is_some(),
        migration: set.migration,
        min_rnr_timer: set.min_rnr_timer && t.opcode != Step::INIT2RTR_QP,
        qkey: set.qkey,
        pkey_index: set.pkey_index,
        remote_write: set.remote_write,
        remote_atomic: set.remote_atomic && is_reliable,
        remote_read: set.remote_read && is_reliable,
        alternate_path: set.alternate_path,
        ..Default::default()
    }
}

fn address_path(hw: &Mlx5, path: &AltPath) -> AddressPath {
    let (address, global) = (&path.address, path.address.grh.unwrap_or_default());
    AddressPath {
        force_loopback: false,
        pkey_index: path.pkey_index,
        grh: address.grh.is_some(),
        path_bits: address.path_bits & PATH_BITS_MASK,
        dlid: address.dlid,
        ack_timeout: path.timeout,
        gid_index: global.sgid_index,
        static_rate: encode_rate(hw, address.rate),
        hop_limit: global.hop_limit,
        traffic_class: global.traffic_class,
        flow_label: global.flow_label,
        dgid: global.dgid,
        sl: address.sl,
        port: address.port,
    }
}

/// The code of the MTU, and log2 of the longest message.
fn message_sizes(hw: &Mlx5, t: &Transition<'_>) -> Result<(u8, u8)> {
    Ok(match (t.setup.kind, t.attr.mtu) {
        (QpType::Smi | QpType::Gsi, _) => (MTU_256, LOG_MAX_MAD),
        (QpType::Ud, _) => (MTU_4096, LOG_MAX_DATAGRAM),
        (_, Some(mtu @ MTU_256..=MTU_4096)) => (mtu, hw.caps.general.log_max_message),
        (_, Some(_)) => return Err(EINVAL),
        (_, None) => (0, 0),
    })
}

/// The command of a transition. `record` is the DMA address of the QP's doorbell record.
pub(super) fn transition(
    device: &Mlx5Device,
    t: &Transition<'_>,
    record: u64,
) -> Result<(Opcode, QpParameters)> {
    let (hw, setup) = (&*device.hw, t.setup);
    let (mtu, log_max_message) = message_sizes(hw, t)?;
    let common = t.context(0, mtu, log_max_message);
    let (mut primary, alternate) = t.paths();
    if t.attr.port.is_none() && t.attr.path.is_none() && !setup.kind.is_special() {
        primary.address.port = 0;
    }
    let is_xrc = service(setup.kind) == Service::XRC;
    let mut context = QpContext {
        service: service(setup.kind),
        migration: common.migration,
        pd: setup.pd,
        mtu,
        log_max_message,
        remote_qpn: common.remote_qpn,
        primary: address_path(hw, &primary),
        alternate: address_path(hw, &alternate),
        log_ack_request_frequency: LOG_ACK_FREQUENCY,
        log_max_requester: common.log_max_requester,
        retry_count: common.retry_count,
        rnr_retry: t.attr.rnr_retry.unwrap_or(0),
        next_send_psn: common.next_send_psn,
        send_cqn: if setup.kind == QpType::XrcTarget {
            0
        } else {
            setup.send_cqn
        },
        log_max_responder: common.log_max_responder,
        remote_read: common.remote_read,
        remote_write: common.remote_write,
        remote_atomic: common.remote_atomic,
        min_rnr_timer: common.min_rnr_timer,
        next_receive_psn: common.next_receive_psn,
        receive_cqn: if is_xrc { 0 } else { setup.recv_cqn },
        qkey: common.qkey,
        ..Default::default()
    };
    if common.remote_atomic {
        context.atomic_mode = hw.caps.atomic_mode().ok_or(EOPNOTSUPP)?;
    }
    if t.opcode == Step::RST2INIT_QP {
        context.record = if setup.layout.recv.count > 0 {
            record
        } else {
            0
        };
        context.counter_set = device.counter_set_number();
        context.reserved_lkey = setup.privileged;
    }
    Ok((
        opcode(t.opcode)?,
        QpParameters {
            options: options(t),
            context,
        },
    ))
}

/// What a query reports for a `path`. One that has no port has no address.
fn reported_path(ports: &Ports<Mlx5>, path: &AddressPath) -> AltPath {
    let address = ports.get(path.port).map(|_| AhAttr {
        ethernet: None,
        port: path.port,
        dlid: path.dlid,
        sl: path.sl,
        path_bits: path.path_bits,
        rate: decode_rate(path.static_rate),
        grh: path.grh.then(|| GlobalRoute {
            dgid: path.dgid,
            sgid_index: path.gid_index,
            flow_label: path.flow_label,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            ..Default::default()
        }),
    });
    AltPath {
        address: address.unwrap_or_default(),
        pkey_index: path.pkey_index,
        timeout: path.ack_timeout,
    }
}

/// The attributes in a `context` that the card has reported.
pub(super) fn attributes(ports: &Ports<Mlx5>, context: &QpContext) -> Result<QpAttr> {
    let common = CommonContext {
        migration: context.migration,
        mtu: context.mtu,
        remote_qpn: context.remote_qpn,
        log_max_requester: context.log_max_requester,
        retry_count: context.retry_count,
        next_send_psn: context.next_send_psn,
        log_max_responder: context.log_max_responder,
        remote_read: context.remote_read,
        remote_write: context.remote_write,
        remote_atomic: context.remote_atomic,
        min_rnr_timer: context.min_rnr_timer,
        next_receive_psn: context.next_receive_psn,
        qkey: context.qkey,
        ..Default::default()
    };
    let (primary, alternate) = (
        reported_path(ports, &context.primary),
        reported_path(ports, &context.alternate),
    );
    Ok(QpAttr {
        port: Some(context.primary.port),
        rnr_retry: Some(context.rnr_retry),
        ..reported_attributes(&common, primary, alternate)?
    })
}
