// SPDX-License-Identifier: GPL-2.0

//! Owns the conversion between an mlx5 QP context and the transport's attributes.

use crate::{
    card::transport::qp::{Attributes, Path, Qp, Role},
    profile::Chip,
};
use prm::{
    mlx5::{
        AddressPath, Opcode, QpContext, QpParameters, ReceiveQueueType, Service, ATOMIC_MODE_IB,
        OFFLOAD_IPOIB,
    },
    qp,
};

/// Copies the members that two structures have under the same names.
macro_rules! copy {
    ($to:expr, $from:expr, path) => {
        copy!($to, $from, [
            port, sl, ack_timeout, grh, path_bits, dlid, gid_index, static_rate, hop_limit,
            traffic_class, flow_label, dgid
        ])
    };
    ($to:expr, $from:expr, settings) => {
        copy!($to, $from, [
            migration, mtu, log_max_message, remote_qpn, pd, log_max_requester, log_max_responder,
            retry_count, min_rnr_timer, remote_read, remote_write, remote_atomic, qkey, counter_set
        ])
    };
    ($to:expr, $from:expr, [$($member:ident),*]) => {{
        $($to.$member = $from.$member;)*
    }};
}

fn path(given: &AddressPath, rnr_retry: u8) -> Path {
    let mut path = Path {
        pkey_index: given.pkey_index as u8,
        rnr_retry,
        ..Default::default()
    };
    copy!(path, given, path);
    path
}

/// Everything in a context that a transition can set.
fn settings(given: &QpContext) -> Attributes {
    let mut to = Attributes {
        primary: path(&given.primary, given.rnr_retry),
        alternate: path(&given.alternate, given.rnr_retry),
        ..Default::default()
    };
    copy!(to, given, settings);
    to
}

/// The attributes of a QP that RST2INIT_QP has given `new`.
pub fn initial(created: &QpContext, new: &QpContext) -> Attributes {
    let (service, role) = match created.service {
        Service::UC => (qp::Service::UC, Role::Plain),
        Service::UD if created.offload_mode == OFFLOAD_IPOIB => (qp::Service::UD, Role::Ipoib),
        Service::UD => (qp::Service::UD, Role::Plain),
        Service::XRC => (qp::Service::XRC, Role::Plain),
        Service::QP0 => (qp::Service::UD, Role::Special(0)),
        Service::QP1 => (qp::Service::UD, Role::Special(1)),
        Service::UMR => (qp::Service::RC, Role::Umr),
        _ => (qp::Service::RC, Role::Plain),
    };
    // An XRC QP names an SRQ too, but each of its packets chooses one.
    let uses_srq = created.rq_type == ReceiveQueueType::SRQ && service != qp::Service::XRC;
    let mut to = Attributes {
        service,
        role,
        srqn: uses_srq.then_some(created.srqn),
        xrcd: created.xrcd as u16,
        reserved_lkey: created.reserved_lkey || new.reserved_lkey,
        ..Default::default()
    };
    copy!(
        to,
        created,
        [uar, send_cqn, receive_cqn, fast_register, user_index]
    );
    copy!(
        to,
        new,
        [
            pd,
            migration,
            remote_read,
            remote_write,
            remote_atomic,
            qkey,
            counter_set
        ]
    );
    (to.primary.port, to.primary.pkey_index) = (new.primary.port, new.primary.pkey_index as u8);
    to
}

/// The attributes after a later transition: what it must set, and what its options select.
pub fn changed(old: &Attributes, opcode: Opcode, given: &QpParameters) -> Attributes {
    let (asked, mut new) = (given.options, settings(&given.context));
    let (to_rtr, to_rts) = (opcode == Opcode::INIT2RTR_QP, opcode == Opcode::RTR2RTS_QP);
    // A datagram's path is in its WQE, and its QP keeps the port that it had in Init.
    let sets_path = asked.primary_path || (to_rtr && old.service != qp::Service::UD);
    if !asked.port && (!sets_path || new.primary.port == 0) {
        new.primary.port = old.primary.port;
    }
    if !sets_path {
        new.primary.sl = old.primary.sl;
    }
    let mut options = qp::QpOptions {
        // On ConnectX this selects both the port and the SL.
        sched_queue: true,
        primary_path: sets_path,
        max_responder: asked.max_responder || to_rtr,
        min_rnr_timer: asked.min_rnr_timer || to_rtr,
        max_requester: asked.max_requester || to_rts,
        ack_timeout: asked.ack_timeout || to_rts,
        retry_count: asked.retry_count || to_rts,
        rnr_retry: asked.rnr_retry || to_rts,
        ..Default::default()
    };
    copy!(
        options,
        asked,
        [
            migration,
            qkey,
            pkey_index,
            remote_read,
            remote_write,
            remote_atomic,
            alternate_path
        ]
    );
    let mut to = *old;
    to.update(&new, options, Chip::Connectx);
    if to_rtr {
        copy!(to, new, [mtu, log_max_message, remote_qpn]);
    }
    if asked.counter_set {
        to.counter_set = new.counter_set;
    }
    to
}

/// QUERY_QP's context for a QP that is not in Reset.
pub fn report(created: QpContext, qp: &Qp) -> QpContext {
    let from = &qp.attributes;
    let mut to = QpContext {
        state: qp.state,
        rnr_retry: from.primary.rnr_retry,
        atomic_mode: if from.remote_atomic {
            ATOMIC_MODE_IB
        } else {
            0
        },
        next_send_psn: qp.requester.next_psn(),
        next_receive_psn: qp.responder.expected_psn(),
        sq_consumed: qp.sends.as_ref().map_or(0, |queue| queue.consumed as u16),
        rq_consumed: qp
            .receives
            .as_ref()
            .map_or(0, |queue| queue.consumed.into()),
        ..created
    };
    copy!(to, from, settings);
    for (to, path) in [
        (&mut to.primary, from.primary),
        (&mut to.alternate, from.alternate),
    ] {
        copy!(to, path, path);
        to.pkey_index = path.pkey_index.into();
    }
    to
}
