// SPDX-License-Identifier: GPL-2.0

//! What a family's receive queue does, its scatter lists, and the free list of an SRQ.

use super::{Batch, Doorbells, WqLayout, WQE_UNIT};
use crate::prelude::*;
use kext::dma::{Slot, Slots};
use prm::wqe::{DataSegment, INVALID_LKEY};

/// The smallest receive WQE.
type Unit = [u8; WQE_UNIT as usize];
pub(crate) type RecvSlot<'a> = Slot<'a, Unit>;

/// A kernel receive queue: a QP's own, or an SRQ. One thread at a time posts.
pub(crate) trait RecvQueue: Send + Sync {
    /// The bytes before the scatter list of each WQE.
    const HEADER_SIZE: usize;

    fn wqes(&self) -> &RecvWqes;

    /// Empties the queue, which the card does not have now.
    fn clear(&self) -> Result;

    /// Makes WQE `next` the one after WQE `index`, before either is posted.
    fn link(&self, index: u32, next: u32) -> Result;

    /// Hands over `wqe`, which has `size` [`WQE_UNIT`]s and follows WQE `previous`.
    fn publish(&self, previous: u32, wqe: RecvSlot<'_>, size: u8) -> Result;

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
    fn scatter(wqe: RecvSlot<'_>, list: impl Iterator<Item = DataSegment>) -> Result<u32> {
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
fn end_list(wqe: RecvSlot<'_>, offset: usize) -> Result {
    let end = DataSegment {
        lkey: INVALID_LKEY,
        ..Default::default()
    };
    wqe.write(offset, &end.encode())
}

/// The WQEs of a receive queue.
pub(crate) struct RecvWqes {
    pub(crate) slots: Slots<Unit>,
    pub(crate) layout: WqLayout,
}

impl RecvWqes {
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
        (1..=layout.count).try_for_each(|next| slots.push(SrqSlot { id: 0, next }, GFP_KERNEL))?;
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
        let slot = self.slots.get_mut(index as usize);
        let slot = slot.filter(|_| index != self.last).ok_or(ENOMEM)?;
        write(self.previous, index)?;
        (self.first, self.previous) = (slot.next, index);
        *slot = SrqSlot { id, next: POSTED };
        Ok(index)
    }

    /// Frees WQE `index`, if it is posted. Returns its id, and the WQE that must now link to it.
    #[inline(always)]
    pub(crate) fn retire(&mut self, index: u32) -> Option<(u64, u32)> {
        let slot = self
            .slots
            .get_mut(index as usize)
            .filter(|slot| slot.next == POSTED)?;
        let id = slot.id;
        slot.next = index;
        let before = core::mem::replace(&mut self.last, index);
        self.slots.get_mut(before as usize)?.next = index;
        Some((id, before))
    }
}
