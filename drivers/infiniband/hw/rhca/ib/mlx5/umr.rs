// SPDX-License-Identifier: GPL-2.0

//! Changing the PD and the rights of a key that is in use, which only a UMR can do.
//!
//! That is rare, so each change has a QP and a CQ of its own, and none must be recovered from an error.

use super::{
    context::user_index,
    port::{MTU_4096, PORT},
    qp_context::{Placeholders, LOG_ACK_FREQUENCY, LOG_MAX_DATAGRAM},
    Mlx5Device,
};
use crate::{
    cmd::{poll, Cause},
    hw::mlx5::{Cq, Cqes, PageList, Qp, Sq, Summary},
    params,
    prelude::*,
    queue::{Batch, Ring, SendQueue, WqLayout},
};
use prm::{
    mlx5::{
        self as hw, ControlSegment, CqContext, Cqe, CqeOpcode, MkeyContext, MkeyMask, Opcode,
        QpContext, QpParameters, Service, UmrControl,
    },
    qp::Migration,
};
use rdma::event::{CqHandle, QpHandle};

/// Log2 of the blocks in the send queue, and of the CQEs in the CQ.
const LOG_SIZE: u8 = 2;

/// Takes a new UMR `qp` to RTS. `made` is the context that it was made with.
fn start(device: &Mlx5Device, qp: &Qp, made: &QpContext) -> Result {
    let context = QpContext {
        service: made.service,
        migration: made.migration,
        pd: made.pd,
        mtu: MTU_4096,
        log_max_message: LOG_MAX_DATAGRAM,
        log_ack_request_frequency: LOG_ACK_FREQUENCY,
        send_cqn: made.send_cqn,
        ..Default::default()
    };
    let mut first = QpContext {
        reserved_lkey: true,
        counter_set: device.counter_set_number(),
        ..context
    };
    first.primary.port = PORT;
    let steps = [
        (Opcode::RST2INIT_QP, first),
        (Opcode::INIT2RTR_QP, context),
        (Opcode::RTR2RTS_QP, context),
    ];
    steps.into_iter().try_for_each(|(opcode, context)| {
        qp.modify(
            opcode,
            &QpParameters {
                context,
                ..Default::default()
            },
        )
    })
}

fn post(device: &Mlx5Device, sq: &Sq, key: u32, wanted: MkeyContext) -> Result {
    let general = &device.hw.caps.general;
    let mask = MkeyMask {
        atomic: general.atomic && !general.fixed_atomic_access,
        remote_write: true,
        remote_read: true,
        local_write: true,
        local_read: true,
        pd: true,
        ..Default::default()
    };
    let mut out = sq.writer(sq.slot(0));
    out.put(&UmrControl {
        inline: true,
        fail_if_free: true,
        mask,
        ..Default::default()
    })?;
    out.put(&MkeyContext {
        qpn: hw::ANY_QP,
        variant: key as u8,
        ..wanted
    })?;
    let control = ControlSegment {
        fence: hw::Fence::SMALL,
        completion: hw::CQE_ALWAYS,
        immediate: key,
        ..Default::default()
    };
    let mut wqe = Summary {
        opcode: hw::UMR,
        ..Default::default()
    };
    wqe.finish(out, &control)?;
    sq.publish(sq.slot(0), 0, &wqe, true)?;
    let mut batch = Batch::default();
    batch.add(0, wqe);
    let ring = || sq.ring_doorbell(&device.hw.doorbells, &batch);
    device.hw.state().unless_stopped(ring).unwrap_or(Err(EIO))
}

/// Gives `key` the PD and the rights in `wanted`.
pub(super) fn change_key(device: &Mlx5Device, key: u32, wanted: MkeyContext) -> Result {
    let (hw, owners) = (&*device.hw, &*device.owners);
    let borrowed = device
        .placeholders
        .is_none()
        .then(|| Placeholders::new(device))
        .transpose()?;
    let placeholders = device
        .placeholders
        .as_ref()
        .or(borrowed.as_ref())
        .ok_or(EINVAL)?;

    // Each queue is made after its memory, and so is destroyed before it.
    let ring = Ring::<Cqes>::new(1 << LOG_SIZE, Cqe::SIZE, |size| hw.buffer(size))?;
    let cq_record = Cq::new_record(hw)?;
    let context = CqContext {
        log_size: LOG_SIZE,
        uar: hw.uar.number(),
        record: cq_record.dma_address()?,
        ..Default::default()
    };
    let cq = Cq::new(
        hw,
        (owners, 0),
        context,
        &PageList::of_buffer(&ring.memory)?,
        CqHandle::new()?,
    )?;

    let blocks = WqLayout {
        count: 1 << LOG_SIZE,
        shift: hw::LOG_BLOCK_SIZE,
        ..Default::default()
    };
    let (memory, record) = (
        Arc::new(hw.buffer(blocks.size() as usize)?, GFP_KERNEL)?,
        hw.record()?,
    );
    let mut context = QpContext {
        service: Service::UMR,
        migration: Migration::MIGRATED,
        latency_sensitive: true,
        pd: placeholders.pd.number,
        log_sq_size: LOG_SIZE,
        reserved_lkey: true,
        fast_register: true,
        uar: hw.uar.number(),
        user_index: user_index(hw, None)?,
        send_cqn: cq.cqn(),
        receive_cqn: placeholders.cq.cqn(),
        record: record.dma_address()?,
        ..Default::default()
    };
    placeholders.fill_without_srq(&mut context);
    let qp = Qp::new(
        hw,
        owners,
        &context,
        &PageList::of_buffer(&memory)?,
        QpHandle::new()?,
    )?;
    let sq = Sq::new(
        qp.qpn(),
        (&memory, blocks),
        blocks.size(),
        record.share()?,
        hw.caps.limits.blueflame_size,
    )?;
    sq.clear()?;

    let cqe = start(device, &qp, &context)
        .and_then(|()| post(device, &sq, key, wanted))
        .and_then(|()| {
            let completed = || -> Result<_, Cause> { Ok(ring.peek(0).map(|place| place.read())) };
            poll(hw.state(), params::command_timeout(), completed).map_err(|cause| {
                // The card could still change the key, at any time.
                hw.state().stop(format_args!("a UMR failed: {cause}"));
                EIO
            })
        });
    qp.reset()
        .unwrap_or_else(|failure| hw.state().stop(failure));
    (Cqe::decode(&cqe?).tail.opcode == CqeOpcode::REQUESTER)
        .then_some(())
        .ok_or(EIO)
}
