// SPDX-License-Identifier: GPL-2.0

//! The WQEs and CQEs of an Ethernet receive ring. The card takes the WQEs in order, so CQE *n* is
//! for WQE *n*.

use super::{
    cq::{Failed, RingCq},
    qp::{QpSetup, RingMemory, RingQp, Role},
    tx::BLOCK_SIZE,
    Wire,
};
use crate::{icm::Number, prelude::*, queue::Entry};
use kext::dma::Slots;
use prm::{
    cmd::cap,
    connectx::{ControlSegment, Cqe, CqeEthernet, CQE_ERROR},
    packet::{EtherType, EthernetHeader, VlanHeader, FCS_SIZE},
    wqe::{DataSegment, ReceiveRecord, INVALID_LKEY},
};

/// The most scatter entries in a WQE.
const MAX_BUFFERS: usize = 4;
/// The length of each of a frame's buffers but the last.
const SHORT_BUFFER: u32 = 2048;
/// The most that the last can have. It fits any page.
const LONG_BUFFER: u32 = 4096;
/// What a frame has beside its payload and its FCS, with two tags.
const HEADERS: u32 = (EthernetHeader::SIZE + 2 * VlanHeader::SIZE) as u32;
/// The largest MTU that a WQE has room for.
pub(crate) const MAX_MTU: u32 = (MAX_BUFFERS as u32 - 1) * SHORT_BUFFER + LONG_BUFFER - HEADERS;
/// Where a scatter entry has its address.
const ADDRESS_OFFSET: usize = DataSegment::SIZE - size_of::<u64>();

/// The room that a frame needs.
pub(super) fn frame_size(mtu: u32) -> u32 {
    mtu.min(MAX_MTU) + HEADERS
}

/// The lengths of the buffers that each WQE has.
pub(crate) fn buffer_lengths(mtu: u32) -> Result<KVec<u32>> {
    let (mut lengths, mut left) = (KVec::new(), frame_size(mtu));
    while left > 0 {
        let is_last = lengths.len() + 1 == MAX_BUFFERS;
        let len = if is_last {
            left
        } else {
            left.min(SHORT_BUFFER)
        };
        lengths.push(len, GFP_KERNEL)?;
        left -= len;
    }
    Ok(lengths)
}

/// A frame that has arrived.
pub(crate) struct Arrival {
    /// As the card says, without the FCS.
    pub(crate) len: u32,
    /// It is TCP or UDP, and both of its checksums are right.
    pub(crate) checksum_ok: bool,
    /// What an RSS QP has made of its addresses.
    pub(crate) hash: u32,
    pub(crate) hash_covers_ports: bool,
    /// Its outer tag, and that tag's kind. It means nothing in a CQ that has time stamps.
    pub(crate) tag: Option<(EtherType, u16)>,
}

/// Why a CQE has no frame.
pub(crate) enum Loss {
    BadFcs,
    Failed(Failed),
}

#[derive(Clone)]
pub(crate) struct ReceiveRing {
    memory: Arc<RingMemory>,
    slots: Arc<Slots<[u8; DataSegment::SIZE]>>,
    wqes: u32,
    /// Log2 of a WQE's size.
    shift: u32,
    /// The bytes that the card leaves after a frame.
    trailer: u32,
    hashes_udp_ports: bool,
}

impl ReceiveRing {
    /// Makes a ring of `wqes`, which is a power of two, with no addresses yet.
    pub(crate) fn new(wire: &Wire, wqes: u32, lengths: &[u32]) -> Result<Self> {
        let (limits, entries) = (&wire.hw().hca.limits, lengths.len().next_power_of_two());
        let shift = (entries * DataSegment::SIZE).trailing_zeros();
        let memory = RingMemory::new(wire.hw(), BLOCK_SIZE as u32 + (wqes << shift))?;
        let slots = Slots::new(&memory.buffer, BLOCK_SIZE as u32, wqes, 1 << shift)?;
        let this = Self {
            memory,
            slots: Arc::new(slots, GFP_KERNEL)?,
            wqes,
            shift,
            trailer: FCS_SIZE as u32 * u32::from(limits.has(cap::KEEP_FCS)),
            hashes_udp_ports: limits.has(cap::UDP_RSS),
        };
        // A send queue of one WQE comes first, and is never posted to.
        let unposted = ControlSegment {
            owner: true,
            ..Default::default()
        };
        this.memory.buffer.write(0, &unposted.encode())?;
        for nth in 0..entries {
            let entry = DataSegment {
                byte_count: lengths.get(nth).copied().unwrap_or(0),
                lkey: lengths.get(nth).map_or(INVALID_LKEY, |_| wire.card.lkey),
                ..Default::default()
            };
            let (offset, entry) = (nth * DataSegment::SIZE, entry.encode());
            (0..wqes).try_for_each(|slot| this.slots.at(slot).write(offset, &entry))?;
        }
        Ok(this)
    }

    /// The WQE of the CQE at `position`.
    #[inline(always)]
    pub(crate) fn slot(&self, position: u32) -> u32 {
        position & self.wqes.wrapping_sub(1)
    }

    /// Gives a WQE that the card does not have its `nth` buffer.
    #[inline(always)]
    pub(crate) fn set_buffer(&self, slot: u32, nth: usize, address: u64) -> Result {
        let offset = nth * DataSegment::SIZE + ADDRESS_OFFSET;
        self.slots.at(slot).write(offset, &address.to_be_bytes())
    }

    /// Gives the card every WQE, after `position` CQEs have been read and it has been told so.
    #[inline]
    pub(crate) fn post_all(&self, position: u32) -> Result {
        let counter = position.wrapping_add(self.wqes) as u16;
        let record = ReceiveRecord { counter }.encode();
        self.memory.record.write_word(0, &record)
    }

    /// Makes the ring's QP.
    pub(crate) fn start(&self, setup: &QpSetup<'_>, number: Number, cq: &RingCq) -> Result<RingQp> {
        let (wqes, shift) = (self.wqes, self.shift);
        setup.start(Role::Receive { wqes, shift }, number, cq, &self.memory)
    }

    #[inline(always)]
    pub(crate) fn decode(&self, entry: &Entry) -> Result<Arrival, Loss> {
        let cqe = Cqe::decode(entry);
        if cqe.opcode == CQE_ERROR {
            return Err(Loss::Failed(Failed::new(entry)));
        }
        if cqe.bad_fcs {
            return Err(Loss::BadFcs);
        }
        let kind = if cqe.tagged {
            EtherType::VLAN
        } else {
            EtherType::SERVICE_VLAN
        };
        let checksum_ok = cqe.ip_ok && (cqe.tcp || cqe.udp) && cqe.checksum == u16::MAX;
        Ok(Arrival {
            len: cqe.byte_count.saturating_sub(self.trailer),
            checksum_ok,
            hash: cqe.immediate,
            hash_covers_ports: checksum_ok && (cqe.tcp || self.hashes_udp_ports),
            tag: (cqe.tagged || cqe.service_tagged).then(|| (kind, CqeEthernet::decode(entry).tag)),
        })
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_ethernet_rx)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_of_any_mtu_fits_four_buffers_of_at_most_a_page() -> Result {
        assert_eq!(buffer_lengths(1500)?, [1522]);
        assert_eq!(buffer_lengths(2026)?, [2048]);
        assert_eq!(buffer_lengths(2027)?, [2048, 1]);
        assert_eq!(buffer_lengths(9000)?, [2048, 2048, 2048, 2878]);
        assert_eq!(buffer_lengths(u32::MAX)?, [2048, 2048, 2048, 4096]);
        Ok(())
    }
}
