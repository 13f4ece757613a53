// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that make a QP, move it between states, query it and destroy it.
//!
//! Firmware keeps what CREATE_QP gave. The transport has the QP only while it is not in Reset.

mod context;

use super::{
    call::{named, payload, reply_payload, Call},
    firmware::Parts,
    objects::{numbers, require_unused, Objects},
};
use crate::card::{
    function::{monitor::Monitor, protection::Buffer, Function},
    outcome::{not_owned, require, Outcome, Refusal},
    transport::{
        limits,
        qp::{Attributes, Qp, Role},
        receive_queue::{ReceiveQueue, Source},
        send_queue::SendQueue,
        Transport,
    },
};
use prm::{
    mlx5::{
        CommandHeader, Opcode, QpContext, QpParameters, ReceiveQueueType, Service, Status,
        SEGMENT_UNIT, SEND_BLOCK_SIZE,
    },
    qp::{Migration, QpState},
    Layout,
};

/// The QPs below this number are firmware's.
const FIRST_QP: u32 = 0x40;
/// Log2 of the size of a send queue's block, in the unit of the older families' strides.
pub const LOG_BLOCK_STRIDE: u8 = (SEND_BLOCK_SIZE / SEGMENT_UNIT).ilog2() as u8;
/// The MTUs that InfiniBand has codes for.
const MTUS: std::ops::RangeInclusive<u8> = 1..=5;

/// A QP as CREATE_QP gave it.
pub struct CreatedQp {
    pub context: QpContext,
    buffer: Buffer,
}

/// The bytes of the receive queue, and those of the send queue after it.
fn queue_bytes(qp: &QpContext) -> [u64; 2] {
    let receives = (SEGMENT_UNIT as u64) << qp.log_rq_stride << qp.log_rq_size;
    let sends = (SEND_BLOCK_SIZE as u64) << qp.log_sq_size;
    [
        if qp.rq_type == ReceiveQueueType::OWN {
            receives
        } else {
            0
        },
        if qp.no_sq { 0 } else { sends },
    ]
}

impl CreatedQp {
    /// The QP as it leaves Reset, with empty queues.
    fn start(&self, qpn: u32, state: QpState, attributes: Attributes) -> Qp {
        let (qp, [receive_bytes, send_bytes]) = (&self.context, queue_bytes(&self.context));
        let receives = (receive_bytes > 0).then(|| {
            let (source, stride) = (
                Source::Connectx { record: qp.record },
                SEGMENT_UNIT << qp.log_rq_stride,
            );
            let mut queue =
                ReceiveQueue::ring(source, self.buffer.clone(), 0, qp.log_rq_size, stride);
            queue.signed = qp.wq_signature;
            queue
        });
        let sends = (send_bytes > 0).then(|| {
            SendQueue::new(
                self.buffer.clone(),
                receive_bytes as u32,
                qp.log_sq_size,
                LOG_BLOCK_STRIDE,
                qp.record,
            )
        });
        Qp {
            qpn,
            state,
            attributes,
            sends,
            receives,
            ..Default::default()
        }
    }
}

impl Objects {
    /// Replies with the number of a new QP or SQ.
    pub fn grant_qpn(&mut self, monitor: &Monitor, call: &mut Call<'_>) -> Outcome<u32> {
        let taken = |qpn| self.qps.contains_key(&qpn) || self.sqs.contains_key(&qpn);
        self.next_qp.grant(
            monitor,
            call,
            numbers(FIRST_QP, call.caps.log_max_qps),
            taken,
        )
    }

    pub fn qp(&self, qpn: u32) -> Outcome<&CreatedQp> {
        self.qps.get(&qpn).ok_or_else(|| not_owned("QP", qpn))
    }
}

/// A QP can fail at any time, so the driver's idea of its state may fairly be stale.
fn wrong_state() -> Refusal {
    Refusal::blameless(Status::BAD_QP_STATE.0)
}

/// Requires that the objects which a new QP names are there.
fn check_references(transport: &Transport, objects: &Objects, qp: &QpContext) -> Outcome {
    let [receive_bytes, send_bytes] = queue_bytes(qp);
    let uses_srq = qp.rq_type == ReceiveQueueType::SRQ;
    // A QP for UMRs gets its PD when it leaves Reset.
    if qp.service != Service::UMR {
        objects.pds.require("PD", qp.pd)?;
    }
    // A process can leave out the CQ of a queue that it does not have.
    for (cqn, needed) in [
        (qp.send_cqn, send_bytes > 0),
        (qp.receive_cqn, receive_bytes > 0 || uses_srq),
    ] {
        match transport.cqs.queues.contains_key(&cqn) {
            false if cqn != 0 => return Err(not_owned("CQ", cqn)),
            false if needed => return Err(Refusal::blameless(Status::BAD_PARAM.0)),
            _ => {}
        }
    }
    if uses_srq {
        let is_xrc = qp.service == Service::XRC;
        let srq = transport
            .srqs
            .queues
            .get(&qp.srqn)
            .filter(|srq| (srq.cqn != 0) == is_xrc);
        srq.ok_or_else(|| not_owned(if is_xrc { "XRC SRQ" } else { "RMP" }, qp.srqn))?;
    }
    if qp.service == Service::XRC {
        objects.xrcds.require("XRC domain", qp.xrcd)?;
    }
    if send_bytes > 0 {
        objects.require_uar(qp.uar)?;
    }
    Ok(())
}

pub fn create(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let QpParameters { context, .. } = payload(function, call)?;
    let (caps, service, rq_type) = (call.caps, context.service, context.rq_type);
    require!(
        service.name().is_some()
            && rq_type.name().is_some()
            && (service != Service::XRC || rq_type == ReceiveQueueType::SRQ),
        Parameter,
        BAD_PARAM,
        "service type {service} with a receive queue of type {rq_type}"
    );
    let (log_sizes, stride) = (
        [context.log_sq_size, context.log_rq_size],
        SEGMENT_UNIT << context.log_rq_stride,
    );
    require!(
        log_sizes
            .iter()
            .all(|&log_size| log_size <= caps.log_max_qp_size)
            && stride <= caps.max_receive_wqe_size.into(),
        Parameter,
        BAD_PARAM,
        "queues whose sizes have the logarithms {log_sizes:?}, with receive WQEs of {stride} bytes"
    );
    let bytes = queue_bytes(&context).iter().sum();
    require!(
        bytes == 0 || context.record != 0,
        Parameter,
        BAD_PARAM,
        "the QP has no doorbell record"
    );
    check_references(transport, objects, &context)?;
    let buffer = call.buffer(context.log_page_size, context.page_offset, bytes)?;
    let qpn = objects.grant_qpn(&function.monitor, call)?;
    objects.qps.insert(qpn, CreatedQp { context, buffer });
    Ok(())
}

/// The QP that a transition names, and what the transition gives.
fn transition_input<'a>(
    function: &Function,
    objects: &'a Objects,
    call: &Call<'_>,
) -> Outcome<(u32, &'a CreatedQp, QpParameters)> {
    let qpn = named(function, call)?;
    let given: QpParameters = payload(function, call)?;
    let (created, new) = (objects.qp(qpn)?, &given.context);
    require!(
        new.service == created.context.service && new.migration.name().is_some(),
        Parameter,
        BAD_PARAM,
        "service type {} and migration state {}, for a QP of type {}",
        new.service,
        new.migration,
        created.context.service
    );
    require!(
        !new.remote_atomic || new.atomic_mode != 0,
        Parameter,
        BAD_PARAM,
        "atomics are allowed, but in no mode"
    );
    // The transport keeps an index in a byte, and a card has at most 128 in force by default.
    let pkeys = [new.primary.pkey_index, new.alternate.pkey_index];
    if pkeys.iter().any(|&index| index > u8::MAX.into()) {
        return Err(Refusal::blameless(Status::BAD_PARAM.0));
    }
    Ok((qpn, created, given))
}

fn require_counter_set(transport: &Transport, set: u8) -> Outcome {
    match set == 0 || transport.errors.sets.contains_key(&set) {
        true => Ok(()),
        false => Err(not_owned("counter set", set.into())),
    }
}

pub fn reset_to_init(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let (qpn, created, QpParameters { context: new, .. }) =
        transition_input(function, objects, call)?;
    if transport.qps.contains_key(&qpn) {
        return Err(wrong_state());
    }
    objects.pds.require("PD", new.pd)?;
    require_counter_set(transport, new.counter_set)?;
    let attributes = Attributes {
        big_endian_results: objects.big_endian_results,
        ..context::initial(&created.context, &new)
    };
    if let Role::Special(number) = attributes.role {
        limits::port_number(&function.profile, new.primary.port.into())?;
        let special = &mut transport.special_qps[number as usize];
        require!(
            *special == 0,
            ObjectState,
            BAD_RES_STATE,
            "the port has a QP{number} already"
        );
        *special = qpn;
    }
    transport
        .qps
        .insert(qpn, Box::new(created.start(qpn, QpState::INIT, attributes)));
    Ok(())
}

/// Each transition but those from Reset, and to Error or Reset.
pub fn modify(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let opcode = CommandHeader::decode(call.input).opcode;
    let (from, to) = match opcode {
        Opcode::INIT2INIT_QP => (QpState::INIT, QpState::INIT),
        Opcode::INIT2RTR_QP => (QpState::INIT, QpState::RTR),
        Opcode::RTR2RTS_QP => (QpState::RTR, QpState::RTS),
        Opcode::RTS2RTS_QP => (QpState::RTS, QpState::RTS),
        Opcode::SQERR2RTS_QP => (QpState::SQ_ERROR, QpState::RTS),
        _ => (QpState::SQD, QpState::RTS),
    };
    let (qpn, _, given) = transition_input(function, objects, call)?;
    let new = &given.context;
    if given.options.counter_set {
        require_counter_set(transport, new.counter_set)?;
    }
    let outcome = transport.with_qp(function, qpn, |transport, function, qp| {
        if qp.state != from {
            return Err(wrong_state());
        }
        let attributes = context::changed(&qp.attributes, opcode, &given);
        limits::check_reads(&function.profile, &attributes)?;
        if opcode == Opcode::INIT2RTR_QP {
            let has_port = (1..=call.caps.num_ports).contains(&attributes.primary.port);
            if !MTUS.contains(&new.mtu) || !has_port {
                return Err(Refusal::blameless(Status::BAD_PARAM.0));
            }
            require!(
                new.log_max_message <= call.caps.log_max_message,
                Parameter,
                BAD_PARAM,
                "messages of 2^{} bytes",
                new.log_max_message
            );
            qp.responder.start(new.next_receive_psn);
            if attributes.role == Role::Special(0) {
                // The host answers the subnet manager, so until now a link would be of no use.
                transport
                    .node
                    .ports
                    .iter_mut()
                    .for_each(|port| port.enabled = true);
            }
        } else if opcode == Opcode::RTR2RTS_QP {
            qp.requester.start(new.next_send_psn);
        }
        let migrates = (qp.attributes.migration, attributes.migration)
            == (Migration::ARMED, Migration::MIGRATED);
        (qp.attributes, qp.state) = (attributes, to);
        if migrates {
            transport.migrate(function, qp);
        }
        transport.wake(qp);
        Ok(())
    });
    outcome.unwrap_or(Err(wrong_state()))
}

pub fn to_error(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let qpn = named(function, call)?;
    let created = objects.qp(qpn)?;
    transport.qps.entry(qpn).or_insert_with(|| {
        let attributes = context::initial(&created.context, &created.context);
        Box::new(created.start(qpn, QpState::INIT, attributes))
    });
    fail(function, transport, qpn);
    Ok(())
}

/// Moves a QP or an SQ to Error, and flushes it.
pub fn fail(function: &mut Function, transport: &mut Transport, qpn: u32) {
    transport.with_qp(function, qpn, |transport, function, qp| {
        transport.fail_qp(function, qp, None);
        transport.flush(function, qp);
    });
}

fn reset(transport: &mut Transport, qpn: u32) {
    transport.remove_qp(qpn);
    for special in transport
        .special_qps
        .iter_mut()
        .filter(|special| **special == qpn)
    {
        *special = 0;
    }
}

pub fn to_reset(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let qpn = named(function, call)?;
    objects.qp(qpn)?;
    reset(transport, qpn);
    Ok(())
}

pub fn query(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let qpn = named(function, call)?;
    let created = objects.qp(qpn)?.context;
    let context = match transport.qps.get(&qpn) {
        Some(qp) => context::report(created, qp),
        None => QpContext {
            state: QpState::RESET,
            ..created
        },
    };
    reply_payload(
        &function.monitor,
        call,
        QpParameters {
            context,
            ..Default::default()
        },
    )
}

pub fn destroy(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let qpn = named(function, call)?;
    objects.qp(qpn)?;
    let mut members = transport.groups.attached.values().flatten();
    require_unused("QP", qpn, members.any(|member| member.qpn == qpn))?;
    reset(transport, qpn);
    objects.qps.remove(&qpn);
    Ok(())
}
