// SPDX-License-Identifier: GPL-2.0

//! The WQEs and CQEs of an Ethernet send ring.
//!
//! The ring is made of 64-byte blocks. A WQE takes as many as it needs, and may wrap around the end.
//! The card reads ahead, and takes a block for valid once its first word is no longer a stamp. So
//! that word is written last in each block, and the blocks are stamped again when they complete.

use super::{
    cq::{Failed, RingCq},
    qp::{QpSetup, RingMemory, RingQp, Role},
};
use crate::{
    hw::mlx4::{headroom, Mlx4},
    prelude::*,
    queue::{Entry, WQE_UNIT},
};
use kernel::sync::barrier::{dma_mb, Write};
use prm::{
    connectx::{
        ControlSegment, Cqe, LsoSegment, SendFlags, SendVlan, Signaled, CQE_ERROR, MIN_SEND_FRAME,
        STAMP,
    },
    regs::{ConnectxSendDoorbell, CONNECTX_SEND_DOORBELL},
    wqe::{DataSegment, InlineSegment, SendOpcode},
};

pub(super) const BLOCK_SHIFT: u32 = 6;
pub(super) const BLOCK_SIZE: usize = 1 << BLOCK_SHIFT;
/// The gather entries that fit a block.
pub(crate) const ENTRIES_PER_BLOCK: u32 = (BLOCK_SIZE / DataSegment::SIZE) as u32;
/// The bytes of a frame that fit the first block of a WQE.
const FIRST_INLINE: usize = BLOCK_SIZE - ControlSegment::SIZE - InlineSegment::SIZE;
/// The longest frame that is copied into its WQE, which then has two blocks.
pub(crate) const MAX_INLINE: usize = FIRST_INLINE + BLOCK_SIZE - InlineSegment::SIZE;
/// The most bytes of an LSO segment with its headers.
const MAX_LSO_SIZE: usize = 256;
/// The most bytes of those headers.
pub(crate) const MAX_LSO_HEADER: usize = MAX_LSO_SIZE - LsoSegment::SIZE;
/// The most that a control segment can say of its WQE's size.
const MAX_WQE_SIZE: usize = 63 * WQE_UNIT as usize;
const WORD: usize = size_of::<u32>();
/// The owner bit, in a block's first word.
const OWNER: u32 = 1 << 31;

/// The blocks that must stay free.
pub(crate) fn free_blocks() -> u32 {
    headroom(BLOCK_SHIFT)
}

/// The most blocks that a frame of so many `pieces` takes.
pub(crate) fn max_blocks(pieces: u32) -> u32 {
    let size = ControlSegment::SIZE + MAX_LSO_SIZE + pieces as usize * DataSegment::SIZE;
    size.div_ceil(BLOCK_SIZE) as u32
}

/// What the card is to do to a frame.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offloads {
    pub(crate) tag: Option<u16>,
    pub(crate) checksum: bool,
}

/// A WQE that has been written, but for its first word.
pub(crate) struct Written {
    pub(crate) blocks: u32,
    offset: usize,
    first_word: [u8; WORD],
}

/// The memory of a ring. A block is named by a counter that wraps at 2^32.
#[derive(Clone)]
pub(crate) struct Blocks {
    memory: Arc<Buffer>,
    /// A power of two.
    count: u32,
    lkey: u32,
}

impl Blocks {
    /// Stamps the ring as if a pass before the first had completed.
    fn new(memory: Arc<Buffer>, count: u32, lkey: u32) -> Result<Self> {
        let this = Self {
            memory,
            count,
            lkey,
        };
        this.stamp(count.wrapping_neg(), count).map(|()| this)
    }

    /// Where byte `offset` of the WQE at `start` lies.
    #[inline(always)]
    fn at(&self, start: u32, offset: usize) -> usize {
        (((start as usize) << BLOCK_SHIFT) + offset) & (((self.count as usize) << BLOCK_SHIFT) - 1)
    }

    /// Writes `bytes`, which end within their block. What follows them there has been written.
    #[inline(always)]
    fn put(&self, start: u32, offset: usize, bytes: &[u8]) -> Result {
        let at = self.at(start, offset);
        match bytes.split_at_checked(WORD) {
            Some((first, rest)) if offset % BLOCK_SIZE == 0 => {
                self.memory.write(at + WORD, rest)?;
                dma_mb(Write);
                self.memory.write(at, first)
            }
            _ => self.memory.write(at, bytes),
        }
    }

    #[inline(always)]
    fn finish(&self, start: u32, size: usize, is_lso: bool, offloads: Offloads) -> Result<Written> {
        let control = ControlSegment {
            owner: start & self.count != 0,
            // The card then reads the headers again, however far it had read ahead.
            big_lso_header: is_lso,
            opcode: if is_lso {
                SendOpcode::LSO
            } else {
                SendOpcode::SEND
            },
            size: size.div_ceil(WQE_UNIT as usize) as u8,
            flags: SendFlags {
                l4_checksum: offloads.checksum,
                ip_checksum: offloads.checksum,
                signaled: Signaled(true),
                solicited: true,
                ..Default::default()
            },
            ..Default::default()
        };
        let (mut control, offset) = (control.encode(), self.at(start, 0));
        if let Some(tag) = offloads.tag {
            let vlan = SendVlan {
                tag,
                insert: true,
                ..Default::default()
            };
            vlan.encode_into(&mut control);
        }
        let [a, b, c, d, rest @ ..] = control;
        self.memory.write(offset + WORD, &rest)?;
        Ok(Written {
            blocks: size.div_ceil(BLOCK_SIZE) as u32,
            offset,
            first_word: [a, b, c, d],
        })
    }

    /// Writes a WQE that holds a frame of `len` bytes, which `fill` supplies.
    #[inline(always)]
    pub(crate) fn write_inline(
        &self,
        start: u32,
        offloads: Offloads,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result,
    ) -> Result<Written> {
        let mut frame = [0; MAX_INLINE];
        fill(frame.get_mut(..len).ok_or(EINVAL)?)?;
        let frame = frame.get(..len.max(MIN_SEND_FRAME)).ok_or(EINVAL)?;
        let (first, second) = frame.split_at(frame.len().min(FIRST_INLINE));
        let segment = |offset, bytes: &[u8]| {
            let header = InlineSegment {
                inline: true,
                byte_count: bytes.len() as u16,
            };
            let data = offset + InlineSegment::SIZE;
            self.put(start, data, bytes)?;
            self.put(start, offset, &header.encode())?;
            Ok::<_, Error>(data + bytes.len())
        };
        let mut size = segment(ControlSegment::SIZE, first)?;
        if !second.is_empty() {
            size = segment(BLOCK_SIZE, second)?;
        }
        self.finish(start, size, false, offloads)
    }

    /// Writes a gather entry for each of `pieces` from `offset` on, and returns where they end.
    #[inline(always)]
    fn gather(&self, start: u32, offset: usize, pieces: impl Pieces) -> Result<usize> {
        let end = offset + pieces.len() * DataSegment::SIZE;
        if end > MAX_WQE_SIZE || pieces.len() == 0 {
            return Err(EINVAL);
        }
        for (nth, (address, byte_count)) in pieces.enumerate().rev() {
            let entry = DataSegment {
                inline: false,
                byte_count,
                lkey: self.lkey,
                address,
            };
            self.put(start, offset + nth * DataSegment::SIZE, &entry.encode())?;
        }
        Ok(end)
    }

    /// Writes a WQE for a frame that lies in `pieces`.
    #[inline(always)]
    pub(crate) fn write_gather(
        &self,
        start: u32,
        offloads: Offloads,
        pieces: impl Pieces,
    ) -> Result<Written> {
        let size = self.gather(start, ControlSegment::SIZE, pieces)?;
        self.finish(start, size, false, offloads)
    }

    /// Writes a WQE that cuts `pieces` into segments of `mss` bytes. Each gets headers of
    /// `header_size` bytes, which `fill` supplies.
    #[inline]
    pub(crate) fn write_lso(
        &self,
        start: u32,
        offloads: Offloads,
        (mss, header_size): (u16, u16),
        fill: impl FnOnce(&mut [u8]) -> Result,
        pieces: impl Pieces,
    ) -> Result<Written> {
        let (mut lso, used) = (
            [0; MAX_LSO_SIZE],
            LsoSegment::SIZE + usize::from(header_size),
        );
        LsoSegment { mss, header_size }.encode_into(&mut lso);
        fill(lso.get_mut(LsoSegment::SIZE..used).ok_or(EINVAL)?)?;
        let lso = lso.get(..used.next_multiple_of(WQE_UNIT as usize));
        let lso = lso.ok_or(EINVAL)?;
        let size = self.gather(start, ControlSegment::SIZE + lso.len(), pieces)?;
        let (first, rest) = lso.split_at(lso.len().min(BLOCK_SIZE - ControlSegment::SIZE));
        self.put(start, ControlSegment::SIZE, first)?;
        for (bytes, block) in rest.chunks(BLOCK_SIZE).zip(1..) {
            self.put(start, block * BLOCK_SIZE, bytes)?;
        }
        self.finish(start, size, true, offloads)
    }

    /// Gives the card a WQE.
    #[inline(always)]
    pub(crate) fn hand_over(&self, wqe: &Written) -> Result {
        dma_mb(Write);
        self.memory.write(wqe.offset, &wqe.first_word)
    }

    /// Makes blocks that have completed invalid for the next pass.
    #[inline(always)]
    pub(crate) fn stamp(&self, start: u32, blocks: u32) -> Result {
        for block in (0..blocks).map(|nth| start.wrapping_add(nth)) {
            let stamp = if block & self.count != 0 {
                STAMP
            } else {
                STAMP & !OWNER
            };
            self.memory.write(self.at(block, 0), &stamp.to_be_bytes())?;
        }
        Ok(())
    }
}

/// The DMA addresses and the lengths of a frame's parts.
pub(crate) trait Pieces: DoubleEndedIterator<Item = (u64, u32)> + ExactSizeIterator {}

impl<I: DoubleEndedIterator<Item = (u64, u32)> + ExactSizeIterator> Pieces for I {}

/// What tells the card of new WQEs.
#[derive(Clone)]
pub(crate) struct SendDoorbell {
    word: [u8; WORD],
    hw: Arc<Mlx4>,
}

impl SendDoorbell {
    #[inline]
    pub(crate) fn ring(&self) {
        let hca = &self.hw.hca;
        let ring = || hca.doorbells.ring32(CONNECTX_SEND_DOORBELL, self.word);
        // The doorbell lies in its page, so this cannot fail.
        let _ = hca.state().unless_stopped(ring);
    }
}

/// Makes a ring of `blocks`, which is a power of two, and its QP.
pub(crate) fn start(
    setup: &QpSetup<'_>,
    blocks: u32,
    cq: &RingCq,
) -> Result<(RingQp, Blocks, SendDoorbell)> {
    let card = &setup.wire.card;
    let memory = RingMemory::new(&card.hw, blocks << BLOCK_SHIFT)?;
    let ring = Blocks::new(memory.buffer.clone(), blocks, card.lkey)?;
    let number = card.hw.hca.pools.qps.alloc()?;
    let qp = setup.start(Role::Send { blocks }, number, cq, &memory)?;
    let doorbell = SendDoorbell {
        word: ConnectxSendDoorbell { qpn: qp.qpn() }.encode(),
        hw: card.hw.clone(),
    };
    Ok((qp, ring, doorbell))
}

/// The first block of the WQE that has completed, or why that has failed.
#[inline(always)]
pub(crate) fn decode(entry: &Entry) -> Result<u32, Failed<'_>> {
    match Cqe::decode(entry) {
        cqe if cqe.opcode == CQE_ERROR => Err(Failed(entry)),
        cqe => Ok(cqe.wqe_index.into()),
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_ethernet_tx)]
mod tests {
    use super::*;

    const COUNT: u32 = 64;

    fn ring() -> Result<Blocks> {
        let memory = Buffer::for_test(COUNT as usize * BLOCK_SIZE)?;
        Blocks::new(Arc::new(memory, GFP_KERNEL)?, COUNT, 7)
    }

    fn word(ring: &Blocks, start: u32, offset: usize) -> Result<u32> {
        let mut bytes = [0; WORD];
        ring.memory.read(ring.at(start, offset), &mut bytes)?;
        Ok(u32::from_be_bytes(bytes))
    }

    fn ones(bytes: &mut [u8]) -> Result {
        bytes.fill(1);
        Ok(())
    }

    #[test]
    fn an_inline_frame_is_padded_or_split_at_the_block() -> Result {
        let (ring, plain) = (ring()?, Offloads::default());
        assert_eq!(ring.write_inline(0, plain, 14, ones)?.blocks, 1);
        assert_eq!(word(&ring, 0, 16)?, OWNER | 17);
        assert_eq!(word(&ring, 0, 32)?, 0x0101_0000);
        assert_eq!(ring.write_inline(1, plain, 44, ones)?.blocks, 1);
        assert_eq!(word(&ring, 2, 0)?, STAMP);
        assert_eq!(ring.write_inline(2, plain, 45, ones)?.blocks, 2);
        assert_eq!([word(&ring, 2, 4)?, word(&ring, 3, 0)?], [5, OWNER | 1]);
        assert!(ring.write_inline(4, plain, MAX_INLINE + 1, ones).is_err());
        Ok(())
    }

    #[test]
    fn a_wqe_wraps_around_and_is_stamped_for_both_passes() -> Result {
        let (ring, last) = (ring()?, COUNT - 1);
        let pieces = (1..3).map(|len| (0, len));
        let wqe = ring.write_lso(last, Offloads::default(), (1448, 66), ones, pieces)?;
        assert_eq!((wqe.blocks, word(&ring, last, 0)?), (2, STAMP));
        ring.hand_over(&wqe)?;
        assert_eq!([word(&ring, last, 0)?, word(&ring, last, 4)?], [0x4e, 8]);
        assert_eq!(word(&ring, 0, 0)?, 0x0101_0101);
        assert_eq!([word(&ring, 0, 32)?, word(&ring, 0, 48)?], [1, 2]);
        ring.stamp(last, wqe.blocks)?;
        assert_eq!([word(&ring, last, 0)?, word(&ring, 0, 0)?], [!OWNER, STAMP]);
        Ok(())
    }
}
