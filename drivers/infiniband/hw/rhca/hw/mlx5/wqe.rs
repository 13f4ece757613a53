// SPDX-License-Identifier: GPL-2.0

//! mlx5's kernel send queues.
//!
//! A WQE takes as many 64-byte blocks as it needs, and may wrap from the end of the queue to its
//! start. It has no owner bit: the doorbell record counts the blocks that have been posted. A CQE
//! names a WQE by its first block.

use crate::{
    prelude::*,
    queue::{
        doorbell::RecordWords, Batch, Doorbells, Line, SendQueue, SendSlot, WqLayout, WqeWriter,
        WriteOrder, WQE_UNIT,
    },
};
use kext::{cyclic::Cyclic, dma::Slots};
use prm::{
    mlx5::{self as hw, ControlSegment, QueueRecord, SendDoorbell, SEND_BLOCK_SIZE as BLOCK},
    wqe::SendOpcode,
};

/// The word of a QP's doorbell record that counts its send blocks.
const SEND_WORD: usize = 1;
/// In an entry of [`Sq::requests`]: the WQE is a UMR that invalidates its key.
const INVALIDATES: u32 = 1 << 31;

/// What the first half of a send WQE's control segment must say, and what its CQE will not.
#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    pub(crate) opcode: SendOpcode,
    /// In [`WQE_UNIT`]s.
    pub(crate) size: u8,
    /// It is a UMR that invalidates its key.
    pub(crate) invalidates: bool,
}

impl Summary {
    /// Ends a WQE with the second half of its `control` segment, and takes its size.
    #[inline(always)]
    pub(crate) fn finish(&mut self, out: Writer<'_>, control: &ControlSegment) -> Result {
        let second_half = u128::from_be_bytes(control.encode()) as u64;
        self.size = out.finish(second_half.to_be_bytes())? as u8;
        Ok(())
    }
}

/// Only the thread that posts changes its members.
pub(crate) struct Sq {
    qpn: u32,
    blocks: Slots<Line>,

    /// The most bytes in a WQE. The queue has room for its requests if each is so long.
    max_wqe_size: usize,
    /// For each block, the counter of the request that last started there.
    requests: Cyclic<Atomic<u32>>,
    /// The running count of the blocks that have been posted.
    head: Atomic<u32>,
    /// The first bytes of the last WQE, which are its doorbell.
    last: Atomic<u64>,
    /// The last WQE registered memory.
    has_registered: Atomic<bool>,
    record: RecordWords,
    /// The offset of the half of the BlueFlame register that the next doorbell goes to.
    half: Atomic<u32>,
    half_size: u32,
}

/// Writes the next WQE of a queue a block at a time.
pub(crate) struct Wrapping<'a>(&'a Sq);

pub(crate) type Writer<'a> = WqeWriter<'a, Wrapping<'a>>;

impl WriteOrder for Wrapping<'_> {
    const NEEDS_LINES: bool = true;

    #[inline(always)]
    fn write(&mut self, first: SendSlot<'_>, offset: usize, bytes: &[u8]) -> Result {
        let sq = self.0;
        if offset < BLOCK {
            return first.write(offset, bytes);
        }
        if offset >= sq.max_wqe_size {
            return Err(EINVAL);
        }
        let block = sq.head.read_once().wrapping_add((offset / BLOCK) as u32);
        sq.blocks.at(block).write(offset % BLOCK, bytes)
    }
}

impl Sq {
    /// `max_wqe_size` is a whole number of blocks.
    pub(crate) fn new(
        qpn: u32,
        (memory, blocks): (&Arc<Buffer>, WqLayout),
        max_wqe_size: u32,
        record: RecordWords,
        blueflame_size: u32,
    ) -> Result<Self> {
        Ok(Self {
            qpn,
            blocks: blocks.slots(memory)?,

            max_wqe_size: max_wqe_size as usize,
            requests: Cyclic::new(blocks.count.max(1), |_| Atomic::new(0))?,
            head: Atomic::new(0),
            last: Atomic::new(0),
            has_registered: Atomic::new(false),
            record,
            half: Atomic::new(0),
            half_size: blueflame_size / 2,
        })
    }

    /// Starts the next WQE, which has `slot`.
    #[inline(always)]
    pub(crate) fn writer<'a>(&'a self, slot: SendSlot<'a>) -> Writer<'a> {
        Writer::new(slot, Wrapping(self))
    }

    /// Whether the last WQE registered memory, which the next may use.
    #[inline(always)]
    pub(crate) fn has_registered(&self) -> bool {
        self.has_registered.read_once()
    }

    /// Whether the UMR that a CQE names by `block` was an invalidation.
    #[inline(always)]
    pub(crate) fn invalidated(&self, block: u32) -> bool {
        self.requests[block].read_once() & INVALIDATES != 0
    }

    #[inline(always)]
    fn set_record(&self, blocks: u32) -> Result {
        let record = QueueRecord {
            receives: 0,
            sends: blocks as u16,
        };
        self.record.write(SEND_WORD, &record.encode())
    }
}

impl SendQueue for Sq {
    type Summary = Summary;

    fn clear(&self) -> Result {
        self.head.write_once(0);
        self.has_registered.write_once(false);
        self.set_record(0)
    }

    #[inline(always)]
    fn slot(&self, _counter: u32) -> SendSlot<'_> {
        self.blocks.at(self.head.read_once())
    }

    #[inline(always)]
    fn publish(
        &self,
        slot: SendSlot<'_>,
        counter: u32,
        wqe: &Summary,
        _starts_batch: bool,
    ) -> Result {
        let head = self.head.read_once();
        let start = SendDoorbell {
            modifier: 0,
            index: head as u16,
            opcode: wqe.opcode,
            qpn: self.qpn,
            size: wqe.size,
        }
        .encode();
        slot.write(0, &start)?;

        let request = (counter & !INVALIDATES) | (u32::from(wqe.invalidates) * INVALIDATES);
        self.requests[head].write_once(request);
        let blocks = (u32::from(wqe.size) * WQE_UNIT).div_ceil(BLOCK as u32);
        self.head.write_once(head.wrapping_add(blocks));
        self.last.write_once(u64::from_ne_bytes(start));
        self.has_registered
            .write_once(wqe.opcode == hw::UMR && !wqe.invalidates);
        Ok(())
    }

    #[inline(always)]
    fn ring_doorbell(&self, doorbells: &Doorbells, _: &Batch<Summary>) -> Result {
        self.set_record(self.head.read_once())?;
        let half = self.half.read_once();
        self.half.write_once(half ^ self.half_size);
        doorbells.ring64(
            hw::BLUEFLAME + half as usize,
            self.last.read_once().to_ne_bytes(),
        )
    }

    #[inline(always)]
    fn counter_of(&self, block: u32) -> u32 {
        self.requests[block].read_once() & !INVALIDATES
    }
}
