// SPDX-License-Identifier: GPL-2.0

//! What every work queue has: the layout of its WQEs, the ids of those that are outstanding, and the
//! batches in which they are posted.

use crate::prelude::*;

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
    pub(crate) fn index(&self, counter: u32) -> u32 {
        counter & self.count.saturating_sub(1)
    }

    /// That WQE's offset in the queue's memory.
    pub(crate) fn at(&self, counter: u32) -> u32 {
        self.offset + (self.index(counter) << self.shift)
    }

    /// The index of the WQE at `offset`. Any offset gives an index in the queue.
    pub(crate) fn index_at(&self, offset: u32) -> u32 {
        self.index(offset.wrapping_sub(self.offset) >> self.shift)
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
#[derive(Clone, Copy)]
pub(crate) struct Batch<F> {
    /// The counter, or in an SRQ the index, of the first.
    pub(crate) start: u32,
    /// What the card must be told about the first.
    pub(crate) first: F,
    pub(crate) count: u8,
}

/// Calls `post` until it has no more requests, and `ring` for each batch. `post` is told whether its
/// request starts a batch. It returns the WQE's place, and what the card must be told of it.
#[inline]
pub(crate) fn in_batches<F>(
    mut post: impl FnMut(bool) -> Result<Option<(u32, F)>>,
    ring: impl Fn(&Batch<F>) -> Result,
) -> Result {
    loop {
        let Some((start, first)) = post(true)? else {
            return Ok(());
        };
        let mut batch = Batch {
            start,
            first,
            count: 1,
        };
        let mut more = Ok(true);
        while batch.count < MAX_BATCH && more == Ok(true) {
            more = post(false).map(|posted| posted.is_some());
            batch.count += u8::from(more == Ok(true));
        }
        // What came before a bad request is still posted.
        ring(&batch)?;
        if !more? {
            return Ok(());
        }
    }
}

/// The ids of the requests between two running counters. One thread at a time adds, and one retires.
pub(crate) struct Outstanding {
    head: Atomic<u32>,
    tail: Atomic<u32>,
    ids: KVVec<Atomic<u64>>,
    layout: WqLayout,
}

impl Outstanding {
    pub(crate) fn new(layout: WqLayout) -> Result<Self> {
        let mut ids = KVVec::with_capacity(layout.count as usize, GFP_KERNEL)?;
        (0..layout.count).try_for_each(|_| ids.push(Atomic::new(0), GFP_KERNEL))?;
        Ok(Self {
            head: Atomic::new(0),
            tail: Atomic::new(0),
            ids,
            layout,
        })
    }

    #[inline]
    fn id(&self, counter: u32) -> Option<&Atomic<u64>> {
        self.ids.get(self.layout.index(counter) as usize)
    }

    /// The counter of the next request, if there is room for one with `sges` entries.
    #[inline]
    pub(crate) fn next(&self, sges: usize) -> Result<u32> {
        let head = self.head.load(Relaxed);
        if head.wrapping_sub(self.tail.load(Acquire)) >= self.layout.max_wr {
            return Err(ENOMEM);
        }
        let fits = sges <= self.layout.max_sge as usize;
        fits.then_some(head).ok_or(EINVAL)
    }

    /// Adds the request that [`Self::next`] gave `counter` for, before the card can see it.
    #[inline]
    pub(crate) fn add(&self, counter: u32, id: u64) -> Result {
        self.id(counter).ok_or(EINVAL)?.store(id, Relaxed);
        self.head.store(counter.wrapping_add(1), Release);
        Ok(())
    }

    /// Retires all requests up to WQE `index`, or just the oldest. Returns the last one's id
    /// and offset, or `None` if it is not outstanding.
    #[inline]
    pub(crate) fn retire(&self, index: Option<u32>) -> Option<(u64, usize)> {
        let tail = self.tail.load(Relaxed);
        let skipped = index.map_or(0, |index| self.layout.index(index.wrapping_sub(tail)));
        if skipped >= self.head.load(Acquire).wrapping_sub(tail) {
            return None;
        }
        let counter = tail.wrapping_add(skipped);
        let id = self.id(counter)?.load(Relaxed);
        self.tail.store(counter.wrapping_add(1), Release);
        Some((id, self.layout.at(counter) as usize))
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
            queue.add(queue.next(2)?, id)?;
        }
        assert_eq!(queue.next(0).err(), Some(ENOMEM));
        assert_eq!(queue.retire(Some(1)), Some((4, 4096 + 64)));
        assert_eq!(queue.next(3).err(), Some(EINVAL));
        assert_eq!(queue.retire(None), Some((5, 4096 + 128)));
        Ok(())
    }

    #[test]
    fn a_completion_for_no_request_gives_no_id() -> Result {
        let queue = queue(0)?;
        assert_eq!(queue.retire(None), None);
        queue.add(queue.next(0)?, 7)?;
        assert!((1..8).all(|index| queue.retire(Some(index)).is_none()));
        assert_eq!(queue.retire(Some(0)), Some((7, 4096)));
        assert_eq!(queue.retire(Some(0)), None);
        Ok(())
    }

    #[test]
    fn every_request_before_a_bad_one_is_rung_for() {
        for (good, end) in [
            (0, Ok(None)),
            (255, Ok(None)),
            (600, Ok(None)),
            (0, Err(ENOMEM)),
            (255, Err(ENOMEM)),
            (256, Err(EINVAL)),
        ] {
            let (mut posted, rung) = (0, Cell::new(0));
            let post = |first| {
                assert_eq!(first, posted % 255 == 0);
                posted += 1;
                if posted > good {
                    end
                } else {
                    Ok(Some((posted - 1, ())))
                }
            };
            let result = in_batches(post, |batch| {
                assert_eq!(
                    batch.start,
                    rung.replace(batch.start + u32::from(batch.count))
                );
                Ok(())
            });
            assert_eq!((rung.get(), result), (good, end.map(drop)));
        }
    }
}
