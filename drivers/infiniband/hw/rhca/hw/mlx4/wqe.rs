// SPDX-License-Identifier: GPL-2.0

//! ConnectX's kernel work queues.
//!
//! The card reads up to 2 KiB ahead in a send queue. It knows a new WQE by the owner bit in its first
//! word, which is the parity of the pass over the queue. It takes each further 64-byte line of the WQE
//! for valid once that line's first word is no longer a stamp.

use super::queue::Record;
use crate::{
    prelude::*,
    queue::{
        hand_over, Batch, Doorbells, RecvQueue, RecvWqes, SegmentWriter, SendQueue, WqLayout,
        CONTROL_SIZE, MAX_WQE_SIZE, WQE_UNIT,
    },
};
use kernel::sync::barrier::{dma_mb, Write};
use prm::{
    connectx::{ControlSegment, ReceiveRecord, SrqNextSegment, INLINE_ALIGN as LINE, STAMP},
    regs::{ConnectxSendDoorbell, CONNECTX_SEND_DOORBELL},
    wqe::{InlineSegment, SendOpcode},
};

/// How far the card reads ahead in a send queue.
const PREFETCH_SIZE: u32 = 2048;
const WORD: usize = size_of::<u32>();
/// The word of a control segment that has the owner bit.
const OWNER_WORD: usize = 0;

/// The send WQEs of `1 << shift` bytes that stay free, so that reading ahead finds only stamps.
pub(crate) fn headroom(shift: u32) -> u32 {
    (PREFETCH_SIZE >> shift) + 1
}

/// What the first half of a send WQE's control segment must say.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub(crate) opcode: SendOpcode,
    /// In [`WQE_UNIT`]s.
    pub(crate) size: u8,
    pub(crate) fence: bool,
    /// Its LSO segment reaches past the WQE's second line.
    pub(crate) big_lso_header: bool,
}

pub(crate) struct Sq {
    qpn: u32,
    memory: Arc<Buffer>,
    layout: WqLayout,
}

impl Sq {
    pub(crate) fn new(qpn: u32, memory: Arc<Buffer>, layout: WqLayout) -> Self {
        Self {
            qpn,
            memory,
            layout,
        }
    }

    /// Starts WQE `counter`, just after its control segment.
    #[inline(always)]
    pub(crate) fn writer(&self, counter: u32) -> WqeWriter<'_> {
        WqeWriter {
            memory: &self.memory,
            start: self.layout.at(counter) as usize,
            len: CONTROL_SIZE as usize,
            limit: MAX_WQE_SIZE.min(1 << self.layout.shift),
            held: Default::default(),
        }
    }

    fn stamp(&self, counter: u32) -> Result {
        let start = self.layout.at(counter) as usize;
        let mut lines = (0..1 << self.layout.shift).step_by(LINE).skip(1);
        lines.try_for_each(|line| self.memory.write(start + line, &STAMP.to_be_bytes()))
    }
}

impl SendQueue for Sq {
    type Summary = Summary;

    fn clear(&self) -> Result {
        // The first pass has the owner bit clear.
        let unposted = ControlSegment {
            owner: true,
            ..Default::default()
        };
        (0..self.layout.count).try_for_each(|index| {
            self.memory
                .write(self.layout.at(index) as usize, &unposted.encode())?;
            self.stamp(index)
        })
    }

    #[inline]
    fn publish(&self, counter: u32, wqe: &Summary, _starts_batch: bool) -> Result {
        self.stamp(counter.wrapping_add(headroom(self.layout.shift)))?;
        let control = ControlSegment {
            owner: counter & self.layout.count != 0,
            big_lso_header: wqe.big_lso_header,
            opcode: wqe.opcode,
            fence: wqe.fence,
            size: wqe.size,
            ..Default::default()
        };
        hand_over(
            &self.memory,
            self.layout.at(counter),
            &control.encode(),
            OWNER_WORD,
        )
    }

    #[inline]
    fn ring_doorbell(&self, doorbells: &Doorbells, _: &Batch<Summary>) -> Result {
        let doorbell = ConnectxSendDoorbell { qpn: self.qpn };
        doorbells.ring32(CONNECTX_SEND_DOORBELL, doorbell.encode())
    }

    #[inline]
    fn index_of(&self, counter: u32) -> u32 {
        self.layout.index(counter)
    }
}

/// Writes the segments of a send WQE. The first word of each line, which replaces a stamp, is held
/// back until all else is written.
pub(crate) struct WqeWriter<'a> {
    memory: &'a Buffer,
    start: usize,
    len: usize,
    limit: usize,
    held: [[u8; WORD]; MAX_WQE_SIZE.div_ceil(LINE)],
}

impl WqeWriter<'_> {
    /// The number of lines that it has begun.
    pub(crate) fn lines(&self) -> usize {
        self.len.div_ceil(LINE)
    }

    /// The bytes up to the next line.
    #[inline]
    fn line_room(&self) -> usize {
        LINE - self.len % LINE
    }

    /// Writes `bytes`, which end within the current line.
    #[inline(always)]
    fn piece(&mut self, bytes: &[u8]) -> Result {
        let offset = self.len;
        if bytes.len() > self.limit - offset {
            return Err(EINVAL);
        }
        self.len = (offset + bytes.len()).next_multiple_of(WORD);
        let held = self.held.get_mut(offset / LINE);
        let Some(held) = held.filter(|_| offset % LINE == 0) else {
            return self.memory.write(self.start + offset, bytes);
        };
        *held = core::array::from_fn(|byte| bytes.get(byte).copied().unwrap_or(0));
        let rest = bytes.get(WORD..).unwrap_or_default();
        self.memory.write(self.start + offset + WORD, rest)
    }

    fn bytes(&mut self, mut bytes: &[u8]) -> Result {
        while !bytes.is_empty() {
            let (piece, rest) = bytes.split_at(bytes.len().min(self.line_room()));
            self.piece(piece)?;
            bytes = rest;
        }
        Ok(())
    }

    /// Appends `data` as inline segments, of which none may cross a line.
    pub(crate) fn inline(&mut self, mut data: &[u8]) -> Result {
        while !data.is_empty() {
            let (piece, rest) =
                data.split_at(data.len().min(self.line_room() - InlineSegment::SIZE));
            self.put(&InlineSegment {
                inline: true,
                byte_count: piece.len().try_into()?,
            })?;
            self.bytes(piece)?;
            data = rest;
        }
        self.end_segment(&[])
    }

    /// Writes `flags` as the second half of the control segment, and then the words that were held
    /// back. Returns the WQE's size in [`WQE_UNIT`]s.
    #[inline(always)]
    pub(crate) fn finish(self, flags: [u8; 8]) -> Result<u8> {
        self.memory
            .write(self.start + CONTROL_SIZE as usize - flags.len(), &flags)?;
        dma_mb(Write);
        let held = self.held.iter().enumerate().take(self.lines());
        for (line, word) in held.skip(1).rev() {
            self.memory.write(self.start + line * LINE, word)?;
        }
        Ok((self.len / WQE_UNIT as usize) as u8)
    }
}

impl SegmentWriter for WqeWriter<'_> {
    #[inline(always)]
    fn put(&mut self, segment: &impl Layout) -> Result {
        let bytes = segment.encode();
        // Most segments lie within a line, and so compile to a fixed number of stores.
        match bytes.as_ref().len() <= self.line_room() {
            true => self.piece(bytes.as_ref()),
            false => self.bytes(bytes.as_ref()),
        }
    }

    fn end_segment(&mut self, bytes: &[u8]) -> Result {
        self.bytes(bytes)?;
        self.len = self.len.next_multiple_of(WQE_UNIT as usize);
        Ok(())
    }
}

/// A QP's receive queue, which the card takes in order, or an SRQ, whose WQEs are linked.
pub(crate) struct Rq<const IS_SRQ: bool> {
    wqes: RecvWqes,
    record: Record,
}

impl<const IS_SRQ: bool> Rq<IS_SRQ> {
    pub(super) fn new(memory: Arc<Buffer>, layout: WqLayout, record: Record) -> Self {
        let header_size = if IS_SRQ { SrqNextSegment::SIZE } else { 0 };
        let wqes = RecvWqes {
            memory,
            layout,
            header_size,
        };
        Self { wqes, record }
    }

    fn set_counter(&self, total: u32) -> Result {
        let counter = total as u16;
        self.record
            .write_word(0, &ReceiveRecord { counter }.encode())
    }
}

impl<const IS_SRQ: bool> RecvQueue for Rq<IS_SRQ> {
    fn wqes(&self) -> &RecvWqes {
        &self.wqes
    }

    fn clear(&self) -> Result {
        let layout = &self.wqes.layout;
        if IS_SRQ {
            (0..layout.count).try_for_each(|index| self.link(index, layout.index(index + 1)))?;
            self.wqes.end_all_lists()?;
        }
        self.set_counter(0)
    }

    fn link(&self, index: u32, next: u32) -> Result {
        let (offset, next_index) = (self.wqes.layout.at(index) as usize, next.try_into()?);
        self.wqes
            .memory
            .write(offset, &SrqNextSegment { next_index }.encode())
    }

    fn publish(&self, _previous: u32, _index: u32, _size: u8) -> Result {
        Ok(())
    }

    #[inline]
    fn ring_doorbell(&self, _: &Doorbells, _: &Batch<u8>, total: u32) -> Result {
        self.set_counter(total)
    }

    #[inline]
    fn index_of(&self, index: u32) -> Option<u32> {
        IS_SRQ.then(|| self.wqes.layout.index(index))
    }
}
