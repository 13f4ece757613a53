// SPDX-License-Identifier: GPL-2.0

//! The verbs on mlx5's shared receive queues (SRQs) and XRC domains.

use super::{
    context::{pin_record, pin_ring, user_index, User},
    device::max_srq_sge,
    Mlx5Device,
};
use crate::{
    hw::mlx5::{self, Kind, Object, PageList, SrqRequest},
    ib::{
        datapath::{srq_layout, SharedQueue},
        pinned::Pinned,
        record_pages::UserRecord,
        reply_number,
    },
    prelude::*,
    queue::CountedSrq,
};
use core::mem::offset_of;
use rdma::{
    context::Udata,
    mr::Access,
    srq::{SharedQueues, SrqAttr, SrqInit},
    wr::RecvList,
};
use rhca_uapi::mlx5 as abi;

const MIN_WQE_SIZE: u32 = 32;

enum Backing {
    User { _ring: Pinned, _record: UserRecord },
    Kernel(Arc<SharedQueue<CountedSrq>>),
}

pub(crate) struct Srq {
    // In teardown order.
    pub(super) srq: mlx5::Srq,
    backing: Backing,
    attr: SrqAttr,
}

impl Srq {
    /// `None` for a process's SRQ.
    #[inline(always)]
    pub(super) fn queue(&self) -> Option<&Arc<SharedQueue<CountedSrq>>> {
        match &self.backing {
            Backing::Kernel(queue) => Some(queue),
            Backing::User { .. } => None,
        }
    }
}

impl Mlx5Device {
    /// Takes the memory that a process offers, and completes the `request`.
    fn user_srq(&self, request: &mut SrqRequest, user: &User<'_>) -> Result<(Backing, PageList)> {
        let offer: abi::CreateSrq = user
            .data
            .read_at_least(offset_of!(abi::CreateSrq, reserved0))?;
        if offer.flags & !abi::SRQ_SIGNATURE != 0 || offer.reserved0 != 0 || offer.reserved1 != 0 {
            return Err(EINVAL);
        }
        if request.xrc.is_some() {
            request.user_index = user_index(&self.hw, Some((user.context, offer.uidx)))?;
        }
        let place = (offer.buf_addr, request.layout.size().into());
        let (_ring, pages) = pin_ring(&self.hw, user, place, Access::NONE)?;
        let (_record, record) = pin_record(&self.hw, user, offer.db_addr)?;
        (request.record, request.wq_signature) = (record, offer.flags != 0);
        Ok((Backing::User { _ring, _record }, pages))
    }

    fn kernel_srq(&self, request: &mut SrqRequest) -> Result<(Backing, PageList)> {
        let memory = Arc::new(self.hw.buffer(request.layout.size() as usize)?, GFP_KERNEL)?;
        let (pages, record) = (PageList::of_buffer(&memory)?, self.hw.record()?);
        (request.record, request.user_index) = (record.dma_address()?, user_index(&self.hw, None)?);
        let queue = SharedQueue::new(CountedSrq::new(&memory, request.layout, record)?)?;
        Ok((Backing::Kernel(queue), pages))
    }
}

impl SharedQueues for Mlx5Device {
    type Srq = Srq;
    type Xrcd = Object;

    fn alloc_xrcd(&self, data: Option<Udata<'_>>) -> Result<Object> {
        data.map_or(Ok(()), Udata::read_nothing)?;
        self.hw.alloc(Kind::Xrcd)
    }

    fn create_srq(
        &self,
        init: SrqInit<'_, Self>,
        user: Option<User<'_>>,
    ) -> Result<(Srq, u32, SrqAttr)> {
        let caps = &self.hw.caps;
        if init.max_wr >= caps.limits.srq_size || init.max_sge > max_srq_sge(caps) {
            return Err(EINVAL);
        }
        let mut request = SrqRequest {
            pd: init.pd.number,
            layout: srq_layout(init.max_wr, init.max_sge, MIN_WQE_SIZE, true),
            xrc: init.xrc.map(|(xrcd, cq)| (xrcd.number, cq.cqn())),
            user_index: 0,
            wq_signature: false,
            record: 0,
        };
        let (backing, pages) = match &user {
            Some(user) => self.user_srq(&mut request, user)?,
            None => self.kernel_srq(&mut request)?,
        };
        let attr = SrqAttr {
            max_wr: request.layout.max_wr,
            max_sge: request.layout.max_sge,
            srq_limit: 0,
        };
        let srq = mlx5::Srq::new(&self.hw, &self.owners, &request, &pages, init.handle)?;
        let srqn = srq.srqn();
        user.map_or(Ok(()), |user| reply_number(user.data, srqn))?;
        Ok((Srq { srq, backing, attr }, srqn, attr))
    }

    fn modify_srq(&self, srq: &Srq, limit: Option<u32>, data: Option<Udata<'_>>) -> Result {
        data.map_or(Ok(()), Udata::read_nothing)?;
        match limit {
            Some(limit) if limit > srq.attr.max_wr => Err(EINVAL),
            Some(limit) => srq.srq.arm(limit.try_into()?),
            None => Ok(()),
        }
    }

    fn query_srq(&self, srq: &Srq) -> Result<SrqAttr> {
        Ok(SrqAttr {
            srq_limit: srq.srq.limit()?.into(),
            ..srq.attr
        })
    }

    #[inline(always)]
    fn post_srq_recv(&self, srq: &Srq, requests: &mut RecvList<'_>) -> Result {
        let queue = srq.queue().ok_or(EINVAL)?;
        queue.post(self, requests)
    }
}
