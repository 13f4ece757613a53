// SPDX-License-Identifier: GPL-2.0

//! What a family's receive queue does, its scatter lists, and the free list of an SRQ.

use super::{Batch, Doorbells, WqLayout, WQE_UNIT};
use crate::prelude::*;
use prm::wqe::{DataSegment, INVALID_LKEY};

/// A kernel receive queue: a QP's own, or an SRQ. One thread at a time posts.
pub(crate) trait RecvQueue: Send + Sync {
    fn wqes(&self) -> &RecvWqes;

    /// Empties the queue, which the card does not have now.
    fn clear(&self) -> Result;

    /// Makes WQE `next` the one after WQE `index`, before either is posted.
    fn link(&self, index: u32, next: u32) -> Result;

    /// Hands over WQE `index`, which has `size` [`WQE_UNIT`]s and follows WQE `previous`.
    fn publish(&self, previous: u32, index: u32, size: u8) -> Result;

    /// Announces a batch, whose first WQE has that size. `total` counts all that were ever posted.
    fn ring_doorbell(&self, doorbells: &Doorbells, batch: &Batch<u8>, total: u32) -> Result;

    /// The index of the WQE that a CQE names by `reference`, or `None` if it is the oldest.
    fn index_of(&self, reference: u32) -> Option<u32>;
}

/// The WQEs of a receive queue.
pub(crate) struct RecvWqes {
    pub(crate) memory: Arc<Buffer>,
    pub(crate) layout: WqLayout,
    /// The bytes before the scatter list of each.
    pub(crate) header_size: usize,
}

impl RecvWqes {
    /// Ends the scatter list at every entry of every WQE, for a card that reads whole WQEs.
    pub(crate) fn end_all_lists(&self) -> Result {
        for index in 0..self.layout.count {
            let start = self.layout.at(index) as usize;
            let list = start + self.header_size..start + (1 << self.layout.shift);
            list.step_by(DataSegment::SIZE)
                .try_for_each(|entry| self.end_list(entry))?;
        }
        Ok(())
    }

    /// Writes the entry that ends a scatter list.
    #[inline(always)]
    fn end_list(&self, offset: usize) -> Result {
        let end = DataSegment {
            lkey: INVALID_LKEY,
            ..Default::default()
        };
        self.memory.write(offset, &end.encode())
    }

    /// Writes a scatter list of at most `layout.max_sge` entries. Returns the WQE's size.
    #[inline(always)]
    pub(crate) fn scatter(
        &self,
        index: u32,
        list: impl Iterator<Item = DataSegment>,
    ) -> Result<u8> {
        let (start, mut len) = (self.layout.at(index) as usize, self.header_size);
        for entry in list {
            self.memory.write(start + len, &entry.encode())?;
            len += DataSegment::SIZE;
        }
        if len < 1 << self.layout.shift {
            self.end_list(start + len)?;
        }
        Ok((len / WQE_UNIT as usize) as u8)
    }
}

#[derive(Clone, Copy)]
enum SrqSlot {
    Free { next: u32 },
    Posted { id: u64 },
}

/// Which WQEs of an SRQ are free. They complete in any order. The card can write to the queue's
/// memory, so this is kept apart from it.
pub(crate) struct FreeList {
    slots: KVVec<SrqSlot>,
    first: u32,
    /// The tail of the list. It is never posted, as the card reads a WQE's link when it takes the WQE.
    last: u32,
    /// The WQE that was posted last.
    previous: u32,
}

impl FreeList {
    pub(crate) fn new(layout: &WqLayout) -> Result<Self> {
        let mut slots = KVVec::with_capacity(layout.count as usize, GFP_KERNEL)?;
        (1..=layout.count).try_for_each(|next| slots.push(SrqSlot::Free { next }, GFP_KERNEL))?;
        let last = layout.index(u32::MAX);
        Ok(Self {
            slots,
            first: 0,
            last,
            previous: last,
        })
    }

    /// Posts request `id` in a free WQE, and returns its index. `write` gets the index of the WQE
    /// that was posted before, and that of this one.
    #[inline]
    pub(crate) fn post(&mut self, id: u64, write: impl FnOnce(u32, u32) -> Result) -> Result<u32> {
        let index = self.first;
        let slot = self.slots.get_mut(index as usize);
        let slot = slot.filter(|_| index != self.last).ok_or(ENOMEM)?;
        let SrqSlot::Free { next } = *slot else {
            return Err(EINVAL);
        };
        write(self.previous, index)?;
        (*slot, self.first, self.previous) = (SrqSlot::Posted { id }, next, index);
        Ok(index)
    }

    /// Frees WQE `index`, if it is posted. Returns its id, and the WQE that must now link to it.
    pub(crate) fn retire(&mut self, index: u32) -> Option<(u64, u32)> {
        let slot = self.slots.get_mut(index as usize)?;
        let SrqSlot::Posted { id } = *slot else {
            return None;
        };
        *slot = SrqSlot::Free { next: index };
        let before = core::mem::replace(&mut self.last, index);
        *self.slots.get_mut(before as usize)? = SrqSlot::Free { next: index };
        Some((id, before))
    }
}
