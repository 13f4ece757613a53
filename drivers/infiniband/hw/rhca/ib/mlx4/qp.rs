// SPDX-License-Identifier: GPL-2.0

//! The layout of a ConnectX's QPs, for the kernel and as libmlx4 asks for it.

use super::context::pin_queue;
use crate::{
    hw::mlx4::{headroom, Mlx4, QpMemory},
    ib::verbs::{QpRequest, QpVerbs, User, UserQp},
    icm::{IcmFamily, KernelQp},
    prelude::*,
    queue::{QpLayout, WqLayout, CONTROL_SIZE, WQE_UNIT},
};
use core::mem::offset_of;
use prm::{
    checked::Limits,
    cmd::cap,
    connectx::ReceiveRecord,
    wqe::{AtomicSegment, DatagramSegment, RemoteSegment},
};
use rdma::{mr::Access, qp::CreateFlags, qp_attr::QpType};
use rhca_uapi::mlx4 as abi;

/// Log2 of the smallest send WQE.
const MIN_SEND_SHIFT: u32 = 6;
/// The room for the LSO segment, with the headers in it.
const LSO_ROOM: usize = 128;
/// The room for a MAD's headers, as inline segments. `mlx4_ib` leaves as much.
const MAD_HEADER_ROOM: usize = 96;

fn check_options(hw: &Mlx4, request: &QpRequest<'_>, is_user: bool) -> Result {
    let is_xrc = matches!(request.kind, QpType::XrcInitiator | QpType::XrcTarget);
    let known_flags = CreateFlags::LSO | CreateFlags::BLOCK_MULTICAST_LOOPBACK;
    if !request.flags.within(known_flags) || (is_xrc && !hw.hca().limits.has(cap::XRC)) {
        return Err(EOPNOTSUPP);
    }
    let may_segment = request.kind == QpType::Ud && !is_user && hw.features.log_max_lso != 0;
    match (request.flags.has(CreateFlags::LSO) && !may_segment)
        || (!request.has_rq && request.cap.max_recv_wr > 0)
    {
        true => Err(EINVAL),
        false => Ok(()),
    }
}

/// The most bytes that a kernel send WQE has beside its gather list.
fn send_overhead(request: &QpRequest<'_>) -> u32 {
    let segments = match request.kind {
        // The ICRC takes one more segment, after the list.
        QpType::Smi | QpType::Gsi => MAD_HEADER_ROOM + WQE_UNIT as usize,
        QpType::Ud if request.flags.has(CreateFlags::LSO) => DatagramSegment::SIZE + LSO_ROOM,
        QpType::Ud => DatagramSegment::SIZE,
        // The longest RC WQE is a masked compare and swap.
        QpType::Rc => RemoteSegment::SIZE + 2 * AtomicSegment::SIZE,
        QpType::Uc => RemoteSegment::SIZE,
        QpType::XrcInitiator | QpType::XrcTarget | QpType::RawPacket => 0,
    };
    CONTROL_SIZE + segments as u32
}

/// Adds the receive queue to `send`. The queue with the longer WQEs comes first.
fn with_receive_queue(
    limits: &Limits,
    request: &QpRequest<'_>,
    mut send: WqLayout,
    inline_receive: u32,
) -> QpLayout {
    let mut recv = WqLayout::default();
    if request.has_rq {
        recv.count = request.cap.max_recv_wr.next_power_of_two();
        recv.max_wr = recv.count;
        recv.max_sge = request.cap.max_recv_sge.next_power_of_two();
        let size = (recv.max_sge * WQE_UNIT).max(inline_receive);
        recv.shift = size.checked_ilog2().unwrap_or(0);
    }
    if recv.shift > send.shift {
        send.offset = recv.size();
    } else {
        recv.offset = send.size();
    }
    send.max_sge = send.max_sge.min(limits.max_sge);
    QpLayout { send, recv }
}

impl QpVerbs for Mlx4 {
    fn new_kernel_qp(
        &self,
        request: &QpRequest<'_>,
        qpn: u32,
    ) -> Result<(QpLayout, KernelQp<Self>)> {
        let (limits, overhead) = (&self.hca().limits, send_overhead(request));
        check_options(self, request, false)?;
        let size = overhead + request.cap.max_send_sge.max(1) * WQE_UNIT;
        if size > limits.max_wqe_size {
            return Err(EINVAL);
        }
        let shift = size.next_power_of_two().ilog2().max(MIN_SEND_SHIFT);
        let count = (request.cap.max_send_wr + headroom(shift)).next_power_of_two();
        let send = WqLayout {
            count,
            shift,
            offset: 0,
            max_wr: count - headroom(shift),
            max_sge: (limits.max_wqe_size.min(1 << shift) - overhead) / WQE_UNIT,
        };
        let layout = with_receive_queue(limits, request, send, 0);
        Ok((layout, self.kernel_qp(qpn, &layout)?))
    }

    fn new_user_qp(&self, request: &QpRequest<'_>, user: &User<'_, Self>) -> Result<UserQp<Self>> {
        let (cap, limits) = (&request.cap, &self.hca().limits);
        check_options(self, request, true)?;
        let least = offset_of!(abi::CreateQp, reserved);
        let offer: abi::CreateQp = user.data.read_at_least(least)?;
        let log_count = u32::from(offer.log_sq_bb_count);
        let shift = u32::from(offer.log_sq_stride);
        let max_shift = limits.max_wqe_size.next_power_of_two().trailing_zeros();
        let receives_fit = match request.has_rq {
            true => {
                cap.max_recv_wr > 0
                    && cap.max_recv_sge > 0
                    && offer.inl_recv_sz <= self.features.max_inline_receive
            }
            false => offer.inl_recv_sz == 0,
        };
        if !receives_fit
            || log_count > limits.max_wqes.trailing_zeros()
            || !(MIN_SEND_SHIFT..=max_shift).contains(&shift)
        {
            return Err(EINVAL);
        }

        // libmlx4 works out what the send queue holds, so what it asked for is reported back.
        let send = WqLayout {
            count: 1 << log_count,
            shift,
            offset: 0,
            max_wr: cap.max_send_wr,
            max_sge: cap.max_send_sge,
        };
        let layout = with_receive_queue(limits, request, send, offer.inl_recv_sz);
        let record = Some((offer.db_addr, ReceiveRecord::SIZE)).filter(|_| request.has_rq);
        let inline_receive = offer.inl_recv_sz != 0;
        let ring = (offer.buf_addr, layout.size().into());
        let access = Access::LOCAL_WRITE.when(inline_receive);
        let (memory, queue) = pin_queue(self, user, ring, access, record)?;
        Ok(UserQp {
            layout,
            max_inline: cap.max_inline_data,
            memory: QpMemory {
                queue: memory,
                no_prefetch: offer.sq_no_prefetch != 0,
                inline_receive,
            },
            queue,
        })
    }
}
