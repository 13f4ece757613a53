// SPDX-License-Identifier: GPL-2.0

//! What every work queue has: the layout of its WQEs, the ids of those that are outstanding, and the
//! batches in which they are posted.

use crate::prelude::*;
use kext::{cyclic::Cyclic, dma::Slots, hint::cold_path};

/// The most WQEs that one doorbell announces. Its count has eight bits.
const MAX_BATCH: u8 = u8::MAX;
/// WQEs are built from segments that are multiples of this size, and count their own size in it.
pub(crate) const WQE_UNIT: u32 = 16;

/// Where a work queue's WQEs lie. The queue is smaller than 256 MiB.
#[derive(Clone, Copy, Default)]
pub(crate) struct WqLayout {
    /// The number of WQEs. In a kernel queue it is a power of two, or 0.
    pub(crate) count: u32,
    /// Log2 of the size of a WQE.
    pub(crate) shift: u32,
    /// Where the first lies in the queue's memory.
    pub(crate) offset: u32,
    /// The work requests that may be outstanding.
    pub(crate) max_wr: u32,
    pub(crate) max_sge: u32,
}

impl WqLayout {
    pub(crate) fn size(&self) -> u32 {
        self.count << self.shift
    }

    pub(crate) fn end(&self) -> u32 {
        self.offset + self.size()
    }

    pub(crate) fn log_count(&self) -> u8 {
        self.count.checked_ilog2().unwrap_or(0) as u8
    }

    /// Log2 of the size of a WQE, in [`WQE_UNIT`]s.
    pub(crate) fn log_stride(&self) -> u8 {
        self.shift.saturating_sub(WQE_UNIT.ilog2()) as u8
    }

    /// The index of the WQE that a running `counter` stands at.
    #[inline(always)]
    pub(crate) fn index(&self, counter: u32) -> u32 {
        counter & self.count.saturating_sub(1)
    }

    /// That WQE's offset in the queue's memory.
    pub(crate) fn at(&self, counter: u32) -> u32 {
        self.offset + (self.index(counter) << self.shift)
    }

    /// A counter that stands at the WQE at `offset`. Any offset gives one.
    #[inline(always)]
    pub(crate) fn counter_at(&self, offset: u32) -> u32 {
        offset.wrapping_sub(self.offset).wrapping_shr(self.shift)
    }

    /// The WQEs of a kernel queue in its `memory`. One that has none gets a slot that it must not write.
    pub(crate) fn slots<T>(&self, memory: &Arc<Buffer>) -> Result<Slots<T>> {
        match self.count {
            0 => Slots::new(memory, 0, 1, size_of::<T>().try_into()?),
            count => Slots::new(memory, self.offset, count, 1 << self.shift),
        }
    }
}

/// Where the two queues of a QP lie in its memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct QpLayout {
    pub(crate) send: WqLayout,
    pub(crate) recv: WqLayout,
}

impl QpLayout {
    pub(crate) fn size(&self) -> u32 {
        self.send.end().max(self.recv.end())
    }
}

/// WQEs that a doorbell has yet to announce.
#[derive(Clone, Copy, Default)]
pub(crate) struct Batch<F> {
    /// The counter, or in an SRQ the index, of the first.
    pub(crate) start: u32,
    /// What the card must be told about the first.
    pub(crate) first: F,
    pub(crate) count: u8,
}

impl<F> Batch<F> {
    /// Adds the WQE at `place`, of which the card must be told `summary` if it is the first.
    #[inline(always)]
    pub(crate) fn add(&mut self, place: u32, summary: F) {
        if self.count == 0 {
            (self.start, self.first) = (place, summary);
        }
        self.count = self.count.wrapping_add(1);
    }
}

/// Calls `post`, which adds one WQE to the batch, until it has no more requests. Calls `ring` for each
/// batch.
#[inline(always)]
pub(crate) fn in_batches<F: Default>(
    mut post: impl FnMut(&mut Batch<F>) -> Option<Result>,
    ring: impl Fn(&Batch<F>) -> Result,
) -> Result {
    let mut batch = Batch::default();
    let result = loop {
        match post(&mut batch) {
            Some(Ok(())) if batch.count == MAX_BATCH => {
                ring(&batch)?;
                batch.count = 0;
            }
            Some(Ok(())) => {}
            Some(Err(error)) => {
                cold_path();
                break Err(error);
            }
            None => break Ok(()),
        }
    };
    // What came before a bad request is still posted.
    if batch.count > 0 {
        ring(&batch)?;
    }
    result
}

/// The ids of the requests between two running counters. One thread at a time adds, and one retires.
pub(crate) struct Outstanding {
    head: Atomic<u32>,
    tail: Atomic<u32>,
    ids: Cyclic<Atomic<u64>>,
    max_wr: u32,
    max_sge: u32,
}

impl Outstanding {
    pub(crate) fn new(layout: WqLayout) -> Result<Self> {
        Ok(Self {
            head: Atomic::new(0),
            tail: Atomic::new(0),
            ids: Cyclic::new(layout.count.max(1), |_| Atomic::new(0))?,
            max_wr: layout.max_wr,
            max_sge: layout.max_sge,
        })
    }

    /// The counter of the next request, if there is room for one with `sges` entries.
    #[inline(always)]
    pub(crate) fn next(&self, sges: u32) -> Result<u32> {
        let head = self.head.read_once();
        if head.wrapping_sub(self.tail.load_acquire()) >= self.max_wr {
            return Err(ENOMEM);
        }
        (sges <= self.max_sge).then_some(head).ok_or(EINVAL)
    }

    /// Adds the request that [`Self::next`] gave `counter` for, before the card can see it.
    #[inline(always)]
    pub(crate) fn add(&self, counter: u32, id: u64) {
        self.ids[counter].write_once(id);
        self.head.store_release(counter.wrapping_add(1));
    }

    /// Retires all requests up to the one at whose WQE `counter` stands, or just the oldest. Returns the
    /// last one's id and counter, or `None` if it is not outstanding.
    #[inline(always)]
    pub(crate) fn retire(&self, counter: Option<u32>) -> Option<(u64, u32)> {
        let tail = self.tail.read_once();
        let skipped = counter.map_or(0, |counter| self.ids.wrap(counter.wrapping_sub(tail)));
        if skipped >= self.head.load_acquire().wrapping_sub(tail) {
            return None;
        }
        let counter = tail.wrapping_add(skipped);
        let id = self.ids[counter].read_once();
        self.tail.store_release(counter.wrapping_add(1));
        Some((id, counter))
    }

    /// The running count of the requests that have been added.
    #[inline(always)]
    pub(crate) fn total(&self) -> u32 {
        self.head.read_once()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.head.load(Acquire) == self.tail.load(Relaxed)
    }

    pub(crate) fn clear(&self) {
        self.head.store(0, Relaxed);
        self.tail.store(0, Relaxed);
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_wq)]
mod tests {
    use super::*;
    use core::cell::Cell;

    fn queue(start: u32) -> Result<Outstanding> {
        let queue = Outstanding::new(WqLayout {
            count: 8,
            shift: 6,
            offset: 4096,
            max_wr: 6,
            max_sge: 2,
        })?;
        queue.head.store(start, Relaxed);
        queue.tail.store(start, Relaxed);
        Ok(queue)
    }

    #[test]
    fn a_completion_retires_the_unsignaled_requests_before_it() -> Result {
        let queue = queue(u32::MAX - 2)?;
        for id in 0..6 {
            queue.add(queue.next(2)?, id);
        }
        assert_eq!(queue.next(0).err(), Some(ENOMEM));
        assert_eq!(queue.retire(Some(1)), Some((4, 1)));
        assert_eq!(queue.next(3).err(), Some(EINVAL));
        assert_eq!(queue.retire(None), Some((5, 2)));
        Ok(())
    }

    #[test]
    fn a_completion_for_no_request_gives_no_id() -> Result {
        let queue = queue(0)?;
        assert_eq!(queue.retire(None), None);
        queue.add(queue.next(0)?, 7);
        assert!((1..8).all(|index| queue.retire(Some(index)).is_none()));
        assert_eq!(queue.retire(Some(0)), Some((7, 0)));
        assert_eq!(queue.retire(Some(0)), None);
        Ok(())
    }

    #[test]
    fn every_request_before_a_bad_one_is_rung_for() {
        for (good, end) in [
            (0, None),
            (255, None),
            (600, None),
            (0, Some(ENOMEM)),
            (255, Some(ENOMEM)),
            (256, Some(EINVAL)),
        ] {
            let (mut posted, rung) = (0, Cell::new(0));
            let post = |batch: &mut Batch<()>| {
                assert_eq!(u32::from(batch.count), posted % 255);
                if posted == good {
                    return end.map(Err);
                }
                batch.add(posted, ());
                posted += 1;
                Some(Ok(()))
            };
            let result = in_batches(post, |batch| {
                assert_eq!(
                    batch.start,
                    rung.replace(batch.start + u32::from(batch.count))
                );
                Ok(())
            });
            assert_eq!((rung.get(), result.err()), (good, end));
        }
    }
}
