// SPDX-License-Identifier: GPL-2.0

//! The segments of WQEs. The data, inline, remote and atomic segments are those of [`crate::wqe`].
//!
//! A send WQE takes whole blocks, and may wrap from the end of its queue to the start. Inline data
//! is one segment, padded to [`SEGMENT_UNIT`].

use crate::{codes::codes, layout, wqe::SendOpcode};

/// Log2 of the size of a send queue's block (WQEBB).
pub const LOG_BLOCK_SIZE: u32 = 6;
/// The size of one.
pub const SEND_BLOCK_SIZE: usize = 1 << LOG_BLOCK_SIZE;
/// The unit of [`SendDoorbell::size`].
pub const SEGMENT_UNIT: usize = 16;
/// Changes a memory key: a [`UmrControl`], an [`MkeyContext`](super::MkeyContext), then the
/// translations or a data segment that points to them.
pub const UMR: SendOpcode = SendOpcode(0x25);
/// [`ControlSegment::completion`]: a CQE only if the WQE fails.
pub const CQE_ON_ERROR: u8 = 0;
/// [`ControlSegment::completion`]: a CQE.
pub const CQE_ALWAYS: u8 = 2;
/// [`ControlSegment::completion`]: a CQE, and an event whether or not the CQ is armed.
pub const CQE_AND_EVENT: u8 = 3;
/// The padding between the address vector and the [`EthernetSegment`] of an IPoIB send.
pub const IPOIB_PADDING: usize = 16;
/// Where the inline headers start in an [`EthernetSegment`]. They run on past its end.
pub const INLINE_HEADERS: usize = 14;
/// The bytes of a frame that are inline when Ethernet's header must be: it, and a VLAN tag.
pub const MIN_INLINE_L2: usize = 18;
/// The unit of the software parser's offsets, in bytes.
pub const SWP_UNIT: usize = 2;

codes! {
    /// What a WQE waits for.
    pub struct Fence(u8) {
        /// Nothing.
        NONE = 0,
        /// Earlier UMRs.
        SMALL = 1,
        /// Earlier reads and atomics.
        FENCE = 2,
        /// Every earlier WQE.
        STRONG = 3,
        /// Both `SMALL` and `FENCE`.
        SMALL_AND_FENCE = 4,
    }
}

layout! {
    /// The first 8 bytes of a send WQE, which are also its doorbell.
    pub struct SendDoorbell[8] {
        /// A variant of the operation.
        modifier: u8 = 0x00[31:24],
        /// The blocks posted before this WQE.
        index: u16 = 0x00[23:8],
        /// The operation.
        opcode: SendOpcode = 0x00[7:0],
        /// The QP or SQ.
        qpn: u32 = 0x04[31:8],
        /// The WQE's size, in [`SEGMENT_UNIT`]s.
        size: u8 = 0x04[5:0],
    }

    /// Starts a send WQE.
    pub struct ControlSegment[16] {
        /// The operation and the size.
        head: SendDoorbell = 0x00,
        /// Under `wq_signature`, it brings the XOR of the WQE to all ones.
        signature: u8 = 0x08[31:24],
        /// What it waits for.
        fence: Fence = 0x08[7:5],
        /// Whether it has a CQE; see [`CQE_ALWAYS`].
        completion: u8 = 0x08[3:2],
        /// Ask the receiver for an event.
        solicited: bool = 0x08[1],
        /// The immediate data, the key to invalidate, or the key that a UMR changes.
        immediate: u32 = 0x0c[31:0],
    }

    /// Where a datagram goes. It follows the control segment.
    pub struct AddressVector[48] {
        /// The Q_Key; with the top bit set, the sender's own.
        qkey: u32 = 0x00[31:0],
        /// The vector has all 48 bytes. Otherwise it ends after 16.
        extended: bool = 0x08[31],
        /// The QP.
        qpn: u32 = 0x08[23:0],
        /// The rate; see [`STATIC_RATE_OFFSET`](super::STATIC_RATE_OFFSET).
        static_rate: u8 = 0x0c[31:28],
        /// The service level.
        sl: u8 = 0x0c[27:24],
        /// It does not leave the card.
        force_loopback: bool = 0x0c[23],
        /// The low bits of the SLID.
        path_bits: u8 = 0x0c[22:16],
        /// The DLID.
        dlid: u16 = 0x0c[15:0],
        /// The GRH's traffic class.
        traffic_class: u8 = 0x18[15:8],
        /// The GRH's hop limit.
        hop_limit: u8 = 0x18[7:0],
        /// Send a GRH.
        grh: bool = 0x1c[30],
        /// The source GID.
        gid_index: u8 = 0x1c[27:20],
        /// The GRH's flow label.
        flow_label: u32 = 0x1c[19:0],
        /// The DGID.
        dgid: [u8; 16] = 0x20,
    }

    /// Follows the control segment on an XRC QP.
    pub struct XrcSegment[16] {
        /// The SRQ at the other end.
        srqn: u32 = 0x00[23:0],
    }

    /// Which fields of a key a UMR sets.
    pub struct MkeyMask[8] {
        /// Relaxed ordering of reads.
        relaxed_read: bool = 0x00[15],
        /// The top bit of the page size.
        page_size_high: bool = 0x00[10],
        /// Whether it is free.
        free: bool = 0x04[29],
        /// Relaxed ordering of writes.
        relaxed_write: bool = 0x04[25],
        /// The fence on responses to reads.
        small_fence: bool = 0x04[23],
        /// The right to atomics.
        atomic: bool = 0x04[21],
        /// The right to remote writes.
        remote_write: bool = 0x04[20],
        /// The right to remote reads.
        remote_read: bool = 0x04[19],
        /// The right to local writes.
        local_write: bool = 0x04[18],
        /// The right to local reads.
        local_read: bool = 0x04[17],
        /// The QP.
        qpn: bool = 0x04[14],
        /// The key's low byte.
        variant: bool = 0x04[13],
        /// Whether a peer may invalidate it.
        remote_invalidate: bool = 0x04[8],
        /// The protection domain.
        pd: bool = 0x04[7],
        /// The first address.
        start: bool = 0x04[6],
        /// The page size.
        page_size: bool = 0x04[1],
        /// The length.
        length: bool = 0x04[0],
    }

    /// Follows the control segment of a [`UMR`].
    pub struct UmrControl[48] {
        /// The translations are in the WQE.
        inline: bool = 0x00[31],
        /// Fail if the key is free. Linux calls this CHECK_FREE.
        fail_if_free: bool = 0x00[30],
        /// Fail unless it is. Linux calls this CHECK_NOT_FREE, and libmlx5 CHECK_FREE.
        fail_unless_free: bool = 0x00[29],
        /// The offset counts.
        use_offset: bool = 0x00[28],
        /// Fail unless the key is bound to this QP.
        check_qpn: bool = 0x00[27],
        /// The translations that it brings, in [`OCTWORD`](super::OCTWORD)s.
        octwords: u16 = 0x04[31:16],
        /// Where they go among the key's, in the same unit: the low 16 bits.
        offset_low: u16 = 0x04[15:0],
        /// The fields that it sets.
        mask: MkeyMask = 0x08,
        /// The rest of the offset.
        offset_high: u32 = 0x10[31:0],
    }

    /// Follows the control segment on an SQ. An offset counts [`SWP_UNIT`]s from the start of the
    /// frame, and is 0 if it is not given.
    pub struct EthernetSegment[16] {
        /// The offset of the outer TCP or UDP header.
        outer_l4_offset: u8 = 0x00[31:24],
        /// The offset of the outer IP header.
        outer_l3_offset: u8 = 0x00[23:16],
        /// The offset of the inner TCP or UDP header.
        inner_l4_offset: u8 = 0x00[15:8],
        /// The offset of the inner IP header.
        inner_l3_offset: u8 = 0x00[7:0],
        /// Compute the outer TCP or UDP checksum.
        l4_checksum: bool = 0x04[31],
        /// Compute the outer IP header's checksum.
        l3_checksum: bool = 0x04[30],
        /// Compute the inner TCP or UDP checksum.
        inner_l4_checksum: bool = 0x04[29],
        /// Compute the inner IP header's checksum.
        inner_l3_checksum: bool = 0x04[28],
        /// The outer transport is UDP, not TCP.
        outer_udp: bool = 0x04[21],
        /// The outer network is IPv6.
        outer_ipv6: bool = 0x04[20],
        /// The inner transport is UDP, not TCP.
        inner_udp: bool = 0x04[17],
        /// The inner network is IPv6.
        inner_ipv6: bool = 0x04[16],
        /// Under LSO, the payload of each segment.
        mss: u16 = 0x04[15:0],
        /// What flow tables can match.
        metadata: u32 = 0x08[31:0],
        /// The length of the inline headers.
        inline_size: u16 = 0x0c[25:16],
        /// Their first two bytes.
        inline_start: u16 = 0x0c[15:0],
    }

    /// Starts a WQE of an SRQ.
    pub struct SrqNextSegment[16] {
        /// The WQE that is used after it.
        next: u16 = 0x00[15:0],
        /// Under `wq_signature`, it brings the XOR of the WQE to all ones.
        signature: u8 = 0x04[31:24],
    }
}
