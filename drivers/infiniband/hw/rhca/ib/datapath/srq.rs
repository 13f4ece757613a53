// SPDX-License-Identifier: GPL-2.0

//! The layout of an SRQ, and posting to one of the kernel's.

use super::segments::data_segments;
use crate::{
    ib::flush::Flusher,
    prelude::*,
    queue::{in_batches, Doorbells, FreeList, RecvQueue, WqLayout, WQE_UNIT},
};
use core::cell::Cell;
use rdma::wr::RecvList;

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
    /// The free WQEs, and the running count of those that have been posted.
    #[pin]
    free: SpinLockIrq<(FreeList, u32)>,
    queue: Q,
}

impl<Q: RecvQueue> SharedQueue<Q> {
    pub(crate) fn new(queue: Q) -> Result<Arc<Self>> {
        queue.clear()?;
        let free = FreeList::new(&queue.wqes().layout)?;
        let init = pin_init!(Self { free <- new_spinlock_irq!((free, 0)), queue });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(crate) fn post(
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
    pub(crate) fn retire(&self, reference: u32) -> Option<u64> {
        let (index, (free, _)) = (self.queue.index_of(reference)?, &mut *self.free.lock());
        let (id, before) = free.retire(index)?;
        self.queue.link(before, index).ok()?;
        Some(id)
    }
}
