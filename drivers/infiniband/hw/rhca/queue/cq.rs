// SPDX-License-Identifier: GPL-2.0

//! The consumer's end of a CQ: reading CQEs in order, and removing those of one QP.

use super::{ring::Place, Ring, RingFormat};
use kext::dma::Cursor;

/// A request for a CQ's next event.
#[derive(Clone, Copy)]
pub(crate) struct ArmRequest {
    /// CQEs from this consumer index on count.
    pub(crate) consumer: u32,
    /// One more than the events that the CQ has had, modulo 4.
    pub(crate) sequence: u8,
    pub(crate) solicited_only: bool,
}

impl ArmRequest {
    #[inline(always)]
    pub(crate) fn new(consumer: u32, past_events: u32, solicited_only: bool) -> Self {
        Self {
            consumer,
            sequence: (past_events.wrapping_add(1) % 4) as u8,
            solicited_only,
        }
    }
}

pub(crate) struct CqReader<O: RingFormat> {
    /// It stands at the consumer index.
    cursor: Cursor<O::Entry>,
    /// The number of CQEs in the ring.
    pub(crate) size: u32,
}

impl<O: RingFormat> CqReader<O> {
    pub(crate) fn new(ring: Ring<O>) -> Self {
        Self {
            cursor: Cursor::new(ring.slots),
            size: ring.size,
        }
    }

    #[inline(always)]
    pub(crate) fn consumer_index(&self) -> u32 {
        self.cursor.counter()
    }

    #[inline(always)]
    fn oldest(&self) -> Place<'_, O> {
        Place::new(self.cursor.slot(), self.cursor.counter(), self.size)
    }

    /// The place that is so many after the oldest.
    fn later(&self, nth: u32) -> Place<'_, O> {
        let index = self.consumer_index().wrapping_add(nth);
        Place::new(self.cursor.slots().at(index), index, self.size)
    }

    /// The oldest CQE, if there is one.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<Place<'_, O>> {
        self.oldest().if_filled()
    }

    /// Frees the CQE that [`Self::peek`] gave. The card must be told.
    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        self.oldest().release();
        self.cursor.advance();
    }

    /// Frees the waiting CQEs that `goes` picks, and keeps the others in order.
    pub(crate) fn purge(&mut self, mut goes: impl FnMut(&O::Entry) -> bool) {
        let waiting = (0..self.size).map_while(|nth| self.later(nth).if_filled());
        // From the newest to the oldest, each CQE that stays moves up over those that have gone.
        let mut freed = 0;
        for nth in (0..waiting.count() as u32).rev() {
            let cqe = self.later(nth).read();
            if goes(&cqe) {
                freed += 1;
            } else if freed > 0 {
                self.later(nth + freed).replace(cqe);
            }
        }
        (0..freed).for_each(|_| self.advance());
    }
}

#[cfg(kunit)]
#[kernel::macros::kunit_tests(rhca_cq)]
mod tests {
    use super::*;
    use crate::{
        prelude::*,
        queue::ring::{Entry, OwnerFlag, PassParity},
    };
    use kext::dma::Buffer;

    fn reader<O: RingFormat<Entry = Entry>>(stride: usize) -> Result<CqReader<O>> {
        Ring::new(8, stride, Buffer::for_test).map(CqReader::new)
    }

    /// Writes CQEs as a card does, each with one of `marks` in its first byte.
    fn produce<O: RingFormat<Entry = Entry>>(cq: &CqReader<O>, marks: &[u8]) {
        for (&mark, nth) in marks.iter().zip(0..) {
            let mut cqe = Entry::default();
            cqe[0] = mark;
            cq.later(nth).replace(cqe);
        }
    }

    /// The marks of the next CQEs, up to `room` of them.
    fn consume<O: RingFormat<Entry = Entry>>(
        cq: &mut CqReader<O>,
        room: usize,
    ) -> Result<KVec<u8>> {
        let mut marks = KVec::new();
        while let Some(cqe) = cq.peek().filter(|_| marks.len() < room) {
            marks.push(cqe.read()[0], GFP_KERNEL)?;
            cq.advance();
        }
        Ok(marks)
    }

    fn three_passes<O: RingFormat<Entry = Entry>>(mut cq: CqReader<O>) -> Result {
        for _ in 0..5 {
            assert!(cq.peek().is_none());
            produce(&cq, &[1, 2, 3, 4, 5]);
            assert_eq!(consume(&mut cq, 2)?, [1, 2]);
            assert_eq!(consume(&mut cq, 9)?, [3, 4, 5]);
        }
        Ok(())
    }

    #[test]
    fn each_cqe_is_read_once_in_every_pass() -> Result {
        three_passes(reader::<OwnerFlag>(32)?)?;
        three_passes(reader::<PassParity>(32)?)?;
        three_passes(reader::<PassParity>(64)?)
    }

    fn purge_every_pattern<O: RingFormat<Entry = Entry>>(mut cq: CqReader<O>) -> Result {
        for pattern in 0..1u32 << 7 {
            let goes = |mark: u8| pattern & (1 << mark) != 0;
            produce(&cq, &[0, 1, 2, 3, 4, 5, 6]);
            let before = cq.consumer_index();
            cq.purge(|cqe| goes(cqe[0]));
            assert_eq!(cq.consumer_index() - before, pattern.count_ones());
            let left = consume(&mut cq, 9)?;
            assert!(left.into_iter().eq((0..7).filter(|&mark| !goes(mark))));
        }
        Ok(())
    }

    #[test]
    fn a_purge_keeps_the_other_cqes_in_order() -> Result {
        purge_every_pattern(reader::<OwnerFlag>(32)?)?;
        purge_every_pattern(reader::<PassParity>(64)?)
    }
}
