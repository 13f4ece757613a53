// SPDX-License-Identifier: GPL-2.0

//! Between a QP's attributes and a ConnectX's QP context, in both directions.

use super::roce::{self, PathEntries};
use crate::{
    hw::mlx4::{
        qp::{roce_source_port, scheduled, NO_COUNTER},
        Mlx4, QpMemory, MAX_MTU,
    },
    ib::{
        ports::Ports,
        qp_state::{reported_attributes, Transition},
        verbs::{reported_path, route, QpContextVerbs},
    },
    icm::IcmFamily,
    prelude::*,
    queue::QpLayout,
};
use prm::{
    cmd::Opcode,
    connectx::{
        QpContext, QpPath, ETHERNET_QP_LOG_MAX_MESSAGE, ETHERNET_QP_MTU, LINK_ETHERNET, NO_RQ_SHAPE,
    },
    qp::{QpOptions, QpState, Route},
};
use rdma::{
    qp::CreateFlags,
    qp_attr::{AltPath, QpAttr, QpType},
};

// Log2 of the longest message that the C driver sets for these kinds of QP.
const LOG_MAX_MAD: u8 = 11;
const LOG_MAX_DATAGRAM: u8 = 13;
/// The requester asks for an ACK at least every 2^8 packets.
const LOG_ACK_FREQUENCY: u8 = 8;
/// What QP0's schedule queue has in place of an SL.
const QP0_SCHED_SL: u8 = 0xf;

/// Whether the transition moves a drained QP to another port.
fn changes_port(t: &Transition<'_>) -> bool {
    t.opcode == Opcode::SQD2SQD_QP && t.attr.port.is_some()
}

fn primary_path(t: &Transition<'_>, route: Route, counter: Option<u8>) -> QpPath {
    let to_rtr = t.opcode == Opcode::INIT2RTR_QP;
    let path = match &t.attr.path {
        Some(address) => scheduled(t.port, address.sl),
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
    QpPath {
        route,
        counter_index: if to_rtr {
            counter.unwrap_or(NO_COUNTER)
        } else {
            0
        },
        link_type: if t.setup.kind == QpType::RawPacket {
            LINK_ETHERNET
        } else {
            0
        },
        ..path
    }
}

/// The code of the MTU, and log2 of the longest message.
fn message_sizes(hw: &Mlx4, t: &Transition<'_>) -> Result<(u8, u8)> {
    Ok(match (t.setup.kind, t.attr.mtu) {
        (QpType::Smi | QpType::Gsi, _) => (MAX_MTU, LOG_MAX_MAD),
        (QpType::RawPacket, _) => (ETHERNET_QP_MTU, ETHERNET_QP_LOG_MAX_MESSAGE),
        (QpType::Ud, _) if t.setup.flags.has(CreateFlags::LSO) => {
            (MAX_MTU, hw.features.log_max_lso)
        }
        (QpType::Ud, _) => (MAX_MTU, LOG_MAX_DATAGRAM),
        (_, Some(mtu @ 1..=MAX_MTU)) => (mtu, hw.hca().limits.log_max_message),
        (_, Some(_)) => return Err(EINVAL),
        (_, None) => (0, 0),
    })
}

impl QpContextVerbs for Mlx4 {
    /// In a box, so that a QP on InfiniBand pays for a pointer only.
    type PathEntries = KBox<PathEntries>;

    fn path_entries(ports: &Ports<Self>, t: &Transition<'_>) -> Result<Option<Self::PathEntries>> {
        roce::path_entries(ports, t)
    }

    fn qp_context(
        ports: &Ports<Self>,
        t: &Transition<'_>,
        memory: &QpMemory,
        entries: Option<&Self::PathEntries>,
    ) -> Result<(QpOptions, QpContext)> {
        let (setup, attr, QpLayout { send, recv }) = (t.setup, t.attr, t.setup.layout);
        let (mtu, log_max_message) = message_sizes(&ports.hw, t)?;
        let no_rq = recv.count == 0;
        let (log_rq_size, log_rq_stride) = match no_rq {
            true => NO_RQ_SHAPE,
            false => (recv.log_count(), recv.log_stride()),
        };
        let (primary, alternate) = t.paths();
        let schedule = |alt: AltPath| scheduled(alt.address.port, alt.address.sl);
        let counter = ports.hw.verbs_counter(t.port);
        let mut context = QpContext {
            common: t.context(memory.queue.uar, mtu, log_max_message),
            pd: setup.pd,
            log_sq_size: send.log_count(),
            log_sq_stride: send.log_stride(),
            no_rq,
            log_rq_size,
            log_rq_stride,
            inline_receive: memory.inline_receive,
            fast_register: setup.privileged,
            primary: primary_path(t, route(ports, &primary)?, counter),
            alternate: QpPath {
                route: route(ports, &alternate)?,
                ..attr.alt_path.map(schedule).unwrap_or_default()
            },
            ack_request_frequency: LOG_ACK_FREQUENCY,
            rnr_retry: attr.rnr_retry.unwrap_or(0),
            ..Default::default()
        };
        if t.opcode == Opcode::RST2INIT_QP {
            context.no_prefetch = memory.no_prefetch;
            context.reserved_lkey = setup.privileged;
            context.xrcd = setup.xrcdn.try_into()?;
            context.ring = memory.queue.ring;
            context.record = if no_rq { 0 } else { memory.queue.record };
            context.keep_vlan = setup.kind == QpType::RawPacket;
        }
        if ports.has_netdev(t.port) {
            roce::finish_path(&mut context.primary, t, entries.map(|entries| &**entries));
            match t.opcode {
                Opcode::INIT2RTR_QP => context.roce_mode = roce::mode(t),
                Opcode::RTR2RTS_QP if ports.hw.features.has_roce_v2 => {
                    context.roce_entropy = roce_source_port(setup.qpn, t.dest_qpn);
                }
                _ => {}
            }
        }
        let options = QpOptions {
            sched_queue: attr.path.is_some() || changes_port(t),
            primary_path: attr.path.is_some() || entries.is_some(),
            counter_index: t.opcode == Opcode::INIT2RTR_QP && counter.is_some(),
            ..t.options()
        };
        Ok((options, context))
    }

    fn qp_attributes(ports: &Ports<Self>, context: &QpContext) -> Result<(QpState, QpAttr)> {
        let port = |path: &QpPath| 1 + u8::from(path.port_index);
        let path = |path: &QpPath| {
            let mut reported = reported_path(ports, &path.route, port(path), path.sl);
            if ports.has_netdev(port(path)) {
                roce::finish_reported_address(&mut reported.address, path);
            }
            reported
        };
        let (primary, alternate) = (&context.primary, &context.alternate);
        let mut attr = reported_attributes(&context.common, path(primary), path(alternate))?;
        (attr.port, attr.rnr_retry) = (Some(port(primary)), Some(context.rnr_retry));
        Ok((context.common.state, attr))
    }
}
