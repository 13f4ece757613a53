// SPDX-License-Identifier: GPL-2.0

//! The layout of an InfiniHost's QPs, which must be the one that libmthca works out for itself.

use super::{user_queue, VerbsMode};
use crate::{
    hw::mthca::{Mthca, QpRecords, LINK_SHIFT},
    ib::verbs::{QpRequest, QpVerbs, User, UserQp},
    icm::{IcmFamily, KernelQp},
    prelude::*,
    queue::{QpLayout, WqLayout, CONTROL_SIZE, WQE_UNIT},
};
use prm::{
    checked::Limits,
    wqe::{AtomicSegment, DataSegment, DatagramSegment, InlineSegment, RemoteSegment},
};
use rdma::{qp::CreateFlags, qp_attr::QpType, ud_header::PackedHeaders};
use rhca_uapi::mthca as abi;

const INLINE_HEADER_SIZE: u32 = InlineSegment::SIZE as u32;

/// A queue of `count` WQEs that each have `overhead` bytes and a list of at least `list` bytes. Also
/// returns the room that each then has for its list.
fn work_queue(limits: &Limits, count: u32, overhead: u32, list: u32) -> Result<(WqLayout, u32)> {
    if overhead + list > limits.max_wqe_size {
        return Err(EINVAL);
    }
    let stride = (overhead + list).max(1 << LINK_SHIFT).next_power_of_two();
    let room = stride.min(limits.max_wqe_size) - overhead;
    let layout = WqLayout {
        count,
        shift: stride.trailing_zeros(),
        offset: 0,
        max_wr: count.min(limits.max_qp_wr),
        max_sge: limits.max_sge.min(room / WQE_UNIT),
    };
    Ok((layout, room))
}

/// Lays the queues out, with the receive queue first. Also returns a send's inline limit.
fn layout(
    limits: &Limits,
    request: &QpRequest<'_>,
    rounds_counts: bool,
) -> Result<(QpLayout, u32)> {
    // A send's bytes beside its first segment and its gather list, and that list's minimum size.
    let (overhead, least_list) = match request.kind {
        // One entry for the headers, and one for the ICRC.
        QpType::Smi | QpType::Gsi => (2 * DataSegment::SIZE, 0),
        QpType::Ud => (DatagramSegment::SIZE, 0),
        // An atomic operation has its operands where the list starts.
        QpType::Uc | QpType::Rc => (RemoteSegment::SIZE, AtomicSegment::SIZE + DataSegment::SIZE),
        _ => return Err(EOPNOTSUPP),
    };
    if request.flags != CreateFlags::NONE {
        return Err(EOPNOTSUPP);
    }
    let count = |requests: u32| match rounds_counts && requests > 0 {
        true => requests.next_power_of_two(),
        false => requests,
    };
    let cap = &request.cap;
    let list = (cap.max_send_sge * WQE_UNIT)
        .max((INLINE_HEADER_SIZE + cap.max_inline_data).next_multiple_of(WQE_UNIT))
        .max(least_list as u32);
    let (sends, receives) = (count(cap.max_send_wr), count(cap.max_recv_wr));
    let (recv, _) = work_queue(limits, receives, CONTROL_SIZE, cap.max_recv_sge * WQE_UNIT)?;
    let (mut send, room) = work_queue(limits, sends, CONTROL_SIZE + overhead as u32, list)?;
    send.offset = recv.size().next_multiple_of(1 << send.shift);
    Ok((QpLayout { send, recv }, room - INLINE_HEADER_SIZE))
}

impl<M: VerbsMode> QpVerbs for Mthca<M> {
    fn new_kernel_qp(
        &self,
        request: &QpRequest<'_>,
        qpn: u32,
    ) -> Result<(QpLayout, KernelQp<Self>)> {
        let (layout, _) = layout(&self.hca().limits, request, true)?;
        if request.cap.max_inline_data > 0 {
            return Err(EINVAL);
        }
        let annex_size = match request.kind {
            QpType::Smi | QpType::Gsi => PackedHeaders::MAX_SIZE.next_power_of_two() as u32,
            QpType::Ud => M::AV_ANNEX_SIZE,
            _ => 0,
        };
        let qp = self.kernel_qp(qpn, request.pd, &layout, annex_size)?;
        Ok((layout, qp))
    }

    fn new_user_qp(&self, request: &QpRequest<'_>, user: &User<'_, Self>) -> Result<UserQp<Self>> {
        let (layout, max_inline) = layout(&self.hca().limits, request, M::ROUNDS_USER_QUEUES)?;
        let offer: abi::CreateQp = user.data.read()?;
        let (memory, queue) = user_queue(user, offer.lkey, request.pd.value, || {
            Ok(QpRecords {
                recv: M::user_record(self.hca(), user, offer.rq_db_page, offer.rq_db_index)?,
                send: M::user_record(self.hca(), user, offer.sq_db_page, offer.sq_db_index)?,
            })
        })?;
        Ok(UserQp {
            layout,
            max_inline,
            memory,
            queue,
        })
    }
}
