// SPDX-License-Identifier: GPL-2.0

//! What a family's receive queue does, its scatter lists, and the free list of an SRQ.

use super::{Batch, Doorbells, WqLayout, WQE_UNIT};
use crate::prelude::*;
use kext::{
    cyclic::Cyclic,
    dma::{Slot, Slots},
};
use prm::wqe::{DataSegment, INVALID_LKEY};

/// A kernel receive queue: a QP's own, or an SRQ. One thread at a time posts.
pub(crate) trait RecvQueue: Send + Sync {
    /// The bytes before the scatter list of each WQE.
    const HEADER_SIZE: usize;

    /// A type of the size of its smallest WQE. A write within that needs no check.
    type Smallest;

    fn wqes(&self) -> &RecvWqes<Self::Smallest>;

    /// Empties the queue, which the card does not have now.
    fn clear(&self) -> Result;

    /// Makes WQE `next` the one after WQE `index`, before either is posted.
    fn link(&self, index: u32, next: u32) -> Result;

    /// Hands over `wqe`, which has `size` [`WQE_UNIT`]s and follows WQE `previous`.
    fn publish(&self, previous: u32, wqe: Slot<'_, Self::Smallest>, size: u8) -> Result;

    /// Announces a batch, whose first WQE has that size. `total` counts all that were ever posted.
    fn ring_doorbell(&self, doorbells: &Doorbells, batch: &Batch<u8>, total: u32) -> Result;

    /// A counter that stands at the WQE that a CQE names by `reference`, or `None` if it is the oldest.
    fn counter_of(&self, reference: u32) -> Option<u32>;

    /// Ends the scatter list at every entry of every WQE, for a card that reads whole WQEs.
    fn end_all_lists(&self) -> Result {
        let RecvWqes { slots, layout } = self.wqes();
        (0..layout.count).try_for_each(|index| {
            let mut list = (Self::HEADER_SIZE..1 << layout.shift).step_by(DataSegment::SIZE);
            list.try_for_each(|entry| end_list(slots.at(index), entry))
        })
    }

    /// Writes the scatter `list` of a `wqe`. Returns its size in [`WQE_UNIT`]s.
    #[inline(always)]
    fn scatter(
        wqe: Slot<'_, Self::Smallest>,
        list: impl Iterator<Item = DataSegment>,
    ) -> Result<u32> {
        let mut len = Self::HEADER_SIZE;
        for entry in list {
            wqe.write(len, &entry.encode())?;
            len += DataSegment::SIZE;
        }
        // A full list has no room for an end, and needs none.
        let _ = end_list(wqe, len);
        Ok(len as u32 / WQE_UNIT)
    }
}

/// Writes the entry that ends a scatter list.
#[inline(always)]
fn end_list<T>(wqe: Slot<'_, T>, offset: usize) -> Result {
    let end = DataSegment {
        lkey: INVALID_LKEY,
        ..Default::default()
    };
    wqe.write(offset, &end.encode())
}

/// The WQEs of a receive queue.
pub(crate) struct RecvWqes<T> {
    pub(crate) slots: Slots<T>,
    pub(crate) layout: WqLayout,
}

impl<T> RecvWqes<T> {
    pub(crate) fn new(memory: &Arc<Buffer>, layout: WqLayout) -> Result<Self> {
        Ok(Self {
            slots: layout.slots(memory)?,
            layout,
        })
    }
}

/// In place of the next free WQE: this one is posted.
const POSTED: u32 = u32::MAX;

struct SrqSlot {
    /// That of its request, while it is posted.
    id: u64,
    next: u32,
}

/// Which WQEs of an SRQ are free. They complete in any order. The card can write to the queue's
/// memory, so this is kept apart from it.
pub(crate) struct FreeList {
    slots: Cyclic<SrqSlot>,
    first: u32,
    /// The tail of the list. It is never posted, as the card reads a WQE's link when it takes the WQE.
    last: u32,
    /// The WQE that was posted last.
    previous: u32,
}

impl FreeList {
    pub(crate) fn new(layout: &WqLayout) -> Result<Self> {
        let slots = Cyclic::new(layout.count, |index| SrqSlot {
            id: 0,
            next: index + 1,
        })?;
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
    #[inline(always)]
    pub(crate) fn post(&mut self, id: u64, write: impl FnOnce(u32, u32) -> Result) -> Result<u32> {
        let index = self.first;
        if index == self.last {
            return Err(ENOMEM);
        }
        write(self.previous, index)?;
        let slot = &mut self.slots[index];
        (self.first, self.previous) = (slot.next, index);
        *slot = SrqSlot { id, next: POSTED };
        Ok(index)
    }

    /// Frees WQE `index`, if it is posted. Returns its id, and the WQE that must now link to it.
    #[inline(always)]
    pub(crate) fn retire(&mut self, index: u32) -> Option<(u64, u32)> {
        let SrqSlot { id, next: POSTED } = self.slots[index] else {
            return None;
        };
        self.slots[index].next = index;
        let before = core::mem::replace(&mut self.last, index);
        self.slots[before].next = index;
        Some((id, before))
    }
}
