// SPDX-License-Identifier: GPL-2.0

//! Owns the commands that make, moderate, resize, query and destroy a CQ.

use super::{
    call::{arguments, named, payload, reply_payload, Call},
    firmware::Parts,
    objects::{numbers, require_unused},
};
use crate::card::{
    function::placement::EntryFormat,
    outcome::{not_owned, require, unknown_command, Outcome, Refusal},
    transport::{cq::Cq, eq::Ring},
};
use prm::{
    mlx5::{self, CqContext, Cqe, CqeStride, CreateCq, ModifyCq, Status},
    Layout,
};

/// The CQs below this number are firmware's.
const FIRST_CQ: u32 = 0x10;
/// The indexes have 24 bits, and must tell a full ring from an empty one.
const LOG_MAX_SIZE: u8 = 22;

/// The ring that a context and the pages after it describe.
fn ring(call: &Call<'_>, context: &CqContext) -> Outcome<Ring> {
    let (log_size, kind) = (context.log_size, context.stride);
    require!(
        log_size <= call.caps.log_max_cq_size.min(LOG_MAX_SIZE) && kind.name().is_some(),
        Parameter,
        BAD_PARAM,
        "a CQ of 2^{log_size} entries of the size {kind}"
    );
    let size = Cqe::SIZE as u64;
    let stride = if kind == CqeStride::BYTES_64 {
        size
    } else {
        2 * size
    };
    Ok(Ring {
        buffer: call.buffer(
            context.log_page_size,
            context.page_offset,
            stride << log_size,
        )?,
        log_size,
        format: EntryFormat {
            stride,
            offset: stride - size,
        },
    })
}

pub fn create(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let CreateCq { context } = payload(function, call)?;
    require!(
        !context.collapsed && context.record != 0,
        Parameter,
        BAD_PARAM,
        "the CQ is collapsed, or has no doorbell record"
    );
    let ring = ring(call, &context)?;
    if !transport.events.has(context.eqn) {
        return Err(not_owned("EQ", context.eqn));
    }
    objects.require_uar(context.uar)?;
    let (cqs, numbers) = (
        &mut transport.cqs.queues,
        numbers(FIRST_CQ, call.caps.log_max_cqs),
    );
    let cqn = objects
        .next_cq
        .grant(&function.monitor, call, numbers, |cqn| {
            cqs.contains_key(&cqn)
        })?;
    let mut cq = Cq::new(
        cqn,
        context.encode().into(),
        ring,
        context.uar,
        context.eqn,
        context.record,
    );
    cq.ignore_overrun = context.ignore_overrun;
    cq.moderate(context.period.into(), context.max_count.into());
    cqs.insert(cqn, cq);
    Ok(())
}

pub fn modify(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let ModifyCq { cqn, fields } = arguments(function, call)?;
    let CreateCq { context: new } = payload(function, call)?;
    let cq = transport
        .cqs
        .queues
        .get_mut(&cqn)
        .ok_or_else(|| not_owned("CQ", cqn))?;
    let mut context = CqContext::decode(&cq.context);
    match call.modifier {
        mlx5::MODERATE_CQ => {
            require!(
                fields & !(mlx5::CQ_PERIOD | mlx5::CQ_MAX_COUNT) == 0,
                Parameter,
                BAD_PARAM,
                "moderation has no fields {fields:#x}"
            );
            if fields & mlx5::CQ_PERIOD != 0 {
                context.period = new.period;
            }
            if fields & mlx5::CQ_MAX_COUNT != 0 {
                context.max_count = new.max_count;
            }
            cq.moderate(context.period.into(), context.max_count.into());
        }
        mlx5::RESIZE_CQ => {
            require!(
                fields == mlx5::CQ_RING,
                Parameter,
                BAD_PARAM,
                "a resize with the fields {fields:#x}"
            );
            // `mlx5_ib` passes on the size of entry that a process gives.
            if new.stride != context.stride {
                return Err(Refusal::blameless(Status::BAD_PARAM.0));
            }
            cq.resize(&function.tables, ring(call, &new)?)?;
            context.log_size = new.log_size;
            (context.log_page_size, context.page_offset) = (new.log_page_size, new.page_offset);
        }
        _ => return Err(unknown_command()),
    }
    cq.context = context.encode().into();
    Ok(())
}

pub fn query(
    Parts {
        function,
        transport,
        ..
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let cqn = named(function, call)?;
    let cq = transport
        .cqs
        .queues
        .get(&cqn)
        .ok_or_else(|| not_owned("CQ", cqn))?;
    let (consumer, producer) = cq.indexes();
    let context = CqContext {
        status: if cq.failed {
            mlx5::CQ_STATUS_OVERRUN
        } else {
            0
        },
        consumer,
        producer,
        ..Layout::decode(&cq.context)
    };
    reply_payload(&function.monitor, call, CreateCq { context })
}

pub fn destroy(
    Parts {
        function,
        transport,
        objects,
    }: Parts<'_>,
    call: &mut Call<'_>,
) -> Outcome {
    let cqn = named(function, call)?;
    if !transport.cqs.queues.contains_key(&cqn) {
        return Err(not_owned("CQ", cqn));
    }
    let in_use = objects
        .qps
        .values()
        .any(|qp| [qp.context.send_cqn, qp.context.receive_cqn].contains(&cqn))
        || objects.sqs.values().any(|sq| sq.context.cqn == cqn)
        || transport.srqs.queues.values().any(|srq| srq.cqn == cqn);
    require_unused("CQ", cqn, in_use)?;
    transport.cqs.queues.remove(&cqn);
    Ok(())
}
