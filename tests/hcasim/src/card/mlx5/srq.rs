// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that make, arm, query and destroy the two kinds of SRQ: RMPs and XRC SRQs.

use super::{
    call::{arguments, named, payload, reply_payload, Call},
    firmware::Parts,
    objects::{numbers, require_unused},
};
use crate::card::{
    outcome::{not_owned, require, unknown_command, Outcome},
    transport::{
        receive_queue::{ReceiveQueue, Source},
        srq::{Srq, Srqs},
    },
};
use prm::{
    mlx5::{
        self, ArmXrcSrq, CommandHeader, ModifyQueue, Opcode, QueueState, ReceiveQueueType,
        RmpParameters, WorkQueue, XrcSrqContext, SEGMENT_UNIT,
    },
    Layout,
};

/// The SRQs below this number are firmware's.
const FIRST_SRQ: u32 = 0x10;
/// A WQE's index has 16 bits.
const LOG_MAX_SIZE: u8 = 16;
const LOG_SEGMENT_UNIT: u8 = SEGMENT_UNIT.ilog2() as u8;

/// An SRQ of the kind that a command is for. Only an XRC SRQ has a CQ.
fn find(srqs: &mut Srqs, srqn: u32, xrc: bool) -> Outcome<&mut Srq> {
    let srq = srqs
        .queues
        .get_mut(&srqn)
        .filter(|srq| (srq.cqn != 0) == xrc);
    srq.ok_or_else(|| not_owned(if xrc { "XRC SRQ" } else { "RMP" }, srqn))
}

/// Makes an SRQ with the ring `wq`. It is an XRC SRQ if `xrc` has a CQ.
fn create(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
    context: &[u8],
    wq: WorkQueue,
    xrc: XrcSrqContext,
) -> Outcome {
    let (caps, log_size, stride) = (call.caps, wq.log_size, 1usize << wq.log_stride);
    // `mlx5_ib` allows as many entries as in a QP's WQE, after the segment that links the WQEs.
    let strides = 2 * SEGMENT_UNIT..=2 * usize::from(caps.max_receive_wqe_size);
    require!(
        log_size <= caps.log_max_srq_size.min(LOG_MAX_SIZE)
            && strides.contains(&stride)
            && wq.record != 0,
        Parameter,
        BAD_PARAM,
        "an SRQ of 2^{log_size} WQEs of {stride} bytes, with its record at {:#x}",
        wq.record
    );
    objects.pds.require("PD", wq.pd)?;
    let buffer = call.buffer(
        wq.log_page_size,
        wq.page_offset,
        (stride as u64) << log_size,
    )?;
    let (srqs, numbers) = (
        &mut transport.srqs.queues,
        numbers(FIRST_SRQ, caps.log_max_srqs),
    );
    let srqn = objects
        .next_srq
        .grant(&function.monitor, call, numbers, |srqn| {
            srqs.contains_key(&srqn)
        })?;
    let srq = Srq {
        context: context.into(),
        queue: ReceiveQueue::list(
            Source::Connectx { record: wq.record },
            buffer,
            log_size,
            stride,
        ),
        pd: wq.pd,
        uar: 0,
        xrcd: xrc.xrcd as u16,
        cqn: xrc.cqn,
        limit: wq.limit,
        user_index: xrc.user_index,
    };
    srqs.insert(srqn, srq);
    Ok(())
}

pub fn create_rmp(parts: Parts<'_>, call: &mut Call<'_>) -> Outcome {
    let rmp: RmpParameters = payload(parts.function, call)?;
    require!(
        rmp.state == QueueState::READY && rmp.wq.kind == mlx5::WQ_LINKED_LIST && !rmp.cyclic,
        Parameter,
        BAD_PARAM,
        "the RMP is not a linked list that is ready"
    );
    create(parts, call, &rmp.encode(), rmp.wq, XrcSrqContext::default())
}

pub fn create_xrc(parts: Parts<'_>, call: &mut Call<'_>) -> Outcome {
    let xrc: XrcSrqContext = payload(parts.function, call)?;
    parts.objects.xrcds.require("XRC domain", xrc.xrcd)?;
    if !parts.transport.cqs.queues.contains_key(&xrc.cqn) {
        return Err(not_owned("CQ", xrc.cqn));
    }
    let wq = WorkQueue {
        pd: xrc.pd,
        record: xrc.record,
        limit: xrc.limit,
        log_size: xrc.log_size,
        log_stride: xrc.log_stride + LOG_SEGMENT_UNIT,
        log_page_size: xrc.log_page_size.min(u32::BITS as u8),
        page_offset: xrc.page_offset,
        ..Default::default()
    };
    create(parts, call, &xrc.encode(), wq, xrc)
}

pub fn modify_rmp(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let ModifyQueue { state, number } = arguments(function, call)?;
    let new: RmpParameters = payload(function, call)?;
    let srq = find(&mut transport.srqs, number, false)?;
    require!(
        [state, new.state] == [QueueState::READY; 2],
        Parameter,
        BAD_PARAM,
        "an RMP does not go from {state} to {}",
        new.state
    );
    if new.set_limit {
        srq.limit = new.wq.limit;
    }
    Ok(())
}

pub fn arm_xrc(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let ArmXrcSrq { number, limit } = arguments(function, call)?;
    if call.modifier != mlx5::ARM_XRC_SRQ_LIMIT {
        return Err(unknown_command());
    }
    find(&mut transport.srqs, number, true)?.limit = limit;
    Ok(())
}

pub fn query_rmp(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let srq = find(&mut transport.srqs, named(function, call)?, false)?;
    let mut reply = RmpParameters::decode(&srq.context);
    (reply.wq.limit, reply.wq.consumed) = (srq.limit, srq.queue.consumed.into());
    reply_payload(&function.monitor, call, reply)
}

pub fn query_xrc(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let srq = find(&mut transport.srqs, named(function, call)?, true)?;
    let reply = XrcSrqContext {
        limit: srq.limit,
        consumed: srq.queue.consumed,
        ..Layout::decode(&srq.context)
    };
    reply_payload(&function.monitor, call, reply)
}

/// DESTROY_RMP and DESTROY_XRC_SRQ.
pub fn destroy(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let srqn = named(function, call)?;
    let xrc = CommandHeader::decode(call.input).opcode == Opcode::DESTROY_XRC_SRQ;
    find(&mut transport.srqs, srqn, xrc)?;
    let mut qps = objects.qps.values().map(|qp| &qp.context);
    require_unused(
        "SRQ",
        srqn,
        qps.any(|qp| qp.rq_type == ReceiveQueueType::SRQ && qp.srqn == srqn),
    )?;
    transport.srqs.queues.remove(&srqn);
    Ok(())
}
