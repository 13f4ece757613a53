// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that make, query, arm and destroy an SRQ.

use super::mailbox;
use crate::{
    card::{
        function::{placement::Kind, protection::Buffer, Function},
        outcome::{not_owned, require, Outcome},
        transport::{
            limits::{self, Shape},
            receive_queue::{ReceiveQueue, Source, SIZE_UNIT},
            srq::{Srq, Srqs},
        },
    },
    profile::{limit, Chip},
};
use prm::{
    cmd::{cap, Hcr, Opcode},
    connectx,
    infinihost::{MemfreeSrqContext, RecordType, TavorSrqContext},
    Layout,
};
const MAX_WQE_UNITS: u32 = 64;

pub fn sw2hw_srq(function: &mut Function, srqs: &mut Srqs, command: &Hcr) -> Outcome {
    require!(
        limit!(function.profile, flags) & cap::SRQ != 0,
        UnknownCommand,
        BAD_OP,
        "this firmware has no SRQs"
    );
    let srqn = function.tables.usable(Kind::Srq, command.in_modifier)?;
    require!(
        !srqs.queues.contains_key(&srqn),
        ObjectState,
        BAD_RES_STATE,
        "the card owns SRQ {srqn:#x} already"
    );
    let srq = match function.profile.chip {
        Chip::Tavor => {
            let context: TavorSrqContext = mailbox::input(function, command)?;
            let units = context.wqe_size;
            require!(
                (1..=MAX_WQE_UNITS).contains(&units),
                Parameter,
                BAD_PARAM,
                "WQEs of {units} units"
            );
            let buffer = Buffer::Region {
                lkey: context.lkey,
                pd: context.pd,
                start: u64::from(context.wqe_base) << 32,
            };
            let queue =
                ReceiveQueue::list(Source::doorbells(), buffer, 0, units as usize * SIZE_UNIT);
            Srq {
                context: context.encode().into(),
                queue,
                pd: context.pd,
                uar: context.uar,
                xrcd: 0,
                cqn: 0,
                limit: context.limit,
                user_index: 0,
            }
        }
        Chip::Memfree => {
            let context: MemfreeSrqContext = mailbox::input(function, command)?;
            let shape = Shape {
                log_size: context.log_size,
                log_stride: context.log_stride,
            };
            limits::check_srq(&function.profile, shape, 0)?;
            let record = function
                .tables
                .record_address(context.uar, context.record)?;
            let buffer = Buffer::Region {
                lkey: context.lkey,
                pd: context.pd,
                start: context.wqe_base,
            };
            let source = Source::Memfree {
                record,
                kind: RecordType::SRQ,
                number: srqn,
            };
            let queue = ReceiveQueue::list(
                source,
                buffer,
                context.log_size,
                SIZE_UNIT << context.log_stride,
            );
            Srq {
                context: context.encode().into(),
                queue,
                pd: context.pd,
                uar: context.uar,
                xrcd: 0,
                cqn: 0,
                limit: context.limit,
                user_index: 0,
            }
        }
        Chip::Connectx => {
            let context: connectx::SrqContext = mailbox::input(function, command)?;
            let shape = Shape {
                log_size: context.log_size,
                log_stride: context.log_stride,
            };
            limits::check_srq(&function.profile, shape, context.xrcd)?;
            let buffer = function
                .tables
                .ring(context.ring, u64::from(context.page_offset) * 64)?;
            let source = Source::Connectx {
                record: context.record,
            };
            let queue = ReceiveQueue::list(
                source,
                buffer,
                context.log_size,
                SIZE_UNIT << context.log_stride,
            );
            Srq {
                context: context.encode().into(),
                queue,
                pd: context.pd,
                uar: 0,
                xrcd: context.xrcd,
                cqn: context.cqn,
                limit: context.limit,
                user_index: 0,
            }
        }
    };
    limits::check_pd(&function.profile, srq.pd)?;
    srqs.queues.insert(srqn, srq);
    function.tables.set_live(Kind::Srq, srqn, true);
    Ok(())
}

/// QUERY_SRQ, and HW2SW_SRQ, which then gives the SRQ up.
pub fn read_srq(function: &mut Function, srqs: &mut Srqs, command: &Hcr) -> Outcome {
    let srqn = command.in_modifier;
    let srq = srqs
        .queues
        .get(&srqn)
        .ok_or_else(|| not_owned("SRQ", srqn))?;
    let query = command.control.opcode == Opcode::QUERY_SRQ;
    // A dying process's doorbell record may be gone before its SRQ.
    let wqe_count = if query {
        srq.queue.available(&function.tables).unwrap_or(0) as u16
    } else {
        0
    };
    let (limit, wqe_counter, context) = (srq.limit, srq.queue.consumed, &srq.context);
    match function.profile.chip {
        Chip::Tavor => mailbox::reply_if_wanted(
            function,
            command,
            TavorSrqContext {
                limit,
                wqe_count,
                ..Layout::decode(context)
            },
        ),
        Chip::Memfree => mailbox::reply_if_wanted(
            function,
            command,
            MemfreeSrqContext {
                limit,
                wqe_count,
                wqe_counter,
                ..Layout::decode(context)
            },
        ),
        Chip::Connectx => mailbox::reply_if_wanted(
            function,
            command,
            connectx::SrqContext {
                limit,
                wqe_count,
                wqe_counter,
                ..Layout::decode(context)
            },
        ),
    }?;
    if !query {
        srqs.queues.remove(&srqn);
        function.tables.set_live(Kind::Srq, srqn, false);
    }
    Ok(())
}

pub fn arm_srq(srqs: &mut Srqs, command: &Hcr) -> Outcome {
    let srqn = command.in_modifier;
    srqs.queues
        .get_mut(&srqn)
        .ok_or_else(|| not_owned("SRQ", srqn))?
        .limit = command.in_param as u16;
    Ok(())
}
