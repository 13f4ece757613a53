// SPDX-License-Identifier: GPL-2.0

//! What a family's send queue does, and the writer of a send WQE's segments.

use super::{Batch, Doorbells, WqLayout, WQE_UNIT};
use crate::prelude::*;
use kernel::sync::barrier::{dma_mb, Write};

/// The size of a WQE's first segment.
pub(crate) const CONTROL_SIZE: u32 = WQE_UNIT;
/// A WQE's size has six bits.
pub(crate) const MAX_WQE_SIZE: usize = 63 * WQE_UNIT as usize;

/// A kernel send queue. A WQE is named by its running counter. One thread at a time posts.
pub(crate) trait SendQueue: Send + Sync {
    /// What the card must be told of a WQE when it is handed over.
    type Summary: Copy;

    /// Empties the queue, which the card does not have now.
    fn clear(&self) -> Result;

    /// Hands over a WQE whose segments have been written.
    fn publish(&self, counter: u32, wqe: &Self::Summary, starts_batch: bool) -> Result;

    fn ring_doorbell(&self, doorbells: &Doorbells, batch: &Batch<Self::Summary>) -> Result;

    /// The index of the WQE that a CQE names by `reference`.
    fn index_of(&self, reference: u32) -> u32;
}

/// How the bytes of a family's send WQE must reach its memory. The default is as they come.
pub(crate) trait WriteOrder {
    /// Writes `bytes` at `offset` in the WQE that lies at `start`.
    #[inline(always)]
    fn write(&mut self, memory: &Buffer, start: usize, offset: usize, bytes: &[u8]) -> Result {
        memory.write(start + offset, bytes)
    }

    /// Writes what has been held back of that WQE, which has `len` bytes.
    #[inline(always)]
    fn finish(&self, _memory: &Buffer, _start: usize, _len: usize) -> Result {
        Ok(())
    }
}

impl WriteOrder for () {}

/// Appends segments to a send WQE. It fails if they do not fit.
pub(crate) struct WqeWriter<'a, O> {
    memory: &'a Buffer,
    start: usize,
    len: usize,
    limit: usize,
    order: O,
}

impl<'a, O: WriteOrder> WqeWriter<'a, O> {
    /// Starts WQE `counter` of a queue whose WQEs have one size, just after its first segment.
    #[inline(always)]
    pub(crate) fn new(memory: &'a Buffer, layout: &WqLayout, counter: u32) -> Self
    where
        O: Default,
    {
        Self::at(memory, layout.at(counter), 1 << layout.shift, O::default())
    }

    /// The same for a WQE at `start` that may have `limit` bytes, which is at least that segment.
    #[inline(always)]
    pub(crate) fn at(memory: &'a Buffer, start: u32, limit: usize, order: O) -> Self {
        Self {
            memory,
            start: start as usize,
            len: CONTROL_SIZE as usize,
            limit: limit.min(MAX_WQE_SIZE),
            order,
        }
    }

    /// The bytes that the WQE has so far.
    pub(crate) fn size(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> Result {
        if bytes.len() > self.limit - self.len {
            return Err(EINVAL);
        }
        self.order.write(self.memory, self.start, self.len, bytes)?;
        self.len += bytes.len();
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, segment: &impl Layout) -> Result {
        self.bytes(segment.encode().as_ref())
    }

    /// Appends the last `bytes` of a segment of any length, and pads it to a [`WQE_UNIT`].
    pub(crate) fn end_segment(&mut self, bytes: &[u8]) -> Result {
        self.bytes(bytes)?;
        self.pad();
        Ok(())
    }

    /// The same for a segment that has all its bytes.
    pub(crate) fn pad(&mut self) {
        self.len = self.len.next_multiple_of(WQE_UNIT as usize);
    }

    /// Writes `flags` as the second half of the first segment. Returns the WQE's size in
    /// [`WQE_UNIT`]s.
    #[inline(always)]
    pub(crate) fn finish(self, flags: [u8; 8]) -> Result<u8> {
        let offset = self.start + CONTROL_SIZE as usize - flags.len();
        self.memory.write(offset, &flags)?;
        self.order.finish(self.memory, self.start, self.len)?;
        Ok((self.len / WQE_UNIT as usize) as u8)
    }
}

/// Writes the two `words` at `offset`. Word `last` hands a WQE to the card, so it comes after all
/// earlier writes.
#[inline(always)]
pub(crate) fn hand_over(memory: &Buffer, offset: u32, words: &[u8], last: usize) -> Result {
    let write = |word: usize| {
        let start = word * size_of::<u32>();
        let bytes = words.get(start..start + size_of::<u32>()).ok_or(EINVAL)?;
        memory.write(offset as usize + start, bytes)
    };
    write(last ^ 1)?;
    dma_mb(Write);
    write(last)
}

/// The second half of a WQE's first segment.
#[inline(always)]
pub(crate) fn flags_and_immediate(flags: [u8; 4], immediate: u32) -> [u8; 8] {
    ((u64::from(u32::from_be_bytes(flags)) << 32) | u64::from(immediate)).to_be_bytes()
}
