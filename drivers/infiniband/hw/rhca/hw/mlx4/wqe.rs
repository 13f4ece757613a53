// SPDX-License-Identifier: GPL-2.0

//! ConnectX's kernel send queues.
//!
//! The card reads up to 2 KiB ahead in a send queue. It knows a new WQE by the owner bit in its first
//! word, which is the parity of the pass over the queue. It takes each further 64-byte line of the WQE
//! for valid once that line's first word is no longer a stamp.

use crate::{
    prelude::*,
    queue::{
        hand_over, Batch, Doorbells, Line, SendQueue, SendSlot, WqLayout, WqeWriter, WriteOrder,
        LINE,
    },
};
use kext::{dma::Slots, ordering::dma_wmb};
use prm::{
    connectx::{ControlSegment, SendVlan, STAMP},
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
#[derive(Clone, Copy, Default)]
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
    qpn: u32,
    slots: Slots<Line>,
    count: u32,
    headroom: u32,
}

impl Sq {
    pub(crate) fn new(qpn: u32, memory: &Arc<Buffer>, layout: &WqLayout) -> Result<Self> {
        Ok(Self {
            qpn,
            slots: layout.slots(memory)?,
            count: layout.count,
            headroom: headroom(layout.shift),
        })
    }

    /// Stamps each line of a WQE but its first.
    #[inline(always)]
    fn stamp(&self, counter: u32) {
        let (slot, mut line) = (self.slots.at(counter), LINE);
        while slot.write(line, &STAMP.to_be_bytes()).is_ok() {
            line += LINE;
        }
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
        (0..self.count).try_for_each(|index| {
            self.stamp(index);
            self.slots.at(index).write(0, &unposted.encode())
        })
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
        _starts_batch: bool,
    ) -> Result {
        self.stamp(counter.wrapping_add(self.headroom));
        let control = ControlSegment {
            owner: counter & self.count != 0,
            big_lso_header: wqe.big_lso_header,
            opcode: wqe.opcode,
            fence: wqe.fence,
            size: wqe.size,
            ..Default::default()
        };
        let mut control = control.encode();
        SendVlan {
            tag: wqe.priority_tag,
            ..Default::default()
        }
        .encode_into(&mut control);
        hand_over(slot, &control, OWNER_WORD)
    }

    #[inline(always)]
    fn ring_doorbell(&self, doorbells: &Doorbells, _: &Batch<Summary>) -> Result {
        let doorbell = ConnectxSendDoorbell { qpn: self.qpn };
        doorbells.ring32(CONNECTX_SEND_DOORBELL, doorbell.encode())
    }

    #[inline(always)]
    fn counter_of(&self, counter: u32) -> u32 {
        counter
    }
}

/// The first word of the line that is being written. It replaces a stamp, so it is held back until the
/// rest of its line is there.
#[derive(Default)]
pub(crate) struct HeldWord([u8; WORD]);

pub(crate) type Writer<'a> = WqeWriter<'a, HeldWord>;

impl WriteOrder for HeldWord {
    const NEEDS_LINES: bool = true;

    #[inline(always)]
    fn write(&mut self, slot: SendSlot<'_>, offset: usize, bytes: &[u8]) -> Result {
        if offset % LINE != 0 {
            return slot.write(offset, bytes);
        }
        slot.write(offset + WORD, bytes.get(WORD..).unwrap_or_default())?;
        self.finish(slot, offset)?;
        self.0 = core::array::from_fn(|byte| bytes.get(byte).copied().unwrap_or(0));
        Ok(())
    }

    #[inline(always)]
    fn finish(&self, slot: SendSlot<'_>, len: usize) -> Result {
        if len <= LINE {
            return Ok(());
        }
        dma_wmb();
        slot.write((len - 1) / LINE * LINE, &self.0)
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
