// SPDX-License-Identifier: GPL-2.0

//! What a family's send queue does, and the writer of a send WQE's segments.

use super::{Batch, Doorbells, WQE_UNIT};
use crate::prelude::*;
use kext::{dma::Slot, ordering::dma_wmb};

/// The size of a WQE's first segment.
pub(crate) const CONTROL_SIZE: u32 = WQE_UNIT;
/// The size of the smallest send WQE, and of the pieces in which a card reads a longer one.
pub(crate) const LINE: usize = 64;
const UNIT: usize = WQE_UNIT as usize;
/// A WQE's size has six bits.
const MAX_WQE_SIZE: usize = 63 * UNIT;

pub(crate) type Line = [u8; LINE];
/// Where a send WQE starts.
pub(crate) type SendSlot<'a> = Slot<'a, Line>;

/// A kernel send queue. A WQE is named by its running counter. One thread at a time posts.
pub(crate) trait SendQueue: Send + Sync {
    /// What the card must be told of a WQE when it is handed over.
    type Summary: Copy + Default;

    /// Empties the queue, which the card does not have now.
    fn clear(&self) -> Result;

    /// The place of the next WQE, which will have `counter`.
    fn slot(&self, counter: u32) -> SendSlot<'_>;

    /// Hands over the WQE in `slot`, whose segments have been written.
    fn publish(
        &self,
        slot: SendSlot<'_>,
        counter: u32,
        wqe: &Self::Summary,
        starts_batch: bool,
    ) -> Result;

    fn ring_doorbell(&self, doorbells: &Doorbells, batch: &Batch<Self::Summary>) -> Result;

    /// A counter that stands at the WQE that a CQE names by `reference`.
    fn counter_of(&self, reference: u32) -> u32;
}

/// How the bytes of a family's send WQE must reach its memory. The default is as they come.
pub(crate) trait WriteOrder {
    /// Whether [`Self::write`] must be given no bytes that cross from one [`LINE`] to the next.
    const NEEDS_LINES: bool = false;

    /// Writes `bytes` at `offset` in the WQE that starts at `slot`.
    #[inline(always)]
    fn write(&mut self, slot: SendSlot<'_>, offset: usize, bytes: &[u8]) -> Result {
        slot.write(offset, bytes)
    }

    /// Writes what has been held back of that WQE, which has `len` bytes.
    #[inline(always)]
    fn finish(&self, _slot: SendSlot<'_>, _len: usize) -> Result {
        Ok(())
    }
}

impl WriteOrder for () {}

/// Appends segments to a send WQE. It fails if they do not fit.
pub(crate) struct WqeWriter<'a, O> {
    slot: SendSlot<'a>,
    len: usize,
    order: O,
}

impl<'a, O: WriteOrder> WqeWriter<'a, O> {
    /// Starts the WQE in `slot`, just after its first segment.
    #[inline(always)]
    pub(crate) fn new(slot: SendSlot<'a>, order: O) -> Self {
        Self {
            slot,
            len: CONTROL_SIZE as usize,
            order,
        }
    }

    /// The bytes that the WQE has so far.
    #[inline(always)]
    pub(crate) fn size(&self) -> usize {
        self.len
    }

    /// Whether so many `more` bytes fit a WQE that must stay in its slot.
    #[inline(always)]
    pub(crate) fn has_room(&self, more: usize) -> bool {
        more <= MAX_WQE_SIZE
            && self.len + more <= MAX_WQE_SIZE
            && self.slot.reaches(self.len + more)
    }

    #[inline(always)]
    fn piece(&mut self, bytes: &[u8]) -> Result {
        self.order.write(self.slot, self.len, bytes)?;
        self.len += bytes.len();
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> Result {
        // A segment at a known place compiles to a fixed number of stores.
        let split = bytes.split_at_checked(LINE - self.len % LINE);
        let Some((first, rest @ [_, ..])) = split.filter(|_| O::NEEDS_LINES) else {
            return self.piece(bytes);
        };
        self.piece(first)?;
        for line in rest.chunks(LINE) {
            self.piece(line)?;
        }
        Ok(())
    }

    /// Appends a `segment`, at a multiple of [`WQE_UNIT`].
    #[inline(always)]
    pub(crate) fn put<S: Layout>(&mut self, segment: &S) -> Result {
        let bytes = segment.encode_inline();
        match S::SIZE <= UNIT {
            true => self.piece(bytes.as_ref()),
            false => self.bytes(bytes.as_ref()),
        }
    }

    /// Appends the last `bytes` of a segment of any length, and pads it to a [`WQE_UNIT`].
    #[inline(always)]
    pub(crate) fn end_segment(&mut self, bytes: &[u8]) -> Result {
        self.bytes(bytes)?;
        self.pad();
        Ok(())
    }

    /// The same for a segment that has all its bytes.
    #[inline(always)]
    pub(crate) fn pad(&mut self) {
        self.len = self.len.next_multiple_of(UNIT);
    }

    /// Writes `flags` as the second half of the first segment. Returns the WQE's size in
    /// [`WQE_UNIT`]s.
    #[inline(always)]
    pub(crate) fn finish(self, flags: [u8; 8]) -> Result<u32> {
        if self.len > MAX_WQE_SIZE {
            return Err(EINVAL);
        }
        self.slot
            .write(CONTROL_SIZE as usize - flags.len(), &flags)?;
        self.order.finish(self.slot, self.len)?;
        Ok((self.len / UNIT) as u32)
    }
}

const ADDRESS_SIZE: usize = 48;

/// The segment that says where a datagram goes, as far as its address handle knows that.
pub(crate) struct Address(pub(crate) [u8; ADDRESS_SIZE]);

impl Address {
    /// Fails if a value in `segment` is too wide for its field.
    pub(crate) fn new(segment: &impl Layout<Bytes = [u8; ADDRESS_SIZE]>) -> Result<Self> {
        segment
            .overflow()
            .map_or(Ok(Self(segment.encode())), |_| Err(EINVAL))
    }

    /// The whole segment, with the fields that `rest` has.
    #[inline(always)]
    pub(crate) fn with(
        &self,
        rest: &impl Layout<Bytes = [u8; ADDRESS_SIZE]>,
    ) -> [u8; ADDRESS_SIZE] {
        let (mut whole, mut own) = (rest.encode_inline(), self.0.as_slice());
        let mut left = whole.as_mut_slice();
        // Byte by byte, this would not compile to six stores.
        while let (Some((to, more)), Some((from, after))) =
            (left.split_first_chunk_mut(), own.split_first_chunk())
        {
            *to = (u64::from_ne_bytes(*to) | u64::from_ne_bytes(*from)).to_ne_bytes();
            (left, own) = (more, after);
        }
        whole
    }
}

/// Writes the first two `words` of `slot`. Word `last` hands a WQE to the card, so it comes after all
/// earlier writes.
#[inline(always)]
pub(crate) fn hand_over(slot: SendSlot<'_>, words: &[u8], last: usize) -> Result {
    let write = |word: usize| {
        let start = word * size_of::<u32>();
        slot.write(
            start,
            words.get(start..start + size_of::<u32>()).ok_or(EINVAL)?,
        )
    };
    write(last ^ 1)?;
    dma_wmb();
    write(last)
}

/// The second half of a WQE's first segment.
#[inline(always)]
pub(crate) fn flags_and_immediate(flags: [u8; 4], immediate: u32) -> [u8; 8] {
    ((u64::from(u32::from_be_bytes(flags)) << 32) | u64::from(immediate)).to_be_bytes()
}
