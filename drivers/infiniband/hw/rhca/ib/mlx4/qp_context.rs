// SPDX-License-Identifier: GPL-2.0

//! Between a QP's attributes and a ConnectX's QP context, in both directions.

use crate::{
    hw::mlx4::{Mlx4, QpMemory, MAX_MTU},
    ib::{
        qp_state::{log_depth, reported_access, reported_migration, Transition},
        verbs::{PortVerbs, Ports, QpContextVerbs, PATH_BITS_MASK},
    },
    icm::IcmFamily,
    prelude::*,
    queue::QpLayout,
};
use prm::{
    checked::Limits,
    cmd::Opcode,
    connectx::{QpContext, QpPath, NO_RQ_SHAPE},
    qp::{QpOptions, QpState},
};
use rdma::{
    ah::{AhAttr, GlobalRoute},
    mr::Access,
    qp::CreateFlags,
    qp_attr::{AltPath, QpAttr, QpType},
};

// Log2 of the longest message that the C driver sets for these kinds of QP.
const LOG_MAX_MAD: u8 = 11;
const LOG_MAX_DATAGRAM: u8 = 13;
/// The requester asks for an ACK at least every 2^8 packets.
const LOG_ACK_FREQUENCY: u8 = 8;
/// The low bits of every schedule queue's number.
const DEFAULT_SCHED_LOW: u8 = 3;
/// What QP0's schedule queue has in place of an SL.
const QP0_SCHED_SL: u8 = 0xf;
/// With counters off, this index selects no counter.
const NO_COUNTER: u8 = 0xff;

/// A path that has only the schedule queue of `port` and `sl`. Nothing else says which port it uses.
fn scheduled(port: u8, sl: u8) -> QpPath {
    QpPath {
        sched_high: true,
        port_index: port == 2,
        sl,
        sched_low: DEFAULT_SCHED_LOW,
        ..Default::default()
    }
}

fn addressed(ports: &Ports<Mlx4>, port: u8, address: &AhAttr) -> QpPath {
    let route = address.grh.unwrap_or_default();
    QpPath {
        dlid: address.dlid,
        path_bits: address.path_bits & PATH_BITS_MASK,
        static_rate: Mlx4::encode_rate(ports, port, address.rate),
        grh: address.grh.is_some(),
        gid_index: route.sgid_index,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
        flow_label: route.flow_label,
        dgid: route.dgid,
        ..scheduled(port, address.sl)
    }
}

/// Whether the transition moves a drained QP to another port.
fn changes_port(t: &Transition<'_>) -> bool {
    t.opcode == Opcode::SQD2SQD_QP && t.attr.port.is_some()
}

fn primary_path(ports: &Ports<Mlx4>, t: &Transition<'_>) -> Result<QpPath> {
    let to_rtr = t.opcode == Opcode::INIT2RTR_QP;
    let path = match &t.attr.path {
        Some(address) => addressed(ports, t.port, address),
        None if to_rtr && t.setup.kind == QpType::Smi => QpPath {
            sched_high: false,
            ..scheduled(t.port, QP0_SCHED_SL)
        },
        None if to_rtr => scheduled(t.port, 0),
        None => QpPath {
            port_index: changes_port(t) && t.port == 2,
            ..Default::default()
        },
    };
    Ok(QpPath {
        pkey_index: t.attr.pkey_index.unwrap_or(0).try_into()?,
        ack_timeout: t.attr.timeout.unwrap_or(0),
        counter_index: if to_rtr { NO_COUNTER } else { 0 },
        ..path
    })
}

fn alternate_path(ports: &Ports<Mlx4>, alt: AltPath) -> Result<QpPath> {
    Ok(QpPath {
        pkey_index: alt.pkey_index.try_into()?,
        ack_timeout: alt.timeout,
        ..addressed(ports, alt.address.port, &alt.address)
    })
}

/// The code of the MTU, and log2 of the longest message.
fn message_sizes(hw: &Mlx4, t: &Transition<'_>) -> Result<(u8, u8)> {
    Ok(match (t.setup.kind, t.attr.mtu) {
        (QpType::Smi | QpType::Gsi, _) => (MAX_MTU, LOG_MAX_MAD),
        (QpType::Ud, _) if t.setup.flags.has(CreateFlags::LSO) => {
            (MAX_MTU, hw.features.log_max_lso)
        }
        (QpType::Ud, _) => (MAX_MTU, LOG_MAX_DATAGRAM),
        (_, Some(mtu @ 1..=MAX_MTU)) => (mtu, hw.hca().limits.log_max_message),
        (_, Some(_)) => return Err(EINVAL),
        (_, None) => (0, 0),
    })
}

fn port_of(path: &QpPath) -> u8 {
    1 + u8::from(path.port_index)
}

fn address(ports: &Ports<Mlx4>, path: &QpPath) -> AhAttr {
    let route = GlobalRoute {
        dgid: path.dgid,
        sgid_index: path.gid_index,
        flow_label: path.flow_label,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        ..Default::default()
    };
    let address = AhAttr {
        port: port_of(path),
        dlid: path.dlid,
        sl: path.sl,
        path_bits: path.path_bits,
        grh: path.grh.then_some(route),
        ..Default::default()
    };
    ports.reported_address(address, path.static_rate)
}

impl QpContextVerbs for Mlx4 {
    fn qp_context(
        ports: &Ports<Self>,
        t: &Transition<'_>,
        memory: &QpMemory,
    ) -> Result<(QpOptions, QpContext)> {
        let (setup, attr, QpLayout { send, recv }) = (t.setup, t.attr, t.setup.layout);
        let (mtu, log_max_message) = message_sizes(&ports.hw, t)?;
        let no_rq = recv.count == 0;
        let (log_rq_size, log_rq_stride) = match no_rq {
            true => NO_RQ_SHAPE,
            false => (recv.log_count(), recv.log_stride()),
        };
        let alternate = attr.alt_path.map(|alt| alternate_path(ports, alt));
        let mut context = QpContext {
            state: t.state,
            service: t.service(),
            migration: t.migration(),
            qpn: setup.qpn,
            pd: setup.pd,
            uar: memory.queue.uar,
            mtu,
            log_max_message,
            log_sq_size: send.log_count(),
            log_sq_stride: send.log_stride(),
            no_rq,
            log_rq_size,
            log_rq_stride,
            inline_receive: memory.inline_receive,
            fast_register: setup.privileged,
            primary: primary_path(ports, t)?,
            alternate: alternate.transpose()?.unwrap_or_default(),
            ack_request_frequency: LOG_ACK_FREQUENCY,
            rnr_retry: attr.rnr_retry.unwrap_or(0),
            send_cqn: setup.send_cqn,
            receive_cqn: setup.recv_cqn,
            use_srq: setup.srqn.is_some(),
            no_credits: setup.srqn.is_some(),
            srqn: setup.srqn.unwrap_or(0),
            remote_qpn: attr.dest_qpn.unwrap_or(0),
            qkey: attr.qkey.unwrap_or(0),
            next_send_psn: attr.sq_psn.unwrap_or(0),
            next_receive_psn: attr.rq_psn.unwrap_or(0),
            retry_count: attr.retry_count.unwrap_or(0),
            min_rnr_timer: attr.min_rnr_timer.unwrap_or(0),
            log_max_requester: log_depth(attr.max_rd_atomic),
            log_max_responder: log_depth(attr.max_dest_rd_atomic),
            remote_read: t.allows(Access::REMOTE_READ),
            remote_write: t.allows(Access::REMOTE_WRITE),
            remote_atomic: t.allows(Access::REMOTE_ATOMIC),
            ..Default::default()
        };
        if t.opcode == Opcode::RST2INIT_QP {
            context.no_prefetch = memory.no_prefetch;
            context.reserved_lkey = setup.privileged;
            context.xrcd = setup.xrcdn.try_into()?;
            context.ring = memory.queue.ring;
            context.record = if no_rq { 0 } else { memory.queue.record };
        }
        let options = QpOptions {
            sched_queue: attr.path.is_some() || changes_port(t),
            ..t.options()
        };
        Ok((options, context))
    }

    fn qp_attributes(ports: &Ports<Self>, context: &QpContext) -> Result<(QpState, QpAttr)> {
        let (primary, alternate) = (&context.primary, &context.alternate);
        let attr = QpAttr {
            access: Some(reported_access(
                context.remote_read,
                context.remote_write,
                context.remote_atomic,
            )),
            path: Some(address(ports, primary)),
            alt_path: Some(AltPath {
                address: address(ports, alternate),
                pkey_index: alternate.pkey_index.into(),
                timeout: alternate.ack_timeout,
            }),
            migration: Some(reported_migration(context.migration)?),
            mtu: Some(context.mtu),
            port: Some(port_of(primary)),
            rnr_retry: Some(context.rnr_retry),
            pkey_index: Some(primary.pkey_index.into()),
            qkey: Some(context.qkey),
            dest_qpn: Some(context.remote_qpn),
            rq_psn: Some(context.next_receive_psn),
            sq_psn: Some(context.next_send_psn),
            timeout: Some(primary.ack_timeout),
            retry_count: Some(context.retry_count),
            min_rnr_timer: Some(context.min_rnr_timer),
            // Both fields have three bits.
            max_rd_atomic: Some(1 << context.log_max_requester),
            max_dest_rd_atomic: Some(1 << context.log_max_responder),
            ..Default::default()
        };
        Ok((context.state, attr))
    }
}
