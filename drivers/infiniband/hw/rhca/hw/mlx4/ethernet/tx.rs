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
    queue::{ring::Place, PassParity, WQE_UNIT},
};
use kext::{dma::Slots, lock::ReadSection, ordering::dma_wmb};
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
const MAX_WQE_SIZE: usize = 63 * UNIT;
const UNIT: usize = WQE_UNIT as usize;
const UNITS_PER_BLOCK: u32 = BLOCK_SIZE as u32 / WQE_UNIT;
/// The units that follow the control segment in a WQE's first block.
const FIRST_UNITS: usize = (BLOCK_SIZE - ControlSegment::SIZE) / UNIT;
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
#[derive(Default)]
pub(crate) struct Written {
    /// The counter of its first block.
    pub(crate) start: u32,
    first_word: u32,
}

type Unit = [u8; UNIT];

/// The memory of a ring. A block is named by a counter that wraps at 2^32.
#[derive(Clone)]
pub(crate) struct Blocks {
    slots: Arc<Slots<[u8; BLOCK_SIZE]>>,
    /// A power of two.
    count: u32,
    lkey: u32,
}

impl Blocks {
    /// Stamps the ring as if a pass before the first had completed.
    fn new(memory: &Arc<Buffer>, count: u32, lkey: u32) -> Result<Self> {
        let slots = Slots::new(memory, 0, count, BLOCK_SIZE as u32)?;
        let this = Self {
            slots: Arc::new(slots, GFP_KERNEL)?,
            count,
            lkey,
        };
        this.stamp(count.wrapping_neg(), count).map(|()| this)
    }

    /// Writes unit `nth` of the WQE at `start`. Those that follow it in its block have been written.
    #[inline(always)]
    fn put(&self, start: u32, nth: usize, bytes: &Unit) -> Result {
        let block = self
            .slots
            .at(start.wrapping_add(nth as u32 / UNITS_PER_BLOCK));
        let offset = nth % UNITS_PER_BLOCK as usize * UNIT;
        if offset != 0 {
            return block.write(offset, bytes);
        }
        let (first, rest) = bytes.split_at(WORD);
        block.write(WORD, rest)?;
        dma_wmb();
        block.write(0, first)
    }

    /// Writes what follows the control segment of the WQE at `start` in its first block.
    #[inline(always)]
    fn put_first(&self, start: u32, units: &[Unit]) -> Result {
        let units = units.first_chunk::<FIRST_UNITS>().ok_or(EINVAL)?;
        self.slots
            .at(start)
            .write(ControlSegment::SIZE, units.as_flattened())
    }

    /// Writes the rest of those `units`, up to `count`.
    #[inline(always)]
    fn put_rest(&self, start: u32, units: &[Unit], count: usize) -> Result {
        for nth in (FIRST_UNITS..count).rev() {
            self.put(start, nth + 1, units.get(nth).ok_or(EINVAL)?)?;
        }
        Ok(())
    }

    /// Writes the control segment of a `wqe` of so many `units`. Returns how many blocks those are.
    #[inline(always)]
    fn finish(
        &self,
        wqe: &mut Written,
        units: usize,
        is_lso: bool,
        offloads: Offloads,
    ) -> Result<u32> {
        let control = ControlSegment {
            owner: wqe.start & self.count != 0,
            // The card then reads the headers again, however far it had read ahead.
            big_lso_header: is_lso,
            opcode: if is_lso {
                SendOpcode::LSO
            } else {
                SendOpcode::SEND
            },
            size: units as u8,
            flags: SendFlags {
                l4_checksum: offloads.checksum,
                ip_checksum: offloads.checksum,
                signaled: Signaled(true),
                solicited: true,
                ..Default::default()
            },
            ..Default::default()
        };
        let mut control = control.encode();
        if let Some(tag) = offloads.tag {
            let vlan = SendVlan {
                tag,
                insert: true,
                ..Default::default()
            };
            vlan.encode_into(&mut control);
        }
        let [a, b, c, d, rest @ ..] = control;
        self.slots.at(wqe.start).write(WORD, &rest)?;
        wqe.first_word = u32::from_ne_bytes([a, b, c, d]);
        Ok((units as u32).div_ceil(UNITS_PER_BLOCK))
    }

    /// Writes a `wqe` that holds a frame of `len` bytes, which `fill` supplies from an offset on. Returns
    /// its blocks, as the other two do.
    #[inline(always)]
    pub(crate) fn write_inline(
        &self,
        wqe: &mut Written,
        offloads: Offloads,
        len: usize,
        fill: impl Fn(u16, &mut [u8]) -> Result,
    ) -> Result<u32> {
        let mut units = [[0; UNIT]; (2 * BLOCK_SIZE - ControlSegment::SIZE) / UNIT];
        let (first, second) = units
            .as_flattened_mut()
            .split_at_mut(BLOCK_SIZE - ControlSegment::SIZE);
        // Gives the size of a segment that has `len` bytes of the frame, and zeros up to `least`.
        let segment = |room: &mut [u8], offset: usize, len: usize, least: usize| {
            let (header, data) = room.split_at_mut(InlineSegment::SIZE);
            fill(offset as u16, data.get_mut(..len).ok_or(EINVAL)?)?;
            let byte_count = len.max(least) as u16;
            InlineSegment {
                inline: true,
                byte_count,
            }
            .encode_into(header);
            Ok::<_, Error>(InlineSegment::SIZE as u32 + u32::from(byte_count))
        };
        let mut size = segment(first, 0, len.min(FIRST_INLINE), MIN_SEND_FRAME)?;
        if len > FIRST_INLINE {
            size += segment(second, FIRST_INLINE, len - FIRST_INLINE, 0)?;
        }
        let count = size.div_ceil(WQE_UNIT) as usize;
        self.put_first(wqe.start, &units)?;
        self.put_rest(wqe.start, &units, count)?;
        self.finish(wqe, 1 + count, false, offloads)
    }

    /// Writes a gather entry for each of `pieces` from unit `first` on, and returns where they end.
    #[inline(always)]
    fn gather(&self, start: u32, first: usize, pieces: impl Pieces) -> Result<usize> {
        let end = first + pieces.len();
        if end > MAX_WQE_SIZE / UNIT || pieces.len() == 0 {
            return Err(EINVAL);
        }
        let mut nth = end;
        for (address, byte_count) in pieces.rev() {
            let entry = DataSegment {
                inline: false,
                byte_count,
                lkey: self.lkey,
                address,
            };
            nth = nth.wrapping_sub(1);
            self.put(start, nth, &entry.encode())?;
        }
        Ok(end)
    }

    /// Writes a `wqe` for a frame that lies in `pieces`.
    #[inline(always)]
    pub(crate) fn write_gather(
        &self,
        wqe: &mut Written,
        offloads: Offloads,
        pieces: impl Pieces,
    ) -> Result<u32> {
        let units = self.gather(wqe.start, 1, pieces)?;
        self.finish(wqe, units, false, offloads)
    }

    /// Writes a `wqe` that cuts `pieces` into segments of `mss` bytes. Each gets headers of
    /// `header_size` bytes, which `fill` supplies.
    #[inline(always)]
    pub(crate) fn write_lso(
        &self,
        wqe: &mut Written,
        offloads: Offloads,
        (mss, header_size): (u16, u16),
        fill: impl Fn(u16, &mut [u8]) -> Result,
        pieces: impl Pieces,
    ) -> Result<u32> {
        let mut units = [[0; UNIT]; MAX_LSO_SIZE / UNIT];
        let (lso, used) = (
            units.as_flattened_mut(),
            LsoSegment::SIZE + usize::from(header_size),
        );
        LsoSegment { mss, header_size }.encode_into(lso);
        fill(0, lso.get_mut(LsoSegment::SIZE..used).ok_or(EINVAL)?)?;
        let count = used.div_ceil(UNIT);
        self.put_first(wqe.start, &units)?;
        let end = self.gather(wqe.start, 1 + count, pieces)?;
        self.put_rest(wqe.start, &units, count)?;
        self.finish(wqe, end, true, offloads)
    }

    /// Gives the card a WQE.
    #[inline(always)]
    pub(crate) fn hand_over(&self, wqe: &Written) -> Result {
        dma_wmb();
        self.slots
            .at(wqe.start)
            .write(0, &wqe.first_word.to_ne_bytes())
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
            self.slots.at(block).write(0, &stamp.to_be_bytes())?;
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
    #[inline(always)]
    pub(crate) fn ring(&self, section: ReadSection<'_>) {
        let doorbells = &self.hw.hca.doorbells;
        if doorbells.are_open(section) {
            // The doorbell lies in its page, so this cannot fail.
            let _ = doorbells.ring32(CONNECTX_SEND_DOORBELL, self.word);
        }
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
    let ring = Blocks::new(&memory.buffer, blocks, card.lkey)?;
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
pub(crate) fn decode(place: &Place<'_, PassParity>) -> Result<u32, Failed> {
    // Only its last two words say anything of a send that has succeeded.
    match Cqe::decode(&place.part(Cqe::SIZE - 2 * WORD..Cqe::SIZE)) {
        cqe if cqe.opcode == CQE_ERROR => Err(Failed::new(&place.read())),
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
        Blocks::new(&Arc::new(memory, GFP_KERNEL)?, COUNT, 7)
    }

    fn word(ring: &Blocks, start: u32, offset: usize) -> Result<u32> {
        let mut bytes = [0; WORD];
        ring.slots.at(start).read(offset, &mut bytes)?;
        Ok(u32::from_be_bytes(bytes))
    }

    fn at(start: u32) -> Written {
        Written {
            start,
            first_word: 0,
        }
    }

    fn ones(_offset: u16, bytes: &mut [u8]) -> Result {
        bytes.fill(1);
        Ok(())
    }

    #[test]
    fn an_inline_frame_is_padded_or_split_at_the_block() -> Result {
        let (ring, plain) = (ring()?, Offloads::default());
        assert_eq!(ring.write_inline(&mut at(0), plain, 14, ones)?, 1);
        assert_eq!(word(&ring, 0, 16)?, OWNER | 17);
        assert_eq!(word(&ring, 0, 32)?, 0x0101_0000);
        assert_eq!(ring.write_inline(&mut at(1), plain, 44, ones)?, 1);
        assert_eq!(word(&ring, 2, 0)?, STAMP);
        assert_eq!(ring.write_inline(&mut at(2), plain, 45, ones)?, 2);
        assert_eq!([word(&ring, 2, 4)?, word(&ring, 3, 0)?], [5, OWNER | 1]);
        assert!(ring
            .write_inline(&mut at(4), plain, MAX_INLINE + 1, ones)
            .is_err());
        Ok(())
    }

    #[test]
    fn a_wqe_wraps_around_and_is_stamped_for_both_passes() -> Result {
        let (ring, last) = (ring()?, COUNT - 1);
        let pieces = (1..3).map(|len| (0, len));
        let mut wqe = at(last);
        let blocks = ring.write_lso(&mut wqe, Offloads::default(), (1448, 66), ones, pieces)?;
        assert_eq!((blocks, word(&ring, last, 0)?), (2, STAMP));
        ring.hand_over(&wqe)?;
        assert_eq!([word(&ring, last, 0)?, word(&ring, last, 4)?], [0x4e, 8]);
        assert_eq!(word(&ring, 0, 0)?, 0x0101_0101);
        assert_eq!([word(&ring, 0, 32)?, word(&ring, 0, 48)?], [1, 2]);
        ring.stamp(last, blocks)?;
        assert_eq!([word(&ring, last, 0)?, word(&ring, 0, 0)?], [!OWNER, STAMP]);
        Ok(())
    }
}
