// SPDX-License-Identifier: GPL-2.0

//! The consumer's end of a CQ: reading CQEs in order, and removing those of one QP.

use super::{Ring, RingFormat};
use crate::prelude::*;

/// What became of a CQE that was offered to a consumer.
pub(crate) enum Taken {
    /// It has been dealt with.
    Whole,
    /// The same, and the consumer now has no room for another.
    Last,
    /// It has been changed to stand for a further WQE, and is to be offered again.
    InPart,
    /// The consumer has no room for it.
    No,
}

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
    pub(crate) fn new(consumer: u32, past_events: u32, solicited_only: bool) -> Self {
        Self {
            consumer,
            sequence: (past_events.wrapping_add(1) % 4) as u8,
            solicited_only,
        }
    }
}

pub(crate) struct CqReader<O> {
    ring: Ring<O>,
    /// The consumer index.
    consumer: u32,
}

impl<O: RingFormat> CqReader<O> {
    pub(crate) fn new(ring: Ring<O>) -> Self {
        Self { ring, consumer: 0 }
    }

    pub(crate) fn consumer_index(&self) -> u32 {
        self.consumer
    }

    pub(crate) fn has_cqe(&self) -> bool {
        matches!(self.ring.peek(self.consumer), Ok(Some(_)))
    }

    /// Offers the waiting CQEs to `take`. Returns how many were freed, which the card must be told.
    /// That is at most one pass, even if the card keeps writing.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        mut take: impl FnMut(&mut O::Entry) -> Result<Taken>,
    ) -> Result<u32> {
        let mut freed = 0;
        while freed < self.ring.size {
            let Some(mut cqe) = self.ring.peek(self.consumer)? else {
                break;
            };
            match take(&mut cqe)? {
                Taken::No => break,
                Taken::InPart => self.ring.replace(self.consumer, cqe)?,
                taken @ (Taken::Whole | Taken::Last) => {
                    self.ring.release(self.consumer)?;
                    self.consumer = self.consumer.wrapping_add(1);
                    freed += 1;
                    if matches!(taken, Taken::Last) {
                        break;
                    }
                }
            }
        }
        Ok(freed)
    }

    /// Removes the waiting CQEs that `goes` picks, and keeps the others in order. Returns how many
    /// were freed.
    pub(crate) fn purge(&mut self, mut goes: impl FnMut(&O::Entry) -> bool) -> Result<u32> {
        let (start, mut waiting) = (self.consumer, 0);
        while waiting < self.ring.size && self.ring.peek(start.wrapping_add(waiting))?.is_some() {
            waiting += 1;
        }

        // From the newest to the oldest, each CQE that stays moves up over those that have gone.
        let mut freed = 0;
        for index in (0..waiting).rev().map(|nth| start.wrapping_add(nth)) {
            let cqe = self.ring.peek(index)?.ok_or(EIO)?;
            if goes(&cqe) {
                freed += 1;
            } else if freed > 0 {
                self.ring.replace(index.wrapping_add(freed), cqe)?;
            }
        }
        (0..freed).try_for_each(|nth| self.ring.release(start.wrapping_add(nth)))?;
        self.consumer = start.wrapping_add(freed);
        Ok(freed)
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_cq)]
mod tests {
    use super::*;
    use crate::queue::ring::{Entry, OwnerFlag, PassParity};
    use kext::dma::Buffer;

    fn reader<O: RingFormat<Entry = Entry>>(stride: usize) -> Result<CqReader<O>> {
        Ring::new(8, stride, Buffer::for_test).map(CqReader::new)
    }

    /// Writes CQEs as a card does, each with one of `marks` in its first byte.
    fn produce<O: RingFormat<Entry = Entry>>(cq: &CqReader<O>, marks: &[u8]) -> Result {
        for (&mark, nth) in marks.iter().zip(0..) {
            let mut cqe = Entry::default();
            cqe[0] = mark;
            cq.ring.replace(cq.consumer + nth, cqe)?;
        }
        Ok(())
    }

    /// The marks of the next CQEs, up to `room` of them.
    fn consume<O: RingFormat<Entry = Entry>>(
        cq: &mut CqReader<O>,
        room: usize,
    ) -> Result<KVec<u8>> {
        let mut marks = KVec::new();
        let freed = cq.read(|cqe| match marks.len() < room {
            true => Ok(marks.push(cqe[0], GFP_KERNEL).map(|()| Taken::Whole)?),
            false => Ok(Taken::No),
        })?;
        assert_eq!(freed as usize, marks.len());
        Ok(marks)
    }

    fn three_passes<O: RingFormat<Entry = Entry>>(mut cq: CqReader<O>) -> Result {
        for _ in 0..5 {
            assert!(!cq.has_cqe());
            produce(&cq, &[1, 2, 3, 4, 5])?;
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
            produce(&cq, &[0, 1, 2, 3, 4, 5, 6])?;
            assert_eq!(cq.purge(|cqe| goes(cqe[0]))?, pattern.count_ones());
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

    #[test]
    fn a_cqe_that_is_taken_in_part_comes_again_as_it_was_left() -> Result {
        let mut cq = reader::<OwnerFlag>(32)?;
        produce(&cq, &[7])?;
        let freed = cq.read(|cqe| {
            cqe[0] += 1;
            Ok(if cqe[0] < 10 {
                Taken::InPart
            } else {
                Taken::No
            })
        })?;
        assert_eq!(freed, 0);
        assert_eq!(consume(&mut cq, 9)?, [9]);
        Ok(())
    }
}
