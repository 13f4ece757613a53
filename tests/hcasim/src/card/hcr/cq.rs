// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that make, query, resize and destroy a CQ.

use super::mailbox;
use crate::{
    card::{
        function::{placement::Kind, protection::Buffer, Function},
        outcome::{not_owned, require, Outcome},
        transport::{
            cq::{Cq, Cqs},
            eq::{Ring, INDEX_MASK},
            limits, Transport,
        },
    },
    profile::{limit, Chip, Profile},
};
use prm::{
    cmd::{Hcr, Opcode},
    connectx, infinihost, Layout,
};
/// A context's status after an overflow.
const OVERFLOWED: u8 = 9;
/// SW2HW_CQ's opcode modifier when software has prepared the ring.
const PREPARED: u8 = 1;

fn check_cq_size(profile: &Profile, log_size: u8) -> Outcome {
    let most = limit!(profile, log_max_cq_size).min(22);
    require!(
        u64::from(log_size) <= most,
        Parameter,
        BAD_PARAM,
        "a CQ of 2^{log_size} entries, with a limit of 2^{most}"
    );
    Ok(())
}

pub fn sw2hw_cq(function: &mut Function, transport: &mut Transport, command: &Hcr) -> Outcome {
    let cqn = command.in_modifier & INDEX_MASK;
    let index = function.tables.usable(Kind::Cq, cqn)?;
    require!(
        !transport.cqs.has_cq(&function.tables, cqn),
        ObjectState,
        BAD_RES_STATE,
        "the card owns CQ {cqn:#x} already"
    );
    let format = function.tables.placement.cqe;
    let cq = if function.profile.chip == Chip::Connectx {
        let context: connectx::CqContext = mailbox::input(function, command)?;
        let buffer = function
            .tables
            .ring(context.ring, u64::from(context.page_offset) * 32)?;
        let ring = Ring {
            buffer,
            log_size: context.log_size,
            format,
        };
        let mut cq = Cq::new(
            cqn,
            context.encode().into(),
            ring,
            context.uar,
            context.eqn.into(),
            context.record,
        );
        (cq.ignore_overrun, cq.timestamps) = (context.ignore_overrun, context.timestamps);
        cq.moderate(context.period.into(), context.max_count.into());
        cq
    } else {
        let context: infinihost::CqContext = mailbox::input(function, command)?;
        let mut record = 0;
        if function.profile.chip == Chip::Memfree {
            function
                .tables
                .record_address(context.uar, context.arm_record)?;
            record = function
                .tables
                .record_address(context.uar, context.ci_record)?;
            transport.kernel_queues.check_record_gap(
                function,
                context.uar,
                context.arm_record,
                context.ci_record,
            )?;
        }
        let buffer = Buffer::Region {
            lkey: context.lkey,
            pd: context.pd,
            start: context.start,
        };
        let ring = Ring {
            buffer,
            log_size: context.log_size,
            format,
        };
        let mut cq = Cq::new(
            cqn,
            context.encode().into(),
            ring,
            context.uar,
            context.eqn.into(),
            record,
        );
        cq.ignore_overrun = context.ignore_overrun;
        cq
    };
    check_cq_size(&function.profile, cq.ring.log_size)?;
    limits::check_uar(function, cq.uar)?;
    if !transport.events.has(cq.eqn) {
        return Err(not_owned("EQ", cq.eqn));
    }
    if function.profile.chip == Chip::Connectx && command.control.op_modifier != PREPARED {
        cq.ring.prepare(&function.tables, 0)?;
    }
    transport.cqs.queues.insert(index, cq);
    function.tables.set_live(Kind::Cq, index, true);
    Ok(())
}

/// QUERY_CQ, and HW2SW_CQ, which then gives the CQ up.
pub fn read_cq(function: &mut Function, cqs: &mut Cqs, command: &Hcr) -> Outcome {
    let index = function
        .tables
        .placement
        .index(Kind::Cq, command.in_modifier);
    let cq = cqs
        .queues
        .get(&index)
        .ok_or_else(|| not_owned("CQ", command.in_modifier))?;
    let (consumer_index, producer_index) = cq.indexes();
    macro_rules! reply {
        ($family:ident) => {
            mailbox::reply_if_wanted(
                function,
                command,
                $family::CqContext {
                    status: if cq.failed { OVERFLOWED } else { 0 },
                    log_size: cq.ring.log_size,
                    consumer_index,
                    producer_index,
                    ..Layout::decode(&cq.context)
                },
            )?
        };
    }
    match function.profile.chip {
        Chip::Connectx => reply!(connectx),
        _ => reply!(infinihost),
    }
    if command.control.opcode == Opcode::HW2SW_CQ {
        cqs.queues.remove(&index);
        function.tables.set_live(Kind::Cq, index, false);
    }
    Ok(())
}

pub fn modify_cq(function: &Function, cqs: &mut Cqs, command: &Hcr) -> Outcome {
    let index = function
        .tables
        .placement
        .index(Kind::Cq, command.in_modifier);
    let missing = || not_owned("CQ", command.in_modifier);
    let old = cqs.queues.get(&index).ok_or_else(missing)?.ring.clone();
    let ring = match (&old.buffer, command.control.op_modifier) {
        (&Buffer::Region { pd, .. }, _) => {
            let new: infinihost::CqContext = mailbox::input(function, command)?;
            Ring {
                buffer: Buffer::Region {
                    lkey: new.lkey,
                    pd,
                    start: new.start,
                },
                log_size: new.log_size,
                ..old
            }
        }
        (_, connectx::MODIFY_CQ_RESIZE) => {
            let new: connectx::CqContext = mailbox::input(function, command)?;
            Ring {
                buffer: function
                    .tables
                    .ring(new.ring, u64::from(new.page_offset) * 32)?,
                log_size: new.log_size,
                ..old
            }
        }
        (_, modifier) => {
            require!(
                modifier == connectx::MODIFY_CQ_MODERATE,
                Parameter,
                BAD_OP,
                "opcode modifier {modifier}"
            );
            let new: connectx::CqContext = mailbox::input(function, command)?;
            let cq = cqs.queues.get_mut(&index).ok_or_else(missing)?;
            cq.moderate(new.period.into(), new.max_count.into());
            return Ok(());
        }
    };
    check_cq_size(&function.profile, ring.log_size)?;

    let cq = cqs.queues.get_mut(&index).ok_or_else(missing)?;
    cq.resize(&function.tables, ring)
}
