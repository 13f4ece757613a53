// SPDX-License-Identifier: GPL-2.0

//! A kernel receive queue that needs no doorbell, as a doorbell record counts its WQEs.

use super::{doorbell::Record, Batch, Doorbells, RecvQueue, RecvSlot, RecvWqes, WqLayout};
use crate::prelude::*;
use prm::wqe::{ReceiveRecord, SrqNextSegment};

/// A QP's receive queue, which the card takes in order, or an SRQ, whose WQEs are linked.
pub(crate) struct CountedRq<const IS_SRQ: bool> {
    wqes: RecvWqes,
    record: Record<()>,
}

impl<const IS_SRQ: bool> CountedRq<IS_SRQ> {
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

impl<const IS_SRQ: bool> RecvQueue for CountedRq<IS_SRQ> {
    const HEADER_SIZE: usize = if IS_SRQ { SrqNextSegment::SIZE } else { 0 };

    #[inline(always)]
    fn wqes(&self) -> &RecvWqes {
        &self.wqes
    }

    fn clear(&self) -> Result {
        let layout = &self.wqes.layout;
        if IS_SRQ {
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
    fn publish(&self, _previous: u32, _: RecvSlot<'_>, _size: u8) -> Result {
        Ok(())
    }

    #[inline(always)]
    fn ring_doorbell(&self, _: &Doorbells, _: &Batch<u8>, total: u32) -> Result {
        self.set_counter(total)
    }

    #[inline(always)]
    fn counter_of(&self, index: u32) -> Option<u32> {
        IS_SRQ.then_some(index)
    }
}
