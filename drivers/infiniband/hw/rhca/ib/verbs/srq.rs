// SPDX-License-Identifier: GPL-2.0

//! The verbs on shared receive queues (SRQs) and XRC domains, and posting to a kernel SRQ.

use super::{
    cq::Cq, reply_number, send::data_segments, DeviceVerbs, IbDevice, User, UserQueue, Verbs,
};
use crate::{
    ib::flush::Flusher,
    icm::{commands::ArmSrq, srq, Number, SrqOps, SrqRequest},
    prelude::*,
    queue::{in_batches, Doorbells, FreeList, RecvQueue, WqLayout, WQE_UNIT},
};
use core::cell::Cell;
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

/// The WQEs of a kernel SRQ.
#[pin_data]
pub(super) struct SharedQueue<Q> {
    /// The free WQEs, and the running count of those that have been posted.
    #[pin]
    free: SpinLockIrq<(FreeList, u32)>,
    queue: Q,
}

impl<Q: RecvQueue> SharedQueue<Q> {
    fn new(queue: Q) -> Result<Arc<Self>> {
        queue.clear()?;
        let free = FreeList::new(&queue.wqes().layout)?;
        let init = pin_init!(Self { free <- new_spinlock_irq!((free, 0)), queue });
        Arc::pin_init(init, GFP_KERNEL)
    }

    fn post(
        &self,
        doorbells: &Doorbells,
        flusher: &Flusher,
        requests: &mut RecvList<'_>,
    ) -> Result {
        let (free, total) = &mut *self.free.lock();
        let (wqes, total) = (self.queue.wqes(), Cell::from_mut(total));
        let post = |_| {
            let Some(request) = requests.next().transpose()? else {
                return Ok(None);
            };
            // An SRQ's context has the size of all its WQEs, so links and doorbells give the size 0.
            let index = free.post(request.id, |previous, index| {
                if request.sges.len() > wqes.layout.max_sge as usize {
                    return Err(EINVAL);
                }
                wqes.scatter(index, data_segments(request.sges))?;
                self.queue.publish(previous, index, 0)
            })?;
            total.set(total.get().wrapping_add(1));
            Ok(Some((index, 0)))
        };
        in_batches(post, |batch| {
            flusher.ring_doorbell(|| self.queue.ring_doorbell(doorbells, batch, total.get()))
        })
    }

    /// Frees the WQE that a CQE names by `reference`, and returns its id if it was posted.
    pub(super) fn retire(&self, reference: u32) -> Option<u64> {
        let (index, (free, _)) = (self.queue.index_of(reference)?, &mut *self.free.lock());
        let (id, before) = free.retire(index)?;
        self.queue.link(before, index).ok()?;
        Some(id)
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

/// The WQEs of an SRQ, of which one always stays free. Each has one segment before its scatter list.
fn layout<F: SrqVerbs>(hw: &F, max_wr: u32, max_sge: u32, is_user: bool) -> Result<WqLayout> {
    let limits = &hw.hca().limits;
    if max_wr > limits.max_srq_wr || max_sge > limits.max_srq_sge {
        return Err(EINVAL);
    }
    let count = match is_user && !F::ROUNDS_USER_QUEUES {
        true => max_wr + 1,
        false => (max_wr + 1).next_power_of_two(),
    };
    let size = ((1 + max_sge) * WQE_UNIT).max(F::MIN_SRQ_WQE_SIZE);
    Ok(WqLayout {
        count,
        shift: size.next_power_of_two().trailing_zeros(),
        offset: 0,
        max_wr: count - 1,
        max_sge,
    })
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

    fn post_srq_recv(&self, srq: &Srq<F>, requests: &mut RecvList<'_>) -> Result {
        let queue = srq.queue().ok_or(EINVAL)?;
        queue.post(&self.hw.hca().doorbells, &self.events.flusher, requests)
    }
}
