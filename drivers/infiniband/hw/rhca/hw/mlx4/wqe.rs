// SPDX-License-Identifier: GPL-2.0

//! ConnectX's kernel send queues.
//!
//! The card reads up to 2 KiB ahead in a send queue. It knows a new WQE by the owner bit in its first
//! word, which is the parity of the pass over the queue. It takes each further 64-byte line of the WQE
//! for valid once that line's first word is no longer a stamp.

use crate::{
    prelude::*,
    queue::{
        hand_over, Batch, Doorbells, SendQueue, WqLayout, WqeWriter, WriteOrder, MAX_WQE_SIZE,
    },
};
use kernel::sync::barrier::{dma_mb, Write};
use prm::{
    connectx::{ControlSegment, SendVlan, INLINE_ALIGN as LINE, STAMP},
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
    /// In [`WQE_UNIT`](crate::queue::WQE_UNIT)s.
    pub(crate) size: u8,
    pub(crate) fence: bool,
    /// Its LSO segment reaches past the WQE's second line.
    pub(crate) big_lso_header: bool,
    /// The priority of a MAD over RoCE, as a VLAN tag; otherwise 0.
    pub(crate) priority_tag: u16,
}

pub(crate) struct Sq {
    pub(crate) qpn: u32,
    pub(crate) memory: Arc<Buffer>,
    pub(crate) layout: WqLayout,
}

impl Sq {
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
            let start = self.layout.at(index) as usize;
            self.memory.write(start, &unposted.encode())?;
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
        let start = self.layout.at(counter);
        let mut control = control.encode();
        SendVlan {
            tag: wqe.priority_tag,
            ..Default::default()
        }
        .encode_into(&mut control);
        hand_over(&self.memory, start, &control, OWNER_WORD)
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

/// The first word of each line of a WQE. It replaces a stamp, so it is held back until all else is
/// written.
#[derive(Default)]
pub(crate) struct HeldWords([[u8; WORD]; MAX_WQE_SIZE.div_ceil(LINE)]);

pub(crate) type Writer<'a> = WqeWriter<'a, HeldWords>;

impl HeldWords {
    /// Writes `bytes`, which end within the line of `offset`.
    #[inline(always)]
    fn piece(&mut self, memory: &Buffer, start: usize, offset: usize, bytes: &[u8]) -> Result {
        let Some(held) = self.0.get_mut(offset / LINE).filter(|_| offset % LINE == 0) else {
            return memory.write(start + offset, bytes);
        };
        *held = core::array::from_fn(|byte| bytes.get(byte).copied().unwrap_or(0));
        memory.write(start + offset + WORD, bytes.get(WORD..).unwrap_or_default())
    }
}

impl WriteOrder for HeldWords {
    #[inline(always)]
    fn write(&mut self, memory: &Buffer, start: usize, offset: usize, bytes: &[u8]) -> Result {
        let room = LINE - offset % LINE;
        // Most segments lie within a line, and so compile to a fixed number of stores.
        let Some((first, rest @ [_, ..])) = bytes.split_at_checked(room) else {
            return self.piece(memory, start, offset, bytes);
        };
        self.piece(memory, start, offset, first)?;
        let mut lines = rest.chunks(LINE).zip((offset + room..).step_by(LINE));
        lines.try_for_each(|(line, offset)| self.piece(memory, start, offset, line))
    }

    #[inline(always)]
    fn finish(&self, memory: &Buffer, start: usize, len: usize) -> Result {
        dma_mb(Write);
        let held = self.0.iter().enumerate().take(len.div_ceil(LINE));
        let mut held = held.skip(1).rev();
        held.try_for_each(|(line, word)| memory.write(start + line * LINE, word))
    }
}

/// Appends `data` as inline segments, of which none may cross a line.
pub(crate) fn put_inline(out: &mut Writer<'_>, mut data: &[u8]) -> Result {
    while !data.is_empty() {
        let room = LINE - out.size() % LINE - InlineSegment::SIZE;
        let (piece, rest) = data.split_at(data.len().min(room));
        out.put(&InlineSegment {
            inline: true,
            byte_count: piece.len().try_into()?,
        })?;
        out.bytes(piece)?;
        data = rest;
    }
    out.pad();
    Ok(())
}
