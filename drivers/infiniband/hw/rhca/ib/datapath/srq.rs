// SPDX-License-Identifier: GPL-2.0

//! The layout of an SRQ, and posting to one of the kernel's.

use super::{post::post_receives, segments::data_segments, Device};
use crate::{
    prelude::*,
    queue::{Batch, FreeList, RecvQueue, WqLayout, WQE_UNIT},
};

use kext::{lock::IrqLock, new_irq_lock};
use rdma::wr::{RecvList, RecvWr};

/// The WQEs of an SRQ that is within its card's limits. One always stays free, and each has one
/// segment before its scatter list. `rounds` makes their number a power of two.
pub(crate) fn srq_layout(max_wr: u32, max_sge: u32, least_size: u32, rounds: bool) -> WqLayout {
    let count = match rounds {
        true => (max_wr + 1).next_power_of_two(),
        false => max_wr + 1,
    };
    let size = ((1 + max_sge) * WQE_UNIT).max(least_size);
    WqLayout {
        count,
        shift: size.next_power_of_two().trailing_zeros(),
        offset: 0,
        max_wr: count - 1,
        max_sge,
    }
}

/// The WQEs of a kernel SRQ.
#[pin_data]
pub(crate) struct SharedQueue<Q> {
    #[pin]
    free: IrqLock<FreeList>,
    /// The running count of the WQEs that have been announced. It changes under the lock.
    total: Atomic<u32>,
    queue: Q,
}

impl<Q: RecvQueue> SharedQueue<Q> {
    pub(crate) fn new(queue: Q) -> Result<Arc<Self>> {
        queue.clear()?;
        let free = FreeList::new(&queue.wqes().layout)?;
        let init = pin_init!(Self { free <- new_irq_lock!(free), total: Atomic::new(0), queue });
        Arc::pin_init(init, GFP_KERNEL)
    }

    #[inline(always)]
    pub(crate) fn post(&self, device: &impl Device, requests: &mut RecvList<'_>) -> Result {
        self.free.with(
            #[inline(always)]
            |free, section| {
                post_receives(
                    (device, section),
                    requests,
                    #[inline(always)]
                    move |request, batch| self.add(free, request, batch),
                    #[inline(always)]
                    move |doorbells, batch| {
                        let total = self.total.read_once().wrapping_add(batch.count.into());
                        self.total.write_once(total);
                        self.queue.ring_doorbell(doorbells, batch, total)
                    },
                )
            },
        )
    }

    #[inline(always)]
    fn add(&self, free: &mut FreeList, request: &RecvWr<'_>, batch: &mut Batch<u8>) -> Result {
        let wqes = self.queue.wqes();
        let index = free.post(
            request.id,
            #[inline(always)]
            |previous, index| {
                if request.sges.count() > wqes.layout.max_sge {
                    return Err(EINVAL);
                }
                let wqe = wqes.slots.at(index);
                Q::scatter(wqe, data_segments(request.sges))?;
                // An SRQ's context has the size of all its WQEs, so links and doorbells give the size 0.
                self.queue.publish(previous, wqe, 0)
            },
        )?;

        batch.add(index, 0);
        Ok(())
    }

    /// Frees the WQE that a CQE names by `reference`, and returns its id if it was posted.
    #[inline(never)]
    pub(crate) fn retire(&self, reference: u32) -> Option<u64> {
        let index = self
            .queue
            .wqes()
            .layout
            .index(self.queue.counter_of(reference)?);
        self.free.with(|free, _| {
            let (id, before) = free.retire(index)?;
            self.queue.link(before, index).ok().map(|()| id)
        })
    }
}
