// SPDX-License-Identifier: GPL-2.0

//! The verbs on shared receive queues (SRQs) and XRC domains, and posting to a kernel SRQ.

use super::{cq::Cq, reply_number, DeviceVerbs, IbDevice, User, UserQueue, Verbs};
use crate::{
    ib::datapath::{srq_layout, SharedQueue},
    icm::{commands::ArmSrq, srq, Number, SrqOps, SrqRequest},
    prelude::*,
    queue::WqLayout,
};

use rdma::{
    context::Udata,
    cq::{CompletionQueues, CqInit},
    event::CqHandle,
    mr::Memory,
    srq::{SharedQueues, SrqAttr, SrqInit},
    wr::RecvList,
};

/// The part of a family that lays SRQs out as its provider does.
pub(crate) trait SrqVerbs: SrqOps + DeviceVerbs {
    /// The size of the smallest WQE.
    const MIN_SRQ_WQE_SIZE: u32;
    /// Whether the number of WQEs in a process's queue is a power of two, as in the kernel's.
    const ROUNDS_USER_QUEUES: bool;

    /// Takes the memory that a process offers for an SRQ of `size` bytes in the domain `pd`.
    fn user_srq(
        &self,
        user: &User<'_, Self>,
        pd: u32,
        size: u64,
    ) -> Result<(Self::SrqMemory, UserQueue<Self>)>;

    fn alloc_xrcd_number(&self) -> Result<Number> {
        Err(EOPNOTSUPP)
    }
}

enum Backing<F: Verbs> {
    User {
        _queue: UserQueue<F>,
    },
    Kernel {
        _mapping: KBox<F::Mapping>,
        queue: Arc<SharedQueue<F::SrqQueue>>,
    },
}

pub(crate) struct Srq<F: Verbs> {
    srq: srq::Srq<Backing<F>>,
    attr: SrqAttr,
}

impl<F: Verbs> Srq<F> {
    pub(super) fn srqn(&self) -> u32 {
        self.srq.srqn()
    }

    /// `None` for a process's SRQ.
    #[inline(always)]
    pub(super) fn queue(&self) -> Option<&Arc<SharedQueue<F::SrqQueue>>> {
        match &self.srq.backing {
            Backing::Kernel { queue, .. } => Some(queue),
            Backing::User { .. } => None,
        }
    }
}

/// An XRC domain. Its targets have no PD or CQ of their own, yet the card wants both.
pub(crate) struct Xrcd<F: Verbs> {
    pub(super) cq: Cq<F>,
    pub(super) pd: Arc<Number>,
    pub(super) number: Number,
}

fn layout<F: SrqVerbs>(hw: &F, max_wr: u32, max_sge: u32, is_user: bool) -> Result<WqLayout> {
    let limits = &hw.hca().limits;
    if max_wr > limits.max_srq_wr || max_sge > limits.max_srq_sge {
        return Err(EINVAL);
    }
    let rounds = !is_user || F::ROUNDS_USER_QUEUES;
    Ok(srq_layout(max_wr, max_sge, F::MIN_SRQ_WQE_SIZE, rounds))
}

impl<F: Verbs> SharedQueues for IbDevice<F> {
    type Srq = Srq<F>;
    type Xrcd = Xrcd<F>;

    fn alloc_xrcd(&self, data: Option<Udata<'_>>) -> Result<Xrcd<F>> {
        data.map_or(Ok(()), Udata::read_nothing)?;
        let init = CqInit {
            entries: 1,
            vector: 0,
            timestamps: false,
            ignores_overrun: false,
            handle: CqHandle::new()?,
        };
        Ok(Xrcd {
            cq: self.create_cq(init, None)?.0,
            pd: self.alloc_pd(None)?,
            number: self.hw.alloc_xrcd_number()?,
        })
    }

    fn create_srq(
        &self,
        init: SrqInit<'_, Self>,
        user: Option<User<'_, F>>,
    ) -> Result<(Srq<F>, u32, SrqAttr)> {
        let hw = &*self.hw;
        let layout = layout(hw, init.max_wr, init.max_sge, user.is_some())?;
        let request = SrqRequest {
            pd: init.pd.value,
            layout,
            xrc: init.xrc.map(|(xrcd, cq)| (xrcd.number.value, cq.cqn())),
        };
        let back = |srqn| match &user {
            Some(user) => {
                let (memory, _queue) = hw.user_srq(user, request.pd, layout.size().into())?;
                Ok((memory, Backing::User { _queue }))
            }
            None => {
                let (memory, mapping, queue) = hw.kernel_srq(srqn, init.pd, layout)?;
                let (_mapping, queue) = (KBox::new(mapping, GFP_KERNEL)?, SharedQueue::new(queue)?);
                Ok((memory, Backing::Kernel { _mapping, queue }))
            }
        };
        let srq = srq::Srq::new(hw, &self.owners, request, init.handle.clone(), back)?;
        let attr = SrqAttr {
            max_wr: layout.max_wr,
            max_sge: layout.max_sge,
            srq_limit: 0,
        };
        let srqn = srq.srqn();
        user.map_or(Ok(()), |user| reply_number(user.data, srqn))?;
        Ok((Srq { srq, attr }, srqn, attr))
    }

    fn modify_srq(&self, srq: &Srq<F>, limit: Option<u32>, data: Option<Udata<'_>>) -> Result {
        data.map_or(Ok(()), Udata::read_nothing)?;
        let Some(limit) = limit else {
            return Ok(());
        };
        if limit > srq.attr.max_wr.min(u16::MAX.into()) {
            return Err(EINVAL);
        }
        let srqn = srq.srqn();
        self.hw.hca().run(&ArmSrq { srqn, limit })
    }

    fn query_srq(&self, srq: &Srq<F>) -> Result<SrqAttr> {
        Ok(SrqAttr {
            srq_limit: self.hw.srq_limit(srq.srqn())?.into(),
            ..srq.attr
        })
    }

    #[inline(always)]
    fn post_srq_recv(&self, srq: &Srq<F>, requests: &mut RecvList<'_>) -> Result {
        let queue = srq.queue().ok_or(EINVAL)?;
        queue.post(self, requests)
    }
}
