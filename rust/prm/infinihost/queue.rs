// SPDX-License-Identifier: GPL-2.0

//! An InfiniHost's WQEs, CQEs and doorbell records.

use crate::{
    codes::codes,
    layout,
    wqe::{MlxRoute, SendOpcode, Syndrome},
};

/// The opcode of a failed receive.
pub const CQE_RECEIVE_ERROR: u8 = 0xfe;
/// The opcode of a failed send.
pub const CQE_SEND_ERROR: u8 = 0xff;
/// The longest chain that one receive doorbell announces.
pub const TAVOR_MAX_RECEIVES_PER_DOORBELL: u32 = 256;
/// The longest chain that one send doorbell announces.
pub const MEMFREE_MAX_SENDS_PER_DOORBELL: u32 = 255;

codes! {
    /// What a mem-free doorbell record is for.
    pub struct RecordType(u8) {
        /// A CQ's consumer index.
        CQ_SET_CI = 1,
        /// A CQ's request for an event.
        CQ_ARM = 2,
        /// A send queue's counter.
        SQ = 3,
        /// A receive queue's counter.
        RQ = 4,
        /// An SRQ's counter.
        SRQ = 5,
        /// Ends the records that grow from the start of the UAR's.
        GROUP_SEPARATOR = 7,
    }
}

layout! {
    /// A mem-free doorbell record, in its UAR's part of context memory.
    pub struct DoorbellRecord[8] {
        /// The requests posted, or the entries consumed.
        counter: u32 = 0x00[31:0],
        /// The queue.
        number: u32 = 0x04[31:8],
        /// What it is for.
        kind: RecordType = 0x04[7:5],
        /// Arming: as in the doorbell.
        sequence: u8 = 0x04[4:3],
        /// Arming: as in the doorbell.
        command: u8 = 0x04[2:0],
    }

    /// The start of a request, which describes the one after it. Write the first word first.
    pub struct Link[8] {
        /// The next one's offset in the buffer, in 64 bytes.
        address: u32 = 0x00[31:6],
        /// Its operation; 1 in a Tavor receive queue and in any SRQ.
        opcode: SendOpcode = 0x00[4:0],
        /// It has a doorbell of its own.
        doorbell: bool = 0x04[7],
        /// It is fenced.
        fence: bool = 0x04[6],
        /// Its size in 16 bytes; 0 ends the chain.
        size: u8 = 0x04[5:0],
    }

    /// The third word of a send request.
    pub struct SendFlags[4] {
        /// Fill in the TCP or UDP checksum.
        l4_checksum: bool = 0x00[5],
        /// Fill in the IPv4 checksum.
        ip_checksum: bool = 0x00[4],
        /// Write a completion.
        signaled: bool = 0x00[3],
        /// Ask for a solicited event.
        solicited: bool = 0x00[1],
        /// Set.
        always1: bool = 0x00[0],
    }

    /// The third and fourth words of a send request on QP0 or QP1.
    pub struct MlxFlags[8] {
        /// What both families have.
        route: MlxRoute = 0x00,
        /// Write a completion.
        signaled: bool = 0x00[3],
    }

    /// The first segment of any request. On QP0 and QP1 [`MlxFlags`] follow the link.
    pub struct NextSegment[16] {
        /// The next request.
        next: Link = 0x00,
        /// This request's flags.
        flags: SendFlags = 0x08,
        /// Its immediate data.
        immediate: u32 = 0x0c[31:0],
    }

    /// A datagram's destination on Tavor.
    pub struct TavorDatagramSegment[48] {
        /// The address vector's region.
        lkey: u32 = 0x04[31:0],
        /// Its address, in host or attached memory.
        av_address: u64 = 0x08[63:0],
        /// The QP.
        qpn: u32 = 0x20[23:0],
        /// Its Q_Key; with the top bit set, the sender's own.
        qkey: u32 = 0x24[31:0],
    }

    /// A completion.
    pub struct Cqe[32] {
        /// The QP.
        qpn: u32 = 0x00[23:0],
        /// The high byte of the packet's checksum.
        checksum_high: u8 = 0x04[31:24],
        /// Its low byte.
        checksum_low: u8 = 0x08[31:24],
        /// The sender's QP.
        remote_qpn: u32 = 0x08[23:0],
        /// The service level.
        sl: u8 = 0x0c[31:28],
        /// The IP header is sound.
        ip_ok: bool = 0x0c[24],
        /// The packet had a GRH.
        grh: bool = 0x0c[23],
        /// The low bits of its DLID.
        path_bits: u8 = 0x0c[22:16],
        /// Its SLID.
        remote_lid: u16 = 0x0c[15:0],
        /// The immediate data, or else the P_Key index in the high half.
        immediate: u32 = 0x10[31:0],
        /// The length.
        byte_count: u32 = 0x14[31:0],
        /// The request's offset in its buffer.
        wqe: u32 = 0x18[31:0],
        /// A send's operation, the BTH opcode of a receive's last packet, or an error's.
        opcode: u8 = 0x1c[31:24],
        /// It is a send's.
        is_send: bool = 0x1c[23],
        /// The card owns the entry.
        owner: bool = 0x1c[7],
    }

    /// A failed request's completion. On Tavor one stands for the rest of its chain too.
    pub struct ErrorCqe[32] {
        /// The QP.
        qpn: u32 = 0x00[23:0],
        /// Why.
        syndrome: Syndrome = 0x10[31:24],
        /// The card's own reason.
        vendor_error: u8 = 0x10[23:16],
        /// Tavor: how many links with `doorbell` set software may follow.
        doorbell_count: u16 = 0x10[15:0],
        /// The request's offset in its buffer.
        wqe: u32 = 0x18[31:0],
        /// [`CQE_RECEIVE_ERROR`] or [`CQE_SEND_ERROR`].
        opcode: u8 = 0x1c[31:24],
        /// The card owns the entry.
        owner: bool = 0x1c[7],
    }
}
