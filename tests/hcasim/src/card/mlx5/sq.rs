// SPDX-License-Identifier: GPL-2.0

//! Owns the commands for an Ethernet port's send queues (SQs), and the TISes that they send through.
//!
//! To the transport an SQ that is not in Reset is a QP which only sends.

use super::{
    call::{arguments, named, payload, reply_payload, Call},
    firmware::Parts,
    objects::numbers,
    qp::{self, LOG_BLOCK_STRIDE},
};
use crate::card::{
    function::protection::Buffer,
    outcome::{not_owned, require, Outcome, Refusal},
    transport::{
        qp::{Attributes, Qp, Role},
        send_queue::SendQueue,
        Transport,
    },
};
use prm::{
    mlx5::{
        self, ModifyQueue, QueueState, SqParameters, Status, TisParameters, LOG_BLOCK_SIZE,
        SEND_BLOCK_SIZE,
    },
    qp::{QpState, Service},
};

/// A doorbell record counts blocks in 16 bits, and must tell a full queue from an empty one.
const LOG_MAX_SIZE: u8 = 15;

/// An SQ as CREATE_SQ gave it.
pub struct CreatedSq {
    pub context: SqParameters,
    buffer: Buffer,
}

impl CreatedSq {
    /// The SQ as it leaves Reset.
    fn start(&self, sqn: u32) -> Qp {
        let (sq, wq) = (&self.context, &self.context.wq);
        let attributes = Attributes {
            // Any error then fails the whole queue.
            service: Service::RC,
            role: match sq.tis_count {
                0 => Role::Unattached,
                _ => Role::Ethernet {
                    allow_swp: sq.allow_swp,
                },
            },
            uar: wq.uar,
            pd: wq.pd,
            send_cqn: sq.cqn,
            user_index: sq.user_index,
            reserved_lkey: sq.reserved_lkey,
            ..Default::default()
        };
        let sends = SendQueue::new(
            self.buffer.clone(),
            0,
            wq.log_size,
            LOG_BLOCK_STRIDE,
            wq.record,
        );
        Qp {
            qpn: sqn,
            state: QpState::RTS,
            attributes,
            sends: Some(sends),
            ..Default::default()
        }
    }
}

/// `mlx5_ib` makes the objects of a raw packet QP without asking whether the card has them.
fn not_offered() -> Refusal {
    Refusal::blameless(Status::BAD_OP.0)
}

pub fn create_tis(
    Parts {
        function, objects, ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let TisParameters {
        transport_domain, ..
    } = payload(function, call)?;
    if call.caps.log_max_tises == 0 || function.profile.mlx5.is_infiniband() {
        return Err(not_offered());
    }
    objects
        .transport_domains
        .require("transport domain", transport_domain)?;
    let numbers = numbers(0, call.caps.log_max_tises);
    objects
        .tises
        .add(&function.monitor, call, numbers, transport_domain)
}

/// The port has one traffic class, so a priority changes nothing.
pub fn modify_tis(
    Parts {
        function, objects, ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    payload::<TisParameters>(function, call)?;
    objects.tises.require("TIS", named(function, call)?)
}

pub fn destroy_tis(
    Parts {
        function, objects, ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let tisn = named(function, call)?;
    let in_use = objects
        .sqs
        .values()
        .any(|sq| sq.context.tis_count != 0 && sq.context.tisn == tisn);
    objects.tises.remove("TIS", tisn, in_use)
}

/// The model's Ethernet port receives nothing.
pub fn create_rq(_: Parts<'_>, _: &mut Call<'_>) -> Outcome {
    Err(not_offered())
}

pub fn create(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let context: SqParameters = payload(function, call)?;
    let (caps, wq) = (call.caps, &context.wq);
    if caps.log_max_sqs == 0 {
        return Err(not_offered());
    }
    require!(
        context.state == QueueState::RESET && context.flush_in_error && context.tis_count <= 1,
        Parameter,
        BAD_PARAM,
        "the SQ is not in Reset, does not flush, or has several TISes"
    );
    require!(
        wq.kind == mlx5::WQ_CYCLIC
            && u32::from(wq.log_stride) == LOG_BLOCK_SIZE
            && wq.log_size <= caps.log_max_wq_size.min(LOG_MAX_SIZE)
            && wq.record != 0,
        Parameter,
        BAD_PARAM,
        "an SQ cannot have the ring {wq:x?}"
    );
    require!(
        !context.allow_swp || function.profile.mlx5.ethernet_cap.swp,
        Parameter,
        BAD_PARAM,
        "the card has no software parsing"
    );
    // `mlx5_core` tests write combining on an SQ that has neither.
    if context.tis_count != 0 {
        objects.tises.require("TIS", context.tisn)?;
        objects.pds.require("PD", wq.pd)?;
    }
    if !transport.cqs.queues.contains_key(&context.cqn) {
        return Err(not_owned("CQ", context.cqn));
    }
    objects.require_uar(wq.uar)?;
    let buffer = call.buffer(
        wq.log_page_size,
        wq.page_offset,
        (SEND_BLOCK_SIZE as u64) << wq.log_size,
    )?;
    if objects.sqs.len() >> caps.log_max_sqs != 0 {
        return Err(Refusal::blameless(Status::EXCEED_LIM.0));
    }
    let sqn = objects.grant_qpn(&function.monitor, call)?;
    objects.sqs.insert(sqn, CreatedSq { context, buffer });
    Ok(())
}

fn state_of(transport: &Transport, sqn: u32) -> QueueState {
    match transport.qps.get(&sqn).map(|qp| qp.state) {
        None => QueueState::RESET,
        Some(QpState::ERROR) => QueueState::ERROR,
        Some(_) => QueueState::READY,
    }
}

pub fn modify(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let ModifyQueue {
        state: from,
        number: sqn,
    } = arguments(function, call)?;
    let SqParameters { state: to, .. } = payload(function, call)?;
    let created = objects.sqs.get(&sqn).ok_or_else(|| not_owned("SQ", sqn))?;
    require!(
        to.name().is_some(),
        Parameter,
        BAD_PARAM,
        "an SQ has no state {to}"
    );
    let state = state_of(transport, sqn);
    // An SQ can fail at any time, which need not keep a driver from stopping it.
    let fits = match state {
        QueueState::ERROR => to != QueueState::READY,
        _ => from == state,
    };
    if !fits {
        return Err(Refusal::blameless(Status::BAD_RES_STATE.0));
    }
    if to == QueueState::RESET {
        transport.remove_qp(sqn);
        return Ok(());
    }
    transport
        .qps
        .entry(sqn)
        .or_insert_with(|| Box::new(created.start(sqn)));
    if to == QueueState::ERROR {
        qp::fail(function, transport, sqn);
    }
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
    let sqn = named(function, call)?;
    let mut reply = objects
        .sqs
        .get(&sqn)
        .ok_or_else(|| not_owned("SQ", sqn))?
        .context;
    let queue = transport.qps.get(&sqn).and_then(|qp| qp.sends.as_ref());
    reply.state = state_of(transport, sqn);
    reply.wq.consumed = queue.map_or(0, |queue| queue.consumed);
    reply_payload(&function.monitor, call, reply)
}

pub fn destroy(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let sqn = named(function, call)?;
    objects
        .sqs
        .remove(&sqn)
        .ok_or_else(|| not_owned("SQ", sqn))?;
    transport.remove_qp(sqn);
    Ok(())
}
