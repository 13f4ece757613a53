// SPDX-License-Identifier: GPL-2.0

//! A kernel receive queue that needs no doorbell, as a doorbell record counts its WQEs.

use super::{doorbell::Record, Batch, Doorbells, RecvQueue, RecvWqes, WqLayout};
use crate::prelude::*;
use kext::dma::Slot;
use prm::wqe::{DataSegment, ReceiveRecord, SrqNextSegment};

/// A QP's receive queue, which the card takes in order.
pub(crate) type CountedRq = Counted<0>;
/// An SRQ, whose WQEs are linked.
pub(crate) type CountedSrq = Counted<{ SrqNextSegment::SIZE }>;

/// A WQE with a link of so many bytes, and one scatter entry.
type Smallest<const LINK_SIZE: usize> = ([u8; LINK_SIZE], [u8; DataSegment::SIZE]);

pub(crate) struct Counted<const LINK_SIZE: usize> {
    wqes: RecvWqes<Smallest<LINK_SIZE>>,
    record: Record<()>,
}

impl<const LINK_SIZE: usize> Counted<LINK_SIZE> {
    const IS_SRQ: bool = LINK_SIZE > 0;

    pub(crate) fn new(memory: &Arc<Buffer>, layout: WqLayout, record: Record<()>) -> Result<Self> {
        let wqes = RecvWqes::new(memory, layout)?;
        Ok(Self { wqes, record })
    }

    #[inline(always)]
    fn set_counter(&self, total: u32) -> Result {
        let counter = total as u16;
        self.record
            .write_word(0, &ReceiveRecord { counter }.encode())
    }
}

impl<const LINK_SIZE: usize> RecvQueue for Counted<LINK_SIZE> {
    const HEADER_SIZE: usize = LINK_SIZE;

    type Smallest = Smallest<LINK_SIZE>;

    #[inline(always)]
    fn wqes(&self) -> &RecvWqes<Self::Smallest> {
        &self.wqes
    }

    fn clear(&self) -> Result {
        let layout = &self.wqes.layout;
        if Self::IS_SRQ {
            (0..layout.count).try_for_each(|index| self.link(index, layout.index(index + 1)))?;
            self.end_all_lists()?;
        }
        self.set_counter(0)
    }

    #[inline(always)]
    fn link(&self, index: u32, next: u32) -> Result {
        let link = SrqNextSegment {
            next_index: next.try_into()?,
        };
        self.wqes.slots.at(index).write(0, &link.encode())
    }

    #[inline(always)]
    fn publish(&self, _previous: u32, _: Slot<'_, Self::Smallest>, _size: u8) -> Result {
        Ok(())
    }

    #[inline(always)]
    fn ring_doorbell(&self, _: &Doorbells, _: &Batch<u8>, total: u32) -> Result {
        self.set_counter(total)
    }

    #[inline(always)]
    fn counter_of(&self, index: u32) -> Option<u32> {
        Self::IS_SRQ.then_some(index)
    }
}
