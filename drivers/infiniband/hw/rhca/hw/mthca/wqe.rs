// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's kernel work queues.
//!
//! WQEs form a linked list, in which the link of each describes the WQE after it. A doorbell
//! describes the first WQE of a batch.

use super::queue::RecordMode;
use crate::{
    prelude::*,
    queue::{
        hand_over, Address, Batch, Doorbells, Line, RecvQueue, RecvWqes, SendQueue, SendSlot,
        WqLayout, WqeWriter, CONTROL_SIZE,
    },
};
use kext::dma::{Slot, Slots};
use prm::{
    infinihost::Link,
    qp::AddressVector,
    wqe::{DatagramSegment, SendOpcode},
};

/// Links and doorbells give a WQE's offset in units of 64 bytes, which is the smallest WQE.
pub(crate) const LINK_SHIFT: u32 = 6;
/// The size of each of a link's two words.
pub(super) const LINK_WORD: usize = size_of::<u32>();
/// The word of a link that makes the next WQE valid.
const SIZE_WORD: usize = 1;
/// What the link of a receive WQE has in place of an opcode.
const RECEIVE: SendOpcode = SendOpcode(1);

/// What a link or a doorbell must say of a send WQE.
#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    pub(crate) opcode: SendOpcode,
    /// In [`WQE_UNIT`](crate::queue::WQE_UNIT)s.
    pub(crate) size: u8,
    pub(crate) fence: bool,
}

/// The card reads no WQE before it is linked, so the order of the writes does not matter.
pub(super) type Writer<'a> = WqeWriter<'a, ()>;

pub(crate) type RecvSlot<'a> = Slot<'a, Line>;

/// The part of a mode that runs work queues. See [`SendQueue`] and [`RecvQueue`].
pub(crate) trait WqeMode: RecordMode {
    /// The size of the annex that a datagram's address vector needs; 0 if the WQE holds that.
    const AV_ANNEX_SIZE: u32;

    fn clear_sq(sq: &Sq<Self>) -> Result;

    /// Writes the destination of the datagram in WQE `counter`. `to` has what `address` lacks.
    fn put_destination(
        sq: &Sq<Self>,
        counter: u32,
        out: &mut Writer<'_>,
        address: &Address,
        to: &DatagramSegment,
    ) -> Result;

    fn publish_send(
        sq: &Sq<Self>,
        slot: SendSlot<'_>,
        counter: u32,
        wqe: &Summary,
        starts_batch: bool,
    ) -> Result;

    fn ring_send(sq: &Sq<Self>, doorbells: &Doorbells, batch: &Batch<Summary>) -> Result;

    fn clear_rq(rq: &Rq<Self>) -> Result;

    fn publish_recv(rq: &Rq<Self>, previous: u32, wqe: RecvSlot<'_>, size: u8) -> Result;

    fn ring_recv(rq: &Rq<Self>, doorbells: &Doorbells, batch: &Batch<u8>, total: u32) -> Result;
}

pub(crate) struct Sq<M: RecordMode> {
    pub(crate) qpn: u32,
    pub(crate) slots: Slots<Line>,
    /// The L_Key of the QP's memory.
    pub(crate) lkey: u32,
    pub(crate) layout: WqLayout,
    /// Room beside each WQE for what it must point to: an address vector, or a MAD's headers.
    pub(crate) annexes: Slots<[u8; AddressVector::SIZE]>,
    pub(crate) record: M::Record,
}

impl<M: RecordMode> Sq<M> {
    /// Copies `bytes` to the annex of WQE `counter`. Returns their address under [`Self::lkey`].
    #[inline(always)]
    pub(crate) fn fill_annex(&self, counter: u32, bytes: &[u8]) -> Result<u64> {
        let offset = self.annexes.offset(counter);
        self.annexes.at(counter).write(0, bytes)?;
        Ok(offset.into())
    }

    /// WQE `counter`'s address, as links and doorbells give it.
    #[inline(always)]
    pub(super) fn address(&self, counter: u32) -> u32 {
        self.slots.offset(counter) >> LINK_SHIFT
    }

    /// Links WQE `counter` from the one before it.
    #[inline(always)]
    pub(super) fn link(&self, counter: u32, wqe: &Summary, doorbell: bool) -> Result {
        let link = Link {
            address: self.address(counter),
            opcode: wqe.opcode,
            doorbell,
            fence: wqe.fence,
            size: wqe.size,
        };
        hand_over(
            self.slots.at(counter.wrapping_sub(1)),
            &link.encode_inline(),
            SIZE_WORD,
        )
    }
}

/// Makes the WQE in `slot` the end of the list. `address` is where the next one will be.
#[inline(always)]
pub(super) fn end_list(slot: SendSlot<'_>, address: u32) -> Result {
    let link = Link {
        address,
        ..Default::default()
    };
    slot.write(0, &link.encode_inline())
}

impl<M: WqeMode> SendQueue for Sq<M> {
    type Summary = Summary;

    fn clear(&self) -> Result {
        M::clear_sq(self)
    }

    #[inline(always)]
    fn slot(&self, counter: u32) -> SendSlot<'_> {
        self.slots.at(counter)
    }

    #[inline(always)]
    fn publish(
        &self,
        slot: SendSlot<'_>,
        counter: u32,
        wqe: &Summary,
        starts_batch: bool,
    ) -> Result {
        M::publish_send(self, slot, counter, wqe, starts_batch)
    }

    #[inline(always)]
    fn ring_doorbell(&self, doorbells: &Doorbells, batch: &Batch<Summary>) -> Result {
        M::ring_send(self, doorbells, batch)
    }

    #[inline(always)]
    fn counter_of(&self, offset: u32) -> u32 {
        self.layout.counter_at(offset)
    }
}

/// A QP's receive queue, or an SRQ.
pub(crate) struct Rq<M: RecordMode> {
    /// The QPN or the SRQN.
    pub(super) number: u32,
    pub(super) is_srq: bool,
    pub(super) wqes: RecvWqes<Line>,
    pub(super) record: M::Record,
}

impl<M: WqeMode> Rq<M> {
    pub(super) fn new(
        number: u32,
        is_srq: bool,
        memory: &Arc<Buffer>,
        layout: WqLayout,
        record: M::Record,
    ) -> Result<Self> {
        let wqes = RecvWqes::new(memory, layout)?;
        Ok(Self {
            number,
            is_srq,
            wqes,
            record,
        })
    }

    /// Links each WQE to the one after it.
    pub(super) fn link_all(&self) -> Result {
        (0..self.wqes.layout.count).try_for_each(|index| self.link(index, index + 1))
    }
}

impl<M: WqeMode> RecvQueue for Rq<M> {
    const HEADER_SIZE: usize = CONTROL_SIZE as usize;

    type Smallest = Line;

    #[inline(always)]
    fn wqes(&self) -> &RecvWqes<Line> {
        &self.wqes
    }

    fn clear(&self) -> Result {
        M::clear_rq(self)
    }

    #[inline(always)]
    fn link(&self, index: u32, next: u32) -> Result {
        let slots = &self.wqes.slots;
        let link = Link {
            address: slots.offset(next) >> LINK_SHIFT,
            opcode: RECEIVE,
            ..Default::default()
        };
        // The second word may still be announcing the WQE that was posted after this one.
        slots.at(index).write(0, &link.encode()[..LINK_WORD])
    }

    #[inline(always)]
    fn publish(&self, previous: u32, wqe: RecvSlot<'_>, size: u8) -> Result {
        M::publish_recv(self, previous, wqe, size)
    }

    #[inline(always)]
    fn ring_doorbell(&self, doorbells: &Doorbells, batch: &Batch<u8>, total: u32) -> Result {
        M::ring_recv(self, doorbells, batch, total)
    }

    /// Some firmware gives the offset -1 for the last WQE, and that comes out right too.
    #[inline(always)]
    fn counter_of(&self, offset: u32) -> Option<u32> {
        Some(self.wqes.layout.counter_at(offset))
    }
}
