// SPDX-License-Identifier: GPL-2.0

//! Between a QP's attributes and an InfiniHost's QP context, in both directions.

use super::VerbsMode;
use crate::{
    hw::mthca::Mthca,
    ib::{
        ports::Ports,
        qp_state::{reported_attributes, Transition},
        verbs::{reported_path, route, QpContextVerbs},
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
use rdma::qp_attr::{AltPath, QpAttr, QpType};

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

/// The low half of the address of a QP's responder resources. INIT_HCA gave the high half.
fn rdb_address(plan: &Plan, qpn: u32) -> u32 {
    let offset = u64::from(qpn & (plan.qp.count - 1)) * u64::from(plan.responder.entry_size);
    plan.responder.base.wrapping_add(offset) as u32
}

impl<M: VerbsMode> QpContextVerbs for Mthca<M> {
    type PathEntries = ();

    fn qp_context(
        ports: &Ports<Self>,
        t: &Transition<'_>,
        memory: &Self::QpMemory,
        _: Option<&()>,
    ) -> Result<(QpOptions, QpContext)> {
        let (hca, setup, attr) = (ports.hw.hca(), t.setup, t.attr);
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
        let may_read = attr.max_rd_atomic.unwrap_or(0) > 0;
        let path = |path: AltPath, has_port: bool| -> Result<QpPath> {
            Ok(QpPath {
                route: route(ports, &path)?,
                port: if has_port { path.address.port } else { 0 },
                sl: path.address.sl,
                rnr_retry: attr.rnr_retry.unwrap_or(0),
            })
        };
        let (primary, alternate) = t.paths();
        let context = QpContext {
            common: t.context(memory.uar, mtu, log_max_message),
            wqe_events: true,
            pd: setup.pd,
            wqe_lkey: memory.lkey,
            primary: path(primary, options.port || setup.kind.is_special())?,
            alternate: path(alternate, true)?,
            ack_request_frequency: LOG_ACK_FREQUENCY,
            flight_limit: LOG_FLIGHT_LIMIT,
            send_write: true,
            send_read: may_read,
            send_atomic: may_read,
            signal_all_sends: setup.signal_all,
            signal_all_receives: true,
            rdb_address: rdb_address(&hca.plan, setup.qpn),
            ..M::own_qp_context(&setup.layout, memory.records, sched_queue)
        };
        Ok((options, context))
    }

    fn qp_attributes(ports: &Ports<Self>, context: &QpContext) -> Result<(QpState, QpAttr)> {
        let path = |path: &QpPath| reported_path(ports, &path.route, path.port, path.sl);
        let (primary, alternate) = (&context.primary, &context.alternate);
        let mut attr = reported_attributes(&context.common, path(primary), path(alternate))?;
        (attr.port, attr.rnr_retry) = (Some(primary.port), Some(primary.rnr_retry));
        Ok((context.common.state, attr))
    }
}
