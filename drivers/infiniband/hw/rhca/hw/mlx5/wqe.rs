// SPDX-License-Identifier: GPL-2.0

//! mlx5's kernel send queues.
//!
//! A WQE takes as many 64-byte blocks as it needs, and may wrap from the end of the queue to its
//! start. It has no owner bit: the doorbell record counts the blocks that have been posted. A CQE
//! names a WQE by its first block.

use crate::{
    prelude::*,
    queue::{
        doorbell::RecordWord, Batch, Doorbells, SendQueue, WqLayout, WqeWriter, WriteOrder,
        WQE_UNIT,
    },
};
use prm::{
    mlx5::{self as hw, ControlSegment, QueueRecord, SendDoorbell, SEND_BLOCK_SIZE as BLOCK},
    wqe::SendOpcode,
};

/// In an entry of [`Sq::requests`]: the WQE is a UMR that invalidates its key.
const INVALIDATES: u32 = 1 << 31;

/// What the first half of a send WQE's control segment must say, and what its CQE will not.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub(crate) opcode: SendOpcode,
    /// In [`WQE_UNIT`]s.
    pub(crate) size: u8,
    /// It is a UMR that invalidates its key.
    pub(crate) invalidates: bool,
}

impl Summary {
    /// Ends a WQE with the second half of its `control` segment.
    #[inline(always)]
    pub(crate) fn finish(
        out: Writer<'_>,
        opcode: SendOpcode,
        control: &ControlSegment,
    ) -> Result<Self> {
        let second_half = u128::from_be_bytes(control.encode()) as u64;
        Ok(Self {
            opcode,
            size: out.finish(second_half.to_be_bytes())?,
            invalidates: false,
        })
    }
}

/// Only the thread that posts changes its members.
pub(crate) struct Sq {
    qpn: u32,
    memory: Arc<Buffer>,
    blocks: WqLayout,
    /// The most bytes in a WQE. The queue has room for its requests if each is so long.
    max_wqe_size: usize,
    /// For each block, the counter of the request that last started there.
    requests: KVVec<Atomic<u32>>,
    /// The running count of the blocks that have been posted.
    head: Atomic<u32>,
    /// The first bytes of the last WQE, which are its doorbell.
    last: Atomic<u64>,
    /// The last WQE registered memory.
    has_registered: Atomic<bool>,
    record: RecordWord,
    /// The offset of the half of the BlueFlame register that the next doorbell goes to.
    half: Atomic<u32>,
    half_size: u32,
}

/// Writes a WQE a block at a time.
pub(crate) struct Wrapping(WqLayout);

pub(crate) type Writer<'a> = WqeWriter<'a, Wrapping>;

impl Wrapping {
    #[inline(always)]
    fn place(&self, start: usize, offset: usize) -> usize {
        let (first, size) = (self.0.offset as usize, self.0.size() as usize);
        first + ((start - first + offset) & size.saturating_sub(1))
    }
}

impl WriteOrder for Wrapping {
    #[inline(always)]
    fn write(&mut self, memory: &Buffer, start: usize, offset: usize, bytes: &[u8]) -> Result {
        let room = BLOCK - offset % BLOCK;
        // Most segments lie within a block, and so compile to a fixed number of stores.
        let Some((first, rest @ [_, ..])) = bytes.split_at_checked(room) else {
            return memory.write(self.place(start, offset), bytes);
        };
        memory.write(self.place(start, offset), first)?;
        let mut blocks = rest.chunks(BLOCK).zip((offset + room..).step_by(BLOCK));
        blocks.try_for_each(|(block, offset)| memory.write(self.place(start, offset), block))
    }
}

impl Sq {
    /// `record` is the second word of the QP's doorbell record.
    pub(crate) fn new(
        qpn: u32,
        (memory, blocks): (Arc<Buffer>, WqLayout),
        max_wqe_size: u32,
        record: RecordWord,
        blueflame_size: u32,
    ) -> Result<Self> {
        let mut requests = KVVec::with_capacity(blocks.count as usize, GFP_KERNEL)?;
        (0..blocks.count).try_for_each(|_| requests.push(Atomic::new(0), GFP_KERNEL))?;
        Ok(Self {
            qpn,
            memory,
            blocks,
            max_wqe_size: max_wqe_size as usize,
            requests,
            head: Atomic::new(0),
            last: Atomic::new(0),
            has_registered: Atomic::new(false),
            record,
            half: Atomic::new(0),
            half_size: blueflame_size / 2,
        })
    }

    /// Starts the next WQE.
    #[inline(always)]
    pub(crate) fn writer(&self) -> Writer<'_> {
        let start = self.blocks.at(self.head.load(Relaxed));
        Writer::at(
            &self.memory,
            start,
            self.max_wqe_size,
            Wrapping(self.blocks),
        )
    }

    /// Whether the last WQE registered memory, which the next may use.
    #[inline]
    pub(crate) fn has_registered(&self) -> bool {
        self.has_registered.load(Relaxed)
    }

    #[inline]
    fn request(&self, block: u32) -> Option<&Atomic<u32>> {
        self.requests.get(self.blocks.index(block) as usize)
    }

    /// Whether the UMR that a CQE names by `block` was an invalidation.
    pub(crate) fn invalidated(&self, block: u32) -> bool {
        self.request(block)
            .is_some_and(|request| request.load(Relaxed) & INVALIDATES != 0)
    }

    #[inline]
    fn set_record(&self, blocks: u32) -> Result {
        let record = QueueRecord {
            receives: 0,
            sends: blocks as u16,
        };
        self.record.write(&record.encode())
    }
}

impl SendQueue for Sq {
    type Summary = Summary;

    fn clear(&self) -> Result {
        self.head.store(0, Relaxed);
        self.has_registered.store(false, Relaxed);
        self.set_record(0)
    }

    #[inline]
    fn publish(&self, counter: u32, wqe: &Summary, _starts_batch: bool) -> Result {
        let head = self.head.load(Relaxed);
        let start = SendDoorbell {
            modifier: 0,
            index: head as u16,
            opcode: wqe.opcode,
            qpn: self.qpn,
            size: wqe.size,
        }
        .encode();
        self.memory.write64(self.blocks.at(head) as usize, start)?;

        let request = (counter & !INVALIDATES) | (u32::from(wqe.invalidates) * INVALIDATES);
        self.request(head).ok_or(EINVAL)?.store(request, Relaxed);
        let blocks = (u32::from(wqe.size) * WQE_UNIT).div_ceil(BLOCK as u32);
        self.head.store(head.wrapping_add(blocks), Relaxed);
        self.last.store(u64::from_ne_bytes(start), Relaxed);
        self.has_registered
            .store(wqe.opcode == hw::UMR && !wqe.invalidates, Relaxed);
        Ok(())
    }

    #[inline]
    fn ring_doorbell(&self, doorbells: &Doorbells, _: &Batch<Summary>) -> Result {
        self.set_record(self.head.load(Relaxed))?;
        let half = self.half.load(Relaxed);
        self.half.store(half ^ self.half_size, Relaxed);
        doorbells.ring64(
            hw::BLUEFLAME + half as usize,
            self.last.load(Relaxed).to_ne_bytes(),
        )
    }

    #[inline]
    fn index_of(&self, block: u32) -> u32 {
        self.request(block)
            .map_or(0, |request| request.load(Relaxed) & !INVALIDATES)
    }
}
