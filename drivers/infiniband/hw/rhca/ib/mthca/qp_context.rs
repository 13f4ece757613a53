// SPDX-License-Identifier: GPL-2.0

//! Between a QP's attributes and an InfiniHost's QP context, in both directions.

use super::VerbsMode;
use crate::{
    hw::mthca::Mthca,
    ib::{
        qp_state::{log_depth, reported_access, reported_migration, Transition},
        verbs::{PortVerbs, Ports, QpContextVerbs, PATH_BITS_MASK},
    },
    icm::IcmFamily,
    prelude::*,
};
use prm::{
    cmd::Opcode,
    infinihost::{QpContext, QpPath},
    profile::Plan,
    qp::{QpOptions, QpState},
};
use rdma::{
    ah::{AhAttr, GlobalRoute},
    mr::Access,
    qp_attr::{AltPath, QpAttr, QpType},
};

/// The code of the largest MTU, 2048 bytes.
const MAX_MTU: u8 = 4;
/// Log2 of the longest datagram, which is one such packet.
const LOG_MAX_DATAGRAM: u8 = 11;
/// The requester asks for an ACK at least every 2^10 packets.
const LOG_ACK_FREQUENCY: u8 = 10;
/// The requester has at most 2^9 packets in flight.
const LOG_FLIGHT_LIMIT: u8 = 9;
// The RC QPs of the kernel and of processes are scheduled apart, so that neither starves the other.
const KERNEL_SCHED_QUEUE: u8 = 1;
const USER_SCHED_QUEUE: u8 = 2;

/// The part of a path that has its `address` on `port`.
fn addressed<M: VerbsMode>(ports: &Ports<Mthca<M>>, port: u8, address: &AhAttr) -> QpPath {
    let route = address.grh.unwrap_or_default();
    QpPath {
        sl: address.sl,
        dlid: address.dlid,
        path_bits: address.path_bits & PATH_BITS_MASK,
        static_rate: Mthca::encode_rate(ports, port, address.rate),
        grh: address.grh.is_some(),
        gid_index: route.sgid_index,
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
        flow_label: route.flow_label,
        dgid: route.dgid,
        ..Default::default()
    }
}

/// The low half of the address of a QP's responder resources. INIT_HCA gave the high half.
fn rdb_address(plan: &Plan, qpn: u32) -> u32 {
    let offset = u64::from(qpn & (plan.qp.count - 1)) * u64::from(plan.responder.entry_size);
    plan.responder.base.wrapping_add(offset) as u32
}

fn address<M: VerbsMode>(ports: &Ports<Mthca<M>>, path: &QpPath) -> AhAttr {
    let route = GlobalRoute {
        dgid: path.dgid,
        sgid_index: path.gid_index,
        flow_label: path.flow_label,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        ..Default::default()
    };
    let address = AhAttr {
        port: path.port,
        dlid: path.dlid,
        sl: path.sl,
        path_bits: path.path_bits,
        grh: path.grh.then_some(route),
        ..Default::default()
    };
    ports.reported_address(address, path.static_rate)
}

impl<M: VerbsMode> QpContextVerbs for Mthca<M> {
    fn qp_context(
        ports: &Ports<Self>,
        t: &Transition<'_>,
        memory: &Self::QpMemory,
    ) -> Result<(QpOptions, QpContext)> {
        let (hca, setup, attr, alt) = (
            ports.hw.hca(),
            t.setup,
            t.attr,
            t.attr.alt_path.unwrap_or_default(),
        );
        let (mtu, log_max_message) = match attr.mtu {
            _ if setup.kind.is_datagram() => (MAX_MTU, LOG_MAX_DATAGRAM),
            Some(mtu @ 1..=MAX_MTU) => (mtu, hca.limits.log_max_message),
            Some(_) => return Err(EINVAL),
            None => (0, 0),
        };
        let options = QpOptions {
            port: attr.port.is_some() && !setup.kind.is_special(),
            sched_queue: setup.kind == QpType::Rc && t.opcode == Opcode::INIT2RTR_QP,
            infinihost_rnr_retry: attr.rnr_retry.is_some(),
            ..t.options()
        };
        let sched_queue = match (options.sched_queue, setup.privileged) {
            (false, _) => 0,
            (true, true) => KERNEL_SCHED_QUEUE,
            (true, false) => USER_SCHED_QUEUE,
        };
        let (rnr_retry, reads) = (
            attr.rnr_retry.unwrap_or(0),
            attr.max_rd_atomic.unwrap_or(0) > 0,
        );
        let context = QpContext {
            state: t.state,
            service: t.service(),
            migration: t.migration(),
            descriptor_events: true,
            qpn: setup.qpn,
            pd: setup.pd,
            uar: memory.uar,
            wqe_lkey: memory.lkey,
            mtu,
            log_max_message,
            primary: QpPath {
                port: if options.port || setup.kind.is_special() {
                    t.port
                } else {
                    0
                },
                pkey_index: attr.pkey_index.unwrap_or(0).try_into()?,
                ack_timeout: attr.timeout.unwrap_or(0),
                rnr_retry,
                ..addressed(ports, t.port, &attr.path.unwrap_or_default())
            },
            alternate: QpPath {
                port: alt.address.port,
                pkey_index: alt.pkey_index.try_into()?,
                ack_timeout: alt.timeout,
                rnr_retry,
                ..addressed(ports, alt.address.port, &alt.address)
            },
            ack_request_frequency: LOG_ACK_FREQUENCY,
            flight_limit: LOG_FLIGHT_LIMIT,
            send_write: true,
            send_read: reads,
            send_atomic: reads,
            signal_all_sends: setup.signal_all,
            signal_all_receives: true,
            rdb_address: rdb_address(&hca.plan, setup.qpn),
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
            ..M::own_qp_context(&setup.layout, memory.records, sched_queue)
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
            port: Some(primary.port),
            rnr_retry: Some(primary.rnr_retry),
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
