// SPDX-License-Identifier: GPL-2.0

//! The memory of an mlx5 QP, for the kernel and as libmlx5 offers it. The receive queue comes first,
//! and then the blocks of the send queue.

use super::{
    context::{pin_record, pin_ring, user_index, Register, User},
    device::{max_recv_sge, max_send_sge},
    send, Mlx5Device,
};
use crate::{
    hw::mlx5::{Capabilities, Mlx5, PageList, Record},
    ib::{pinned::Pinned, qp_state::QpSetup, record_pages::UserRecord},
    prelude::*,
    queue::{QpLayout, WqLayout, WQE_UNIT},
};
use prm::mlx5::{self as hw, CqeStride, QpContext, LOG_BLOCK_SIZE, SEND_BLOCK_SIZE};
use rdma::{
    mr::Access,
    qp::QpInit,
    qp_attr::{QpCap, QpType},
};
use rhca_uapi::mlx5 as abi;

// How much of a response or a request may be scattered into a CQE, for each size of CQE.
const SCATTER_IN_64: (u8, u8) = (0x11, 1);
const SCATTER_IN_128: (u8, u8) = (0x22, 2);

/// Keeps what a process has offered for a QP.
pub(super) struct UserMemory {
    _ring: Option<Pinned>,
    _record: UserRecord,
    pub(super) register: Register,
}

/// What the work queues of a kernel QP are made of.
pub(super) struct KernelMemory {
    pub(super) buffer: Arc<Buffer>,
    pub(super) record: Record,
    pub(super) blocks: WqLayout,
    pub(super) wqe_size: u32,
}

/// Whether a QP has a receive queue of its own.
fn has_rq(init: &QpInit<'_, Mlx5Device>) -> bool {
    let is_xrc = matches!(init.kind, QpType::XrcInitiator | QpType::XrcTarget);
    !is_xrc && init.srq.is_none() && init.cap.max_recv_wr > 0
}

fn check_sizes(caps: &Capabilities, cap: &QpCap, max_send_sge: u32) -> Result {
    let fits = cap.max_send_wr.max(cap.max_recv_wr) <= caps.limits.queue_size
        && cap.max_send_sge <= max_send_sge
        && cap.max_recv_sge <= max_recv_sge(caps);
    fits.then_some(()).ok_or(EINVAL)
}

/// A receive queue of `count` WQEs that have `1 << shift` bytes, if the card can have that.
fn receive_queue(caps: &Capabilities, count: u32, shift: u32) -> Result<WqLayout> {
    let size = 1u32.checked_shl(shift).ok_or(EINVAL)?;
    let fits = count.is_power_of_two()
        && count <= caps.limits.queue_size
        && (WQE_UNIT..=caps.limits.receive_wqe_size).contains(&size)
        && (count * size) as usize % SEND_BLOCK_SIZE == 0;
    let layout = WqLayout {
        count,
        shift,
        offset: 0,
        max_wr: count,
        max_sge: size / WQE_UNIT,
    };
    fits.then_some(layout).ok_or(EINVAL)
}

/// The `count` blocks of a send queue that follows `recv`, if the card can have them.
fn send_blocks(caps: &Capabilities, count: u32, recv: &WqLayout) -> Result<WqLayout> {
    let layout = WqLayout {
        count,
        shift: LOG_BLOCK_SIZE,
        offset: recv.size(),
        ..Default::default()
    };
    let fits = count == 0 || (count.is_power_of_two() && count <= caps.limits.queue_size);
    fits.then_some(layout).ok_or(EINVAL)
}

/// Writes the sizes of both queues into `context`.
fn describe(context: &mut QpContext, blocks: &WqLayout, recv: &WqLayout) {
    (context.no_sq, context.log_sq_size) = (blocks.count == 0, blocks.log_count());
    (context.log_rq_size, context.log_rq_stride) = (recv.log_count(), recv.log_stride());
    if recv.count > 0 {
        context.rq_type = hw::ReceiveQueueType::OWN;
    }
}

/// Lets the card put small messages into CQEs, where libmlx5 has said that it looks for them.
fn allow_scatter(context: &mut QpContext, init: &QpInit<'_, Mlx5Device>, flags: u32) {
    let codes = |cq: Option<&super::cq::Cq>| match cq.map(|cq| cq.stride) {
        Some(CqeStride::BYTES_128) => SCATTER_IN_128,
        _ => SCATTER_IN_64,
    };
    if matches!(init.kind, QpType::Rc | QpType::Uc) {
        context.scatter_requests = codes(init.recv_cq).1;
    }
    if init.kind == QpType::Rc && (init.signal_all || flags & abi::QP_ALLOW_SCATTER_CQE != 0) {
        context.scatter_responses = codes(init.send_cq).0;
    }
}

/// Takes the memory that a process offers for a QP, and describes it in `setup` and `context`.
pub(super) fn pin(
    hw: &Mlx5,
    init: &QpInit<'_, Mlx5Device>,
    user: &User<'_>,
    (setup, context): (&mut QpSetup, &mut QpContext),
) -> Result<(UserMemory, PageList)> {
    let abi::CreateQp {
        head: offer,
        sq_buf_addr,
    } = user.data.read()?;
    let is_raw = init.kind == QpType::RawPacket;
    let known = abi::QP_SIGNATURE | abi::QP_SCATTER_CQE | abi::QP_ALLOW_SCATTER_CQE;
    if offer.flags & !known != 0 || (is_raw && (has_rq(init) || offer.sq_wqe_count == 0)) {
        return Err(EOPNOTSUPP);
    }

    // libmlx5 fills a WQE with as many entries, or as much inline data, as it has room for.
    let wqe_size = hw.caps.limits.send_wqe_size;
    check_sizes(&hw.caps, &init.cap, wqe_size / WQE_UNIT)?;
    if init.cap.max_inline_data > wqe_size {
        return Err(EINVAL);
    }
    let recv = match (has_rq(init), offer.rq_wqe_count) {
        (true, count) => receive_queue(&hw.caps, count, offer.rq_wqe_shift)?,
        (false, 0) => WqLayout::default(),
        (false, _) => return Err(EINVAL),
    };
    let blocks = send_blocks(&hw.caps, offer.sq_wqe_count, &recv)?;
    describe(context, &blocks, &recv);
    context.wq_signature = offer.flags & abi::QP_SIGNATURE != 0;
    context.user_index = user_index(hw, Some((user.context, offer.uidx)))?;
    if offer.flags & abi::QP_SCATTER_CQE != 0 && hw.caps.general.scatter_to_cqe {
        allow_scatter(context, init, offer.flags);
    }

    // libmlx5 works out what the send queue holds, so what it asked for is reported back.
    let QpCap {
        max_send_wr: max_wr,
        max_send_sge: max_sge,
        max_inline_data,
        ..
    } = init.cap;
    setup.max_inline = max_inline_data;
    setup.layout = QpLayout {
        send: WqLayout {
            max_wr,
            max_sge,
            ..blocks
        },
        recv: WqLayout {
            // A signature takes the place of one entry.
            max_sge: recv.max_sge.saturating_sub(context.wq_signature.into()),
            ..recv
        },
    };

    let place = (
        if is_raw { sq_buf_addr } else { offer.buf_addr },
        blocks.end().into(),
    );
    let pinned = (place.1 > 0).then(|| pin_ring(hw, user, place, Access::NONE));
    let (_ring, pages) = pinned.transpose()?.unzip();
    let (_record, record) = pin_record(hw, user, offer.db_addr)?;
    let register = user.context.take_register()?;
    (context.record, context.uar) = (record, register.uar);
    Ok((
        UserMemory {
            _ring,
            _record,
            register,
        },
        pages.unwrap_or_default(),
    ))
}

/// Allocates the memory of a kernel QP, and describes it in `setup` and `context`.
pub(super) fn allocate(
    hw: &Mlx5,
    init: &QpInit<'_, Mlx5Device>,
    (setup, context): (&mut QpSetup, &mut QpContext),
) -> Result<(KernelMemory, PageList)> {
    let (caps, cap) = (&hw.caps, &init.cap);
    check_sizes(caps, cap, max_send_sge(caps))?;

    let mut recv = WqLayout::default();
    if has_rq(init) {
        let size = cap.max_recv_sge.next_power_of_two() * WQE_UNIT;
        let count = cap
            .max_recv_wr
            .next_power_of_two()
            .max(SEND_BLOCK_SIZE as u32 / size);
        recv = receive_queue(caps, count, size.trailing_zeros())?;
    }

    let wqe_size = send::wqe_size(setup, cap.max_send_sge);
    if wqe_size > caps.limits.send_wqe_size {
        return Err(EINVAL);
    }
    let wqe_blocks = wqe_size >> LOG_BLOCK_SIZE;
    let count = (cap.max_send_wr.max(1) * wqe_blocks).next_power_of_two();
    let blocks = send_blocks(caps, count, &recv).map_err(|_| ENOMEM)?;
    let max_wr = count / wqe_blocks;
    // This counts requests, and lies nowhere.
    let send = WqLayout {
        count: max_wr.next_power_of_two(),
        max_wr,
        max_sge: cap.max_send_sge,
        ..Default::default()
    };
    setup.layout = QpLayout { send, recv };

    let buffer = Arc::new(hw.buffer(blocks.end() as usize)?, GFP_KERNEL)?;
    let (pages, record) = (PageList::of_buffer(&buffer)?, hw.record()?);
    describe(context, &blocks, &recv);
    (context.record, context.uar) = (record.dma_address()?, hw.uar.number());
    (context.fast_register, context.reserved_lkey) = (true, true);
    Ok((
        KernelMemory {
            buffer,
            record,
            blocks,
            wqe_size,
        },
        pages,
    ))
}
